#include "anybit/ops/attention.hpp"

#include <cmath>

#include "core/text.hpp"

namespace anybit::ops {
namespace {

OutputTypes infer_attention(const Attention& op, const Attention::Types& in, DType cache,
                            std::int64_t scale_bytes) {
  if (op.scale && !std::isfinite(*op.scale)) reject("scale", concat(*op.scale), "finite");
  if (op.window < 0) reject("window", concat(op.window), "positive, or 0 for none");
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
  in.v.expect(in.k.type());
  in.value_cache.expect({cache, layout.values(keys[0])});
  in.start.expect_flat(DType::i32, 1);
  return in.q.type();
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

OutputTypes Attention::infer(const Types& in) const {
  return infer_attention(*this, in, in.key_cache.floating().dtype(), 0);
}

OutputTypes Attention8Bit::infer(const Types& in) const {
  return infer_attention(*this, in, in.key_cache.of_dtype({DType::i8}).dtype(), kScaleBytes);
}

void Attention::check_values(std::span<const Tensor> in) {
  const std::int64_t start = *in[at.start].data<std::int32_t>();
  const std::int64_t tokens = in[at.q].shape()[0];
  const std::int64_t capacity = KvLayout::capacity(in[at.key_cache].shape());
  if (start < 0 || start + tokens > capacity) {
    throw InvalidArgument(concat(name, ": start is ", start, ", but ", tokens,
                                 " tokens from there do not fit a cache of ", capacity));
  }
}

float Attention::scale_for(std::int64_t head_size) const {
  return scale.value_or(static_cast<float>(1 / std::sqrt(static_cast<double>(head_size))));
}

}  // namespace anybit::ops
