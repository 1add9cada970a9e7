#include <cmath>

#include "core/elements.hpp"
#include "runtime/conformance/cases.hpp"

namespace anybit::conformance {
namespace {

struct AttentionShape {
  std::int64_t start, tokens, heads, kv_heads, head_size, window;
  /// Without `has_values`, the keys serve as values.
  std::int64_t value_size = 0;
  bool has_values = true;

  std::int64_t of_value() const { return value_size != 0 ? value_size : head_size; }
};

/// Random keys and values, and a way to mark those that are never to be used.
struct Caches {
  Caches(Cases& cases, DType dtype, const AttentionShape& s, std::int64_t pages)
      : size{s.kv_heads, s.head_size + ops::KvBytes::extra_in(dtype)},
        of_values{s.kv_heads, s.of_value() + ops::KvBytes::extra_in(dtype)} {
    const bool in_bytes = dtype == DType::i8;
    const auto random = [&](const Shape& shape) {
      return in_bytes ? cases.uniform(dtype, shape, -127, 127) : cases.normal(dtype, shape);
    };
    keys = random(size.keys(pages));
    values = random(of_values.values(pages));
    for (std::int64_t place = 0; in_bytes && place < pages * ops::kPageTokens; ++place)
      set(place, 1, cases.pick(std::array{115, 122, 127}));
  }

  /// The last `count` elements of each key and value.
  void set(std::int64_t place, std::int64_t count, double value) const {
    for (std::int64_t head = 0; head < size.kv_heads; ++head) {
      for (std::int64_t i = 1; i <= count; ++i) {
        store(keys, size.key_index(head, place, size.head_size - i), value);
        if (i <= of_values.head_size)
          store(values, of_values.value_index(head, place, of_values.head_size - i), value);
      }
    }
  }
  /// As a scale's byte, -1 is NaN too.
  void spoil(std::int64_t place) const {
    set(place, size.head_size, keys.dtype() == DType::i8 ? -1 : NAN);
  }

