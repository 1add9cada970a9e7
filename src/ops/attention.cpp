#include "anybit/ops/attention.hpp"

#include <cmath>

#include "core/text.hpp"

namespace anybit::ops {
namespace {

/// An op's positions, sequences and page_table, for caches with so many pages.
template <class Op>
void check_places(std::span<const Tensor> in, std::int64_t pages) {
  const auto refuse = [](const char* input, std::int64_t value, const auto&... rule) {
    throw InvalidArgument(concat(Op::name, ": ", input, " holds ", value, ", but ", rule...));
  };
  const Shape& table = in[Op::at.page_table].shape();
  const auto sequences = in[Op::at.sequences].template span<std::int32_t>();
  const auto positions = in[Op::at.positions].template span<std::int32_t>();
  for (std::size_t i = 0; i < sequences.size(); ++i) {
    if (sequences[i] < (i == 0 ? 0 : sequences[i - 1]) || sequences[i] >= table[0])
      refuse("sequences", sequences[i], "must ascend within the table's ", table[0], " rows");
    if (positions[i] < 0 || positions[i] >= table[1] * kPageTokens)
      refuse("positions", positions[i], "a sequence has ", table[1], " pages");
    if (i > 0 && sequences[i] == sequences[i - 1] && positions[i] - 1 != positions[i - 1])
      refuse("positions", positions[i], "those of a sequence must be consecutive");
    if (i + 1 < sequences.size() && sequences[i + 1] == sequences[i]) continue;
    const auto own = in[Op::at.page_table].slice(sequences[i], 1).template span<std::int32_t>();
    for (const std::int32_t page :
         own.first(static_cast<std::size_t>(KvLayout::pages_for(positions[i] + 1)))) {
      if (page < 0 || page >= pages)
        refuse("page_table", page, "the caches have ", pages, " pages");
    }
  }
}

}  // namespace

OutputTypes RopeTable::infer(const Types& in) {
  const Shape& positions = in.positions.of_dtype({DType::i32}).of_rank(1, 1).shape();
  const Shape& frequencies = in.frequencies.of_dtype({DType::f32}).of_rank(1, 1).shape();
  return TensorType{DType::f32, {positions[0], 2, frequencies[0]}};
}

OutputTypes Rope::infer(const Types& in) {
  const Shape& x = in.x.of_rank(2, 2).shape();
  const std::int64_t half = in.table.of_rank(3, 3).shape()[2];
  in.table.expect({DType::f32, {x[0], 2, half}});
  if (half == 0) in.table.reject("at least one angle wide");
  if (x[1] % (2 * half) != 0) in.x.reject(concat("a whole number of heads of size ", 2 * half));
  return in.x.floating().type();
}

OutputTypes PagedAttention::infer(const Types& in) const {
  const DType cache =
      in.key_cache.of_dtype({DType::f32, DType::f16, DType::bf16, DType::i8}).dtype();
  const std::int64_t scale_bytes = KvBytes::extra_in(cache);
  if (scale && !std::isfinite(*scale)) reject("scale", concat(*scale), "finite");
  if (window < 0) reject("window", concat(window), "positive, or 0 for none");
  if (!(cap >= 0 && std::isfinite(cap))) reject("cap", concat(cap), "positive, or 0 for none");
  const auto& [dtype, q] = in.q.floating().of_rank(2, 2).type();
  const Shape& keys = in.key_cache.of_rank(4, 4).shape();
  const KvLayout layout = KvLayout::of_keys(keys);
  const std::int64_t width = layout.kv_heads * (layout.head_size - scale_bytes);
  if (keys != layout.keys(keys[0]) || width <= 0) {
    in.key_cache.reject(concat("[pages, kv_heads, head_size", scale_bytes == 0 ? "" : " + 1", ", ",
                               kPageTokens, "]"));
  }
  if (q[1] == 0 || q[1] % width != 0)
    in.q.reject(concat("a multiple of ", width, " wide to match key_cache"));
  in.k.expect({dtype, {q[0], width}});

  const Extents size = extents(q, in.key_cache.type());
  if (value_size < 0 || value_size > size.head_size)
    reject("value_size", concat(value_size), concat("from 0 to the head size, ", size.head_size));
  if (value_size != 0 && !in.v.given()) {
    in.value_cache.expect_absent("without v");
  } else {
    in.v.expect({dtype, {q[0], size.kv_heads * size.value_size}});
    in.value_cache.expect({cache, size.values().values(keys[0])});
  }
  in.positions.expect({DType::i32, {q[0]}});
  in.sequences.expect(in.positions.type());
  in.page_table.of_dtype({DType::i32}).of_rank(2, 2);
  in.sinks.expect_if_given({DType::f32, {size.heads}});
  in.chosen.expect_if_given({DType::i32, {q[0], in.page_table.shape()[1]}});
  in.last_seen.expect_if_given(in.positions.type());
  in.rotation.expect_if_given({DType::f32, {q[0], 2, size.head_size / 2}});
  if (in.rotation.given() && (dtype != DType::f32 || size.head_size % 2 != 0))
    in.q.reject("f32, in heads of an even size, to go with a rotation");
  return TensorType{dtype, {q[0], size.heads * size.value_size}};
}

OutputTypes SelfAttention::infer(const Types& in) const {
  const Shape& q = in.q.floating().of_rank(2, 2).shape();
  if (heads < 1 || q[1] < heads || q[1] % heads != 0)
    reject("heads", concat(heads), concat("a divisor of the width, ", q[1]));
  in.k.expect(in.q.type());
  in.v.expect(in.q.type());
  in.sequences.expect({DType::i32, {q[0]}});
  if (window < 0 || window > INT32_MAX) reject("window", concat(window), "positive, or 0 for none");
  if (in.by_distance.given())
    in.by_distance.expect({DType::f32, {heads, in.by_distance.of_rank(2, 2).shape()[1] | 1}});
  return in.q.type();
}

void SelfAttention::check_values(std::span<const Tensor> in) {
  if (!std::ranges::is_sorted(in[at.sequences].span<std::int32_t>()))
    throw InvalidArgument(concat(name, ": sequences must ascend"));
}

std::int64_t SelfAttention::end_of_sequence(const Tensor& sequences, std::int64_t first) {
  const std::int32_t* all = sequences.data<std::int32_t>();
  return std::upper_bound(all + first, all + sequences.size(), all[first]) - all;
}

void PagedAttention::for_each_sequence(const Inputs<const Tensor&>& in,
                                       FunctionRef<void(const Rows&)> visit) {
  const std::int32_t* sequences = in.sequences.data<std::int32_t>();
  const std::int64_t all = in.sequences.size();
  for (std::int64_t first = 0, end = 0; first < all; first = end) {
    end = SelfAttention::end_of_sequence(in.sequences, first);
    visit({first, end - first, in.positions.data<std::int32_t>()[first],
           in.page_table.data<std::int32_t>() + sequences[first] * in.page_table.shape()[1]});
  }
}

void PagedAttention::check_values(std::span<const Tensor> in) const {
  check_places<PagedAttention>(in, in[at.key_cache].shape()[0]);
  if (in.size() <= at.last_seen || !in[at.last_seen].defined()) return;
  for_each_sequence(named_inputs<PagedAttention>(in), [&](const Rows& rows) {
    const std::int32_t* last = in[at.last_seen].data<std::int32_t>() + rows.first;
    for (std::int64_t i = 0; i < rows.count; ++i) {
      if (last[i] < first_visible(rows.start + i) || last[i] >= rows.start + rows.count ||
          (i > 0 && last[i] < last[i - 1]))
        throw InvalidArgument(concat(name, ": last_seen holds ", last[i],
                                     ", but must ascend, within a row's window and its sequence"));
    }
  });
}

OutputTypes ChooseKeys::infer(const Types& in) const {
  if (run < 1 || kPageTokens % run != 0)
    reject("run", concat(run), concat("a divisor of ", kPageTokens));
  if (most < 1 || most > INT32_MAX) reject("most", concat(most), "positive");
  const Shape& q = in.q.of_dtype({DType::f32}).of_rank(2, 2).shape();
  const auto& [dtype, cache] = in.cache.floating().of_rank(4, 4).type();
  in.cache.expect({dtype, {cache[0], 1, kPageTokens, cache[3]}});
  if (cache[3] == 0 || q[1] % cache[3] != 0) in.q.reject("a whole number of keys wide");
  in.k.expect({DType::f32, {q[0], cache[3]}});
  in.positions.expect({DType::i32, {q[0]}});
  in.sequences.expect(in.positions.type());
  return TensorType{DType::i32,
                    {q[0], in.page_table.of_dtype({DType::i32}).of_rank(2, 2).shape()[1]}};
}

void ChooseKeys::check_values(std::span<const Tensor> in) {
  check_places<ChooseKeys>(in, in[at.cache].shape()[0]);
}

float PagedAttention::scale_for(std::int64_t head_size) const {
  return scale.value_or(static_cast<float>(1 / std::sqrt(static_cast<double>(head_size))));
}

}  // namespace anybit::ops
