#include "anybit/ops/four_bit.hpp"

#include "anybit/ops/blockwise.hpp"
#include "anybit/ops/dense.hpp"
#include "core/text.hpp"

namespace anybit {
namespace {

constexpr std::int64_t kLargest4BitBlock = 4096;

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

struct KnownType {
  std::string_view name;
  Codebook4 codebook;
};

/// In the order of Quant4.
constexpr std::array kKnownTypes{KnownType{"nf4", kNf4}, KnownType{"fp4", kFp4}};

constexpr auto kTypes = [] {
  std::array<Quant4, kKnownTypes.size()> types{};
  for (std::size_t i = 0; i < types.size(); ++i) types[i] = static_cast<Quant4>(i);
  return types;
}();

void check_4bit_storage(const ops::Dequantize4Bit& op, const ops::Dequantize4Bit::Types& in) {
  ops::check_blocksize(op.blocksize, kLargest4BitBlock);
  const bool nested =
      in.nested_absmax.given() || in.nested_code.given() || in.nested_offset.given();
  if (!nested) in.absmax.expect_flat(DType::f32, ceil_div(op.shape.size(), op.blocksize));
  ops::check_storage(format_of(op.type, op.blocksize, nested), op.shape,
                     {in.packed,
                      in.absmax,
                      in.nested_absmax,
                      in.nested_code,
                      in.nested_offset,
                      {"offsets", nullptr}});
}

}  // namespace

std::span<const Quant4> quant4_types() { return kTypes; }

std::string_view to_string(Quant4 type) {
  return kKnownTypes.at(static_cast<std::size_t>(type)).name;
}

Quant4 parse_quant4(std::string_view name) {
  return parse_choice<Quant4>("quant_type", name, kTypes);
}

const Codebook4& codebook(Quant4 type) {
  return kKnownTypes.at(static_cast<std::size_t>(type)).codebook;
}

WeightFormat format_of(Quant4 type, std::int64_t blocksize, bool double_quant) {
  return {.family = Family::lookup,
          .bits = 4,
          .group = blocksize,
          .scale_storage = double_quant ? ScaleStorage::nested : ScaleStorage::plain,
          .codebook = codebook(type).values};
}

std::optional<Quant4> find_quant4(const WeightFormat& format) {
  for (const Quant4 type : kTypes) {
    if (format == format_of(type, format.group, format.scale_storage == ScaleStorage::nested))
      return type;
  }
  return std::nullopt;
}

namespace ops {

OutputTypes Quantize4Bit::infer(const Types& in) const {
  check_blocksize(blocksize, kLargest4BitBlock);
  const std::int64_t size = in.x.floating().shape().size();
  return {TensorType{DType::u8, {ceil_div(size, 2)}},
          TensorType{DType::f32, {ceil_div(size, blocksize)}}};
}

OutputTypes Dequantize4Bit::infer(const Types& in) const {
  check_4bit_storage(*this, in);
  return floating_output(dtype, shape);
}

}  // namespace ops
}  // namespace anybit
