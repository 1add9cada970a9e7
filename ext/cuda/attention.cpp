// Launches kernels/attention.cuh.
#include "gpu/attention.hpp"

#include "cuda/driver.hpp"
#include "cuda/kernels/parameters.hpp"

namespace anybit::ext::cuda {
namespace {

/// Up to so many rows, several blocks share a context: all of an engine's streams, and a piece of a
/// prompt beside them.
constexpr std::int64_t kMostSplitRows = 128;

bool suits_tensor_cores(Node n, const gpu::Heads& size) {
  const Tensor& keys = n.in("key_cache");
  const bool is_aligned = (keys.offset | n.in("value_cache").offset) % 16 == 0;
  return n.text("precision") != "exact" && n.in("q").dtype == ANYBIT_PLUGIN_F32 &&
         (keys.dtype == ANYBIT_PLUGIN_I8 || (keys.dtype == ANYBIT_PLUGIN_F16 && is_aligned)) &&
         size.cap == 0 && n.in("chosen").dtype == ANYBIT_PLUGIN_ABSENT &&
         size.head_size % 16 == 0 && size.heads / size.kv_heads <= kBlockQueries;
}

void attend(gpu::Driver& driver, Node n) {
  const gpu::Heads size = gpu::heads_of(n);
  const std::int64_t tokens = rows(n.in("q"));
  if (tokens == 0 || !suits_tensor_cores(n, size)) return gpu::paged_attention(driver, n);
  gpu::fill_cache(driver, n, size);

  const std::int64_t tiles =
      ceil_div(tokens, kBlockQueries / (size.heads / size.kv_heads)) + rows(n.in("page_table")) - 1;
  const std::int64_t blocks = tiles * size.kv_heads * ceil_div(size.head_size, kBlockColumns);
  // The splits are shared out until each multiprocessor has a few blocks. That changes no bit.
  std::int64_t ways = 1;
  while (tokens <= kMostSplitRows && ways < gpu::kSplits &&
         blocks * ways < 4 * std::int64_t{static_cast<Card&>(driver).multiprocessors()})
    ways *= 2;
  const auto context = gpu::context_of(n, size);
  const auto results = std::tie(n.scratch(), n.in("sinks"), n.out());
  const auto shared = static_cast<std::size_t>(attention_shared_bytes(narrow(size.head_size)));
  driver.launch(n.in("key_cache").dtype == ANYBIT_PLUGIN_I8 ? "attend_tile_i8" : "attend_tile_f16",
                {blocks * ways, gpu::kWorkGroup, shared}, n.in("q"), n.in("rotation"), context,
                results, tokens, ways);
  if (ways > 1) driver.launch("fold_splits", tokens * size.heads, context, results);
}

}  // namespace

void add_own_attention(gpu::Launchers& table) {
  gpu::Launcher& launcher = table.at("paged_attention");
  launcher.run = attend;
  launcher.scratch_bytes = [](Node n) { return gpu::bytes_of_partials(n, kMostSplitRows); };
}

}  // namespace anybit::ext::cuda
