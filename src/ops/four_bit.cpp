#include "anybit/ops/four_bit.hpp"

#include "anybit/ops/blockwise.hpp"
#include "anybit/ops/dense.hpp"
#include "core/text.hpp"

namespace anybit {
namespace {

constexpr std::int64_t kLargestBlock = 4096;

constexpr Codebook4 make_codebook(const std::array<float, 16>& values) {
  Codebook4 book{values, {}, {}};
  for (std::size_t code = 0; code < 16; ++code) {
    std::size_t rank = 0;
    for (std::size_t other = 0; other < 16; ++other) {
      if (values[other] < values[code] || (values[other] == values[code] && other < code)) ++rank;
    }
    book.ascending[rank] = static_cast<std::uint8_t>(code);
  }
  for (std::size_t i = 0; i < 15; ++i) {
    book.midpoints[i] = (values[book.ascending[i]] + values[book.ascending[i + 1]]) / 2;
  }
  return book;
}

/// Quantiles of the normal distribution (Dettmers et al., "QLoRA", 2023).
constexpr Codebook4 kNf4 = make_codebook(
    {-1.0F, -0.6961928009986877F, -0.5250730514526367F, -0.39491748809814453F,
     -0.28444138169288635F, -0.18477343022823334F, -0.09105003625154495F, 0.0F,
     0.07958029955625534F, 0.16093020141124725F, 0.24611230194568634F, 0.33791524171829224F,
     0.44070982933044434F, 0.5626170039176941F, 0.7229568362236023F, 1.0F});

/// A sign bit and eight magnitudes, divided by the largest.
constexpr Codebook4 kFp4 = [] {
  constexpr std::array<float, 8> kMagnitudes{0, 0.0625F, 8, 12, 4, 6, 2, 3};
  std::array<float, 16> values{};
  for (std::size_t i = 1; i < 8; ++i) {
    values[i] = kMagnitudes[i] / 12;
    values[i + 8] = -values[i];
  }
  return make_codebook(values);
}();

/// Checks the packed codes at `first` and the four scale inputs that follow them.
void check_storage(const ops::Operands& in, std::size_t first, std::int64_t size,
                   std::int64_t blocksize) {
  ops::check_blocksize(in, blocksize, kLargestBlock);
  const std::int64_t blocks = ceil_div(size, blocksize);
  const bool nested = in.has(first + 2) || in.has(first + 3) || in.has(first + 4);
  in.expect_flat(first, DType::u8, ceil_div(size, 2));
  in.expect_flat(first + 1, nested ? DType::u8 : DType::f32, blocks);
  if (nested) {
    in.expect_flat(first + 2, DType::f32, ceil_div(blocks, kNestedBlock));
    in.expect_flat(first + 3, DType::f32, 256);
    in.expect_flat(first + 4, DType::f32, 1);
  }
}

}  // namespace

std::string_view to_string(Quant4 type) { return type == Quant4::nf4 ? "nf4" : "fp4"; }

Quant4 parse_quant4(std::string_view name) {
  return parse_choice("quant_type", name, {Quant4::nf4, Quant4::fp4});
}

const Codebook4& codebook(Quant4 type) { return type == Quant4::nf4 ? kNf4 : kFp4; }

BlockScales::BlockScales(std::span<const Tensor> in) {
  if (in[0].dtype() == DType::f32) {
    plain_ = in[0].data<float>();
    return;
  }
  codes_ = in[0].data<std::uint8_t>();
  nested_ = in[1].data<float>();
  code_ = in[2].data<float>();
  offset_ = *in[3].data<float>();
}

namespace ops {

OutputTypes Quantize4Bit::infer(const Operands& in) const {
  check_blocksize(in, blocksize, kLargestBlock);
  const std::int64_t size = in.floating(0).shape.size();
  return {TensorType{DType::u8, {ceil_div(size, 2)}},
          TensorType{DType::f32, {ceil_div(size, blocksize)}}};
}

OutputTypes Dequantize4Bit::infer(const Operands& in) const {
  check_storage(in, 0, shape.size(), blocksize);
  return in.floating_output(dtype, shape);
}

OutputTypes Matmul4Bit::infer(const Operands& in) const {
  if (shape.rank() != 2) in.reject("shape", concat(shape), "2-D");
  if (bf16_codebook) in.of_dtype(0, {DType::bf16});
  check_storage(in, 2, shape.size(), blocksize);
  return backward ? infer_product(in, shape[0], shape[1], 1)
                  : infer_product(in, shape[1], shape[0], 1);
}

}  // namespace ops
}  // namespace anybit
