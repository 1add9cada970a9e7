#include "anybit/ops/blockwise.hpp"

#include <bit>
#include <cmath>

#include "core/text.hpp"

namespace anybit::ops {

constexpr std::int64_t kLargestBlock = std::int64_t{1} << 20;

void check_blocksize(std::int64_t blocksize, std::int64_t largest) {
  if (blocksize < 32 || blocksize > largest ||
      !std::has_single_bit(static_cast<std::uint64_t>(blocksize))) {
    reject("blocksize", concat(blocksize), concat("a power of two from 32 to ", largest));
  }
}

void check_codebook(std::string_view op, std::string_view argument, const Tensor& code) {
  for (const float entry : code.span<float>()) {
    if (!std::isfinite(entry))
      throw InvalidArgument(concat(op, ": ", argument, " holds ", entry, ", but must be finite"));
  }
}

OutputTypes QuantizeBlockwise::infer(const Types& in) const {
  check_blocksize(blocksize, kLargestBlock);
  const Shape& x = in.x.floating().shape();
  in.code.expect_flat(DType::f32, 256);
  const TensorType codes{DType::u8, x};
  const TensorType absmax{DType::f32, {ceil_div(x.size(), blocksize)}};
  return centred ? OutputTypes(codes, absmax, TensorType{DType::f32, {}})
                 : OutputTypes(codes, absmax);
}

OutputTypes DequantizeBlockwise::infer(const Types& in) const {
  check_blocksize(blocksize, kLargestBlock);
  const Shape& codes = in.codes.of_dtype({DType::u8}).shape();
  in.absmax.expect_flat(DType::f32, ceil_div(codes.size(), blocksize));
  in.code.expect_flat(DType::f32, 256);
  if (in.offset.given()) in.offset.expect_flat(DType::f32, 1);
  return floating_output(dtype, codes);
}

}  // namespace anybit::ops