  ops::KvLayout size, of_values;
  Tensor keys, values;
};

/// The shape's sequence, and then up to nine of a token or two, which share its first page if that
/// is full. Pages are handed out backwards, and the table's unused entries name none.
Case paged_case(Cases& cases, DType dtype, DType cache_dtype, AttentionShape s) {
  std::vector<std::pair<std::int64_t, std::int64_t>> starts_and_counts{{s.start, s.tokens}};
  for (int others = cases.pick(std::array{0, 1, 9}); others > 0; --others)
    starts_and_counts.emplace_back(cases.pick(std::array{0, 32, 63}), cases.coin() ? 1 : 2);
  const std::int64_t own = ops::KvLayout::pages_for(s.start + s.tokens);
  const std::int64_t columns = std::max<std::int64_t>(own, 3);
  std::int64_t unused = own + 3 * (std::ssize(starts_and_counts) - 1);
  const Caches caches(cases, cache_dtype, s, unused);

  std::vector<std::int32_t> positions;
  std::vector<std::int32_t> sequences;
  std::vector<std::int32_t> table;
  for (const auto& [start, count] : starts_and_counts) {
    const auto sequence = static_cast<std::int32_t>(std::ssize(table) / columns);
    const bool shares = sequence > 0 && std::min(start, s.start) >= ops::kPageTokens;
    for (std::int64_t page = 0; page < columns; ++page) {
      const std::int64_t first = page * ops::kPageTokens;
      const std::int64_t id = first >= start + count ? -1
                              : shares && page == 0  ? table[0]
                                                     : --unused;
      table.push_back(static_cast<std::int32_t>(id));
      for (std::int64_t i = std::max(start, first); id >= 0 && i < first + ops::kPageTokens; ++i)
        caches.spoil(id * ops::kPageTokens + i - first);
    }
    for (std::int64_t i = 0; i < count; ++i) {
      positions.push_back(static_cast<std::int32_t>(start + i));
      sequences.push_back(sequence);
    }
  }
  s.tokens = std::ssize(positions);
  const auto rows = [&](std::int64_t width) { return cases.normal(dtype, {s.tokens, width}); };
  // The tolerance is for scores of about 1.
  const std::optional<float> scale =
      cases.coin() || s.head_size > 512 ? std::nullopt : std::optional(0.1F);
  Case result{
      ops::PagedAttention{scale, s.window, s.value_size},
      {rows(s.heads * s.head_size), rows(s.kv_heads * s.head_size),
       s.has_values ? rows(s.kv_heads * s.of_value()) : Tensor(), caches.keys,
       s.has_values ? caches.values : Tensor(), Tensor::from(positions), Tensor::from(sequences),
       Tensor::from(table, {std::ssize(starts_and_counts), columns})},
      [](std::size_t index, std::int64_t, double) { return index == 0 ? 64 * kEpsilon : 0; }};
  if (cases.pick(std::array{true, false, false}))
    result.inputs.push_back(cases.normal(DType::f32, {s.heads}, 3));
  return result;
}

/// The indexer for the rows of a case of attention, and that case with the indexer's result. Small
/// whole numbers make every score exact, and many equal.
void add_sparse_cases(Cases& cases, Case attention) {
  constexpr auto kAt = ops::PagedAttention::at;
  std::vector<Tensor>& in = attention.inputs;
  const std::int64_t rows = in[kAt.q].shape()[0];
  const std::int64_t d = cases.pick(std::array{1, 19, 32});
  const Tensor cache = cases.uniform(cases.pick(kFloatTypes),
                                     {in[kAt.key_cache].shape()[0], 1, ops::kPageTokens, d}, -3, 3);
  store(cache, cache.size() - 1, NAN);
  const Case indexer{
      ops::ChooseKeys{cases.pick(std::array{1, 4, 32}), cases.pick(std::array{1, 3, 17})},
      {cases.uniform(DType::f32, {rows, cases.pick(std::array{1, 3}) * d}, -3, 3),
       cases.uniform(DType::f32, {rows, d}, -3, 3), cache, in[kAt.positions], in[kAt.sequences],
       in[kAt.page_table]}};
  cases.add(indexer);
  std::vector<Tensor> own = indexer.inputs;
  own[ops::ChooseKeys::at.cache] = cases.normal(DType::f32, cache.shape());
  in.resize(ops::PagedAttention::inputs.size());
  in[kAt.chosen] = cases.compute(indexer.op, own)[0];
  cases.add(attention);
}

/// Runs of rows see the end of their run, or all see no further than some earlier place.
Case with_last_seen(Case test, bool is_ahead) {
  using Op = ops::PagedAttention;
  std::vector<Tensor>& in = test.inputs;
  in.resize(Op::inputs.size());
  std::vector<std::int32_t> last;
  Op::for_each_sequence(ops::named_inputs<Op>(in), [&](const Op::Rows& rows) {
    for (std::int64_t i = 0; i < rows.count; ++i) {
      const std::int64_t ahead = rows.start + std::min(i / 29 * 29 + 28, rows.count - 1);
      last.push_back(static_cast<std::int32_t>(is_ahead ? ahead : rows.start / 2));
    }
  });
  in[Op::at.last_seen] = Tensor::from(last);
  return test;
}

void add_rope_cases(Cases& cases) {
  for (const std::int64_t tokens : {0, 1, 5, 130}) {
    for (const std::int64_t half : {1, 5, 32}) {
      const std::vector<Tensor> inputs{cases.uniform(DType::i32, {tokens}, 0, 100000),
                                       cases.normal(DType::f32, {half}, 0.3)};
      cases.add({ops::RopeTable{}, inputs, within(0, 4 * kEpsilon)});
      for (const DType dtype : kFloatTypes) {
        const Tensor x = cases.normal(dtype, {tokens, 2 * half * cases.pick(std::array{1, 3})});
        cases.add({ops::Rope{},
                   {x, cases.compute(ops::RopeTable{}, inputs)[0]},
                   within(0, 8 * kEpsilon)});
      }
    }
  }
}

void add_self_attention_cases(Cases& cases) {
  const std::vector<std::vector<std::size_t>> batches{
      {}, {1}, {7, 1, 33}, {290, 32}, std::vector<std::size_t>(70, 2)};
  for (const auto& lengths : batches) {
    std::vector<std::int32_t> sequences;
    for (const std::size_t length : lengths)
      sequences.insert(sequences.end(), length, static_cast<std::int32_t>(sequences.size()));
    for (const auto& [heads, head_size] : {std::pair<std::int64_t, std::int64_t>{1, 5}, {3, 32}}) {
      const DType dtype = cases.pick(kFloatTypes);
      const auto rows = [&, width = heads * head_size] {
        return cases.normal(dtype, {std::ssize(sequences), width});
      };
      const Case test{ops::SelfAttention{heads},
                      {rows(), rows(), rows(), Tensor::from(sequences)},
                      within(0, 64 * kEpsilon)};
      // A NaN must stay in its own sequence.
      if (lengths.size() > 2) store(test.inputs[ops::SelfAttention::at.v], 0, NAN);
      cases.add(test);
      Case by_distance = test;
      by_distance.op = ops::SelfAttention{heads, cases.pick(std::array{0, 1, 4, 40})};
      if (cases.coin())
        by_distance.inputs.push_back(
            cases.normal(DType::f32, {heads, cases.pick(std::array{1, 19})}));
      cases.add(by_distance);
    }
  }
}

}  // namespace

void add_attention_cases(Cases& cases) {
  add_rope_cases(cases);
  add_self_attention_cases(cases);
  constexpr std::array<AttentionShape, 21> kShapes{{{0, 0, 2, 1, 8, 0},
                                                    {0, 1, 1, 1, 1, 0},
                                                    {0, 7, 2, 2, 5, 0},
                                                    {31, 2, 4, 2, 16, 0},
                                                    {3, 37, 6, 2, 64, 0},
                                                    {250, 13, 3, 1, 40, 0},
                                                    {600, 1, 9, 3, 64, 0},
                                                    {256, 1, 26, 1, 8, 0},
                                                    {0, 3, 1, 1, 256, 0},
                                                    {0, 40, 2, 1, 32, 3},
                                                    {500, 30, 1, 1, 32, 250},
                                                    {530, 1, 4, 2, 32, 100},
                                                    {254, 9, 1, 1, 6, 1},
                                                    {500, 5, 2, 1, 96, 0},
                                                    {700, 40, 1, 1, 4, 0},
                                                    {4220, 2, 1, 1, 2, 0},
                                                    {3, 37, 6, 2, 48, 0, 32},
                                                    {600, 2, 4, 1, 9, 300, 5},
                                                    {30, 5, 3, 1, 24, 0, 16, false},
                                                    {270, 2, 20, 1, 576, 0, 512, false},
                                                    {70, 9, 7, 1, 29, 40, 21, false}}};
  for (const DType cache_dtype : {DType::f32, DType::f16, DType::bf16, DType::i8}) {
    for (const AttentionShape& shape : kShapes)
      cases.add(paged_case(cases, cases.pick(kFloatTypes), cache_dtype, shape));
    // A NaN in the first sequence's last token must not reach the tokens before it.
    const Case poisoned = paged_case(cases, DType::f32, cache_dtype, {2, 4, 2, 1, 32, 0});
    store(poisoned.inputs[ops::PagedAttention::at.v], 4 * 32 - 1, NAN);
    cases.add(poisoned);
    Case capped = paged_case(cases, DType::f32, cache_dtype, {250, 13, 3, 1, 32, 100});
    std::get<ops::PagedAttention>(capped.op).cap = 0.7F;
    cases.add(capped);
    cases.add(
        with_last_seen(paged_case(cases, DType::f32, cache_dtype, {240, 70, 2, 1, 32, 20}), true));
    cases.add(
        with_last_seen(paged_case(cases, DType::f32, cache_dtype, {600, 3, 2, 2, 16, 0}), false));
    for (const AttentionShape& shape :
         {AttentionShape{0, 37, 2, 1, 8, 0}, {700, 2, 8, 2, 16, 0}, {250, 131, 3, 1, 5, 0}})
      add_sparse_cases(cases, paged_case(cases, DType::f32, cache_dtype, shape));
  }
}

void add_fused_attention_cases(Cases& cases) {
  using Op = ops::PagedAttention;
  constexpr std::array<AttentionShape, 10> kShapes{{{0, 1, 1, 1, 16, 0},
                                                    {2, 4, 2, 1, 32, 0},
                                                    {3, 37, 6, 2, 64, 0},
                                                    {250, 13, 3, 1, 80, 0},
                                                    {600, 1, 8, 2, 128, 0},
                                                    {120, 11, 26, 1, 16, 0},
                                                    {28, 9, 2, 1, 256, 0},
                                                    {100, 80, 2, 1, 32, 40},
                                                    {530, 2, 4, 2, 32, 300},
                                                    {4220, 70, 1, 1, 16, 0}}};
  for (const DType cache_dtype : {DType::f16, DType::i8}) {
    for (const AttentionShape& shape : kShapes) {
      Case test = paged_case(cases, DType::f32, cache_dtype, shape);
      // A NaN in the first sequence's last token must not reach the tokens before it.
      store(test.inputs[Op::at.v], shape.tokens * shape.kv_heads * shape.head_size - 1, NAN);
      Case turned = test;
      std::get<Op>(test.op).precision = Precision::fast;
      test.slack = [](std::size_t index, std::int64_t, double) { return index == 0 ? 0x1p-9 : 0; };
      cases.add(test);

      if (shape.tokens % 2 == 1) {  // The NaN would reach most of these rows.
        Case sighted =
            with_last_seen(paged_case(cases, DType::f32, cache_dtype, shape), shape.start < 200);
        sighted.op = test.op;
        std::get<Op>(sighted.op).scale.reset();
        sighted.slack = test.slack;
        cases.add(sighted);
      }

      // With these for cosines and sines, every backend stores the same keys.
      if (cases.coin()) turned = test;
      turned.inputs.resize(Op::inputs.size());
      const std::int64_t tokens = turned.inputs[Op::at.q].shape()[0];
      turned.inputs[Op::at.rotation] =
          cases.uniform(DType::f32, {tokens, 2, shape.head_size / 2}, -1, 1);
      cases.add(turned);
    }
  }
}

}  // namespace anybit::conformance
