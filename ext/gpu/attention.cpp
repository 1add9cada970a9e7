// Rotary embeddings and attention.
#include "gpu/attention.hpp"

#include <cmath>

namespace anybit::ext::gpu {
namespace {

/// As in kernels/attention.cl.
constexpr std::int64_t kLargestHead = 256;
constexpr const char* kLargeHeads = "heads are larger than 256";

/// Up to so many rows, each split of the context gets a group of its own. More rows fill a GPU.
constexpr std::int64_t kMostSplitRows = 32;

void rope_table(Driver& gpu, Node n) {
  const std::int64_t count = size(n.out()) / 2;
  gpu.launch("rope_table", groups_for(count), n.in("positions"), n.in("frequencies"), n.out(),
             count, size(n.in("frequencies")));
}

void rope(Driver& gpu, Node n) {
  const std::int64_t head_size = 2 * columns(n.in("table"));
  gpu.launch("rope", groups_for(size(n.out())), n.in("x"), n.in("table"), n.out(), size(n.out()),
             columns(n.out()) / head_size, head_size);
}

const char* objection_to_attention(Features features, Node n) {
  if (heads_of(n).head_size > kLargestHead) return kLargeHeads;
  const bool rounds = n.in("key_cache").dtype == ANYBIT_PLUGIN_I8;
  return rounds && !features.exact_arithmetic ? kInexact : nullptr;
}

std::int64_t encoder_head_size(Node n) { return columns(n.out()) / n.integer("heads"); }

void self_attention(Driver& gpu, Node n) {
  const Tensor& by_distance = n.in("by_distance");
  const std::int64_t tokens = rows(n.out());
  gpu.launch("self_attention", tokens * n.integer("heads"), n.in("q"), n.in("k"), n.in("v"),
             n.in("sequences"), by_distance, n.out(), tokens, n.integer("heads"),
             encoder_head_size(n), n.integer("window") > 0 ? n.integer("window") : tokens,
             by_distance.dtype == ANYBIT_PLUGIN_ABSENT ? 0 : columns(by_distance) / 2);
}

/// So many rows have their scores in the scratch memory at a time.
constexpr std::int64_t kIndexedRows = 128;

std::int64_t most_runs(Node n) { return columns(n.out()) * 32 / n.integer("run"); }

void choose_keys(Driver& gpu, Node n) {
  const auto places =
      std::tie(n.in("cache"), n.in("positions"), n.in("sequences"), n.in("page_table"));
  const std::int64_t d = columns(n.in("k"));
  gpu.launch("store_keys", rows(n.out()), n.in("k"), places, columns(n.out()), d);
  for (std::int64_t first = 0; first < rows(n.out()); first += kIndexedRows) {
    const std::int64_t count = std::min(kIndexedRows, rows(n.out()) - first);
    gpu.launch("score_runs", count * kSplits, n.in("q"), places, columns(n.out()), d, n.scratch(),
               first, columns(n.in("q")), n.integer("run"));
    gpu.launch("choose_runs", count, n.scratch(), n.in("positions"), n.out(), columns(n.out()),
               first, n.integer("run"), n.integer("most"));
  }
}

}  // namespace

Heads heads_of(Node n) {
  const Tensor& keys = n.in("key_cache");
  const std::int64_t head_size = keys.shape[2] - (keys.dtype == ANYBIT_PLUGIN_I8 ? 1 : 0);
  const double scale = n.has("scale") ? n.real("scale") : 1 / std::sqrt(head_size);
  return {.heads = columns(n.in("q")) / head_size,
          .kv_heads = keys.shape[1],
          .head_size = head_size,
          .table_width = columns(n.in("page_table")),
          .window = n.integer("window"),
          .scale = static_cast<float>(scale),
          .cap = static_cast<float>(n.real("cap"))};
}

std::int64_t bytes_of_partials(Node n, std::int64_t most_rows) {
  const Heads size = heads_of(n);
  const std::int64_t queries = std::min(rows(n.in("q")), most_rows) * size.heads;
  return queries * kSplits * (2 + size.head_size) * kFloatBytes;
}

void fill_cache(Driver& gpu, Node n, const Heads& size) {
  gpu.launch("fill_cache", 2 * rows(n.in("k")) * size.kv_heads, n.in("k"), n.in("v"),
             n.in("rotation"), context_of(n, size));
}

void paged_attention(Driver& gpu, Node n) {
  const Heads size = heads_of(n);
  const auto context = context_of(n, size);
  const std::int64_t tokens = rows(n.in("q"));
  fill_cache(gpu, n, size);

  const Tensor& sinks = n.in("sinks");
  constexpr std::array kByDtype{"attend_f32", "attend_f16", "attend_bf16", "attend_i8"};
  const std::int64_t crews = size.kv_heads * ceil_div(size.heads / size.kv_heads, kTeams);
  const std::int64_t splits = tokens <= kMostSplitRows ? kSplits : 1;
  gpu.launch(kByDtype.at(static_cast<std::size_t>(n.in("key_cache").dtype)),
             tokens * crews * splits, n.in("q"), n.in("rotation"), n.in("chosen"), context,
             n.scratch(), sinks, n.out(), splits);
  const std::int64_t queries = tokens * size.heads;
  if (splits > 1)
    gpu.launch("merge_splits", groups_for(queries * kTeam), context, n.scratch(), sinks, n.out(),
               queries);
}

void add_attention_ops(Launchers& table) {
  table.insert({{"rope_table", {rope_table}},
                {"rope", {rope}},
                {"paged_attention", {paged_attention, objection_to_attention, [](Node n) {
                                       return bytes_of_partials(n, kMostSplitRows);
                                     }}}});
  table["choose_keys"] = {
      choose_keys, nullptr,
      [](Node n) { return std::min(rows(n.out()), kIndexedRows) * most_runs(n) * kFloatBytes; }};
  table["self_attention"] = {self_attention, [](Features /*features*/, Node n) {
                               return encoder_head_size(n) > kLargestHead ? kLargeHeads : nullptr;
                             }};
}

}  // namespace anybit::ext::gpu
