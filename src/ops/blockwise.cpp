#include "anybit/ops/blockwise.hpp"

#include <bit>
#include <cmath>

#include "core/text.hpp"

namespace anybit::ops {

constexpr std::int64_t kLargestBlock = std::int64_t{1} << 20;

void check_blocksize(const Operands& in, std::int64_t blocksize, std::int64_t largest) {
  if (blocksize < 32 || blocksize > largest ||
      !std::has_single_bit(static_cast<std::uint64_t>(blocksize))) {
    in.reject("blocksize", concat(blocksize), concat("a power of two from 32 to ", largest));
  }
}

void check_codebook(std::string_view op, std::string_view argument, const Tensor& code) {
  for (const float entry : code.span<float>()) {
    if (!std::isfinite(entry))
      throw InvalidArgument(concat(op, ": ", argument, " holds ", entry, ", but must be finite"));
  }
}

OutputTypes QuantizeBlockwise::infer(const Operands& in) const {
  check_blocksize(in, blocksize, kLargestBlock);
  const Shape& x = in.floating(0).shape;
  in.expect_flat(1, DType::f32, 256);
  const TensorType codes{DType::u8, x};
  const TensorType absmax{DType::f32, {ceil_div(x.size(), blocksize)}};
  return centred ? OutputTypes(codes, absmax, TensorType{DType::f32, {}})
                 : OutputTypes(codes, absmax);
}

OutputTypes DequantizeBlockwise::infer(const Operands& in) const {
  check_blocksize(in, blocksize, kLargestBlock);
  const Shape& codes = in.of_dtype(0, {DType::u8}).shape;
  in.expect_flat(1, DType::f32, ceil_div(codes.size(), blocksize));
  in.expect_flat(2, DType::f32, 256);
  if (in.has(3)) in.expect_flat(3, DType::f32, 1);
  return in.floating_output(dtype, codes);
}

}  // namespace anybit::ops
