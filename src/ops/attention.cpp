#include "anybit/ops/attention.hpp"

#include <cmath>

#include "core/text.hpp"

namespace anybit::ops {

OutputTypes RopeTable::infer(const Operands& in) {
  in.of_dtype(0, {DType::i32});
  in.of_dtype(1, {DType::f32});
  return TensorType{DType::f32, {in.of_rank(0, 1, 1).shape[0], 2, in.of_rank(1, 1, 1).shape[0]}};
}

OutputTypes Rope::infer(const Operands& in) {
  const Shape& x = in.of_rank(0, 2, 2).shape;
  const std::int64_t half = in.of_rank(1, 3, 3).shape[2];
  in.expect(1, {DType::f32, {x[0], 2, half}});
  if (half == 0) in.reject(1, "at least one angle wide");
  if (x[1] % (2 * half) != 0) in.reject(0, concat("a whole number of heads of size ", 2 * half));
  return in.floating(0);
}

OutputTypes Attention::infer(const Operands& in) const {
  if (scale && !std::isfinite(*scale)) in.reject("scale", concat(*scale), "finite");
  if (window < 0) in.reject("window", concat(window), "positive, or 0 for none");
  const DType dtype = in.floating(0).dtype;
  const Shape& q = in.of_rank(0, 2, 2).shape;
  const Shape& keys = in.of_rank(3, 4, 4).shape;
  const std::int64_t kv_width = keys[1] * keys[2];
  if (keys[3] != kPageTokens || kv_width == 0) {
    in.reject(3, concat("[pages, kv_heads, head_size, ", kPageTokens, "]"));
  }
  if (q[1] == 0 || q[1] % kv_width != 0) {
    in.reject(0, concat("a multiple of ", kv_width, " wide to match key_cache"));
  }
  in.expect(1, {dtype, {q[0], kv_width}});
  in.expect(2, {dtype, {q[0], kv_width}});
  in.expect(4, {in.floating(3).dtype, {keys[0], keys[1], kPageTokens, keys[2]}});
  in.expect_flat(5, DType::i32, 1);
  return in[0];
}

void Attention::check_values(std::span<const Tensor> in) {
  const std::int64_t start = *in[5].data<std::int32_t>();
  const std::int64_t tokens = in[0].shape()[0];
  const std::int64_t capacity = in[3].shape()[0] * kPageTokens;
  if (start < 0 || start + tokens > capacity) {
    throw InvalidArgument(concat(name, ": start is ", start, ", but ", tokens,
                                 " tokens from there do not fit a cache of ", capacity));
  }
}

float Attention::scale_for(std::int64_t head_size) const {
  return scale.value_or(static_cast<float>(1 / std::sqrt(static_cast<double>(head_size))));
}

}  // namespace anybit::ops
