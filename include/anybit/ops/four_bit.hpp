// The 4-bit formats of bitsandbytes, and the ops on them.
//
// A tensor is flattened and cut into blocks. Each block stores its largest magnitude (`absmax`,
// f32), and each value the code of the codebook entry nearest to value / absmax. Two codes share a
// byte, the earlier one in the high nibble. Blocks pay no heed to rows.
#pragma once

#include "anybit/ops/format.hpp"

#pragma GCC visibility push(default)
namespace anybit {

enum class Quant4 : std::uint8_t { nf4, fp4 };

std::string_view to_string(Quant4 type);
Quant4 parse_quant4(std::string_view name);
/// Every value, in order.
std::span<const Quant4> quant4_types();

struct Codebook4 {
  /// What each code stands for.
  std::array<float, 16> values;
  /// The codes by ascending value, and the midpoints between neighbours in that order. A scaled
  /// value takes `ascending[i]`, where i counts the midpoints below it.
  alignas(16) std::array<std::uint8_t, 16> ascending;
  std::array<float, 15> midpoints;
};

const Codebook4& codebook(Quant4 type);

/// Code number `index` of a packed tensor.
inline std::uint8_t code_at(const std::uint8_t* packed, std::int64_t index) {
  return index % 2 == 0 ? packed[index / 2] >> 4 : packed[index / 2] & 0xF;
}

/// What a block's values are multiplied by before they are coded. The floor keeps it finite.
inline float inverse_absmax(float absmax) { return 1.0F / (absmax < 1e-38F ? 1e-38F : absmax); }

/// The format of a tensor that is stored so.
WeightFormat format_of(Quant4 type, std::int64_t blocksize, bool double_quant = false);
/// The type with this codebook, if there is one.
std::optional<Quant4> find_quant4(const WeightFormat& format);

namespace ops {

/// x → packed u8[⌈n / 2⌉], absmax f32[⌈n / blocksize⌉]. A block that holds a NaN or an infinity
/// gets it as its absmax, so it never comes back as ordinary numbers.
struct Quantize4Bit {
  static constexpr std::string_view name = "quantize_4bit";
  ANYBIT_INPUTS(x);
  ANYBIT_OUTPUTS(packed, absmax);
  Quant4 type = Quant4::nf4;
  std::int64_t blocksize = 64;
  ANYBIT_ATTRIBUTES(blocksize, type);
  OutputTypes infer(const Types& in) const;
};

/// codebook[code] · absmax, as a tensor of `shape` and `dtype`. The last three inputs are given
/// for double quantization only. Then absmax is u8, and a block's scale is
/// nested_code[absmax] · nested_absmax + nested_offset.
struct Dequantize4Bit {
  static constexpr std::string_view name = "dequantize_4bit";
  ANYBIT_INPUTS(packed, absmax, nested_absmax, nested_code, nested_offset);
  Quant4 type = Quant4::nf4;
  std::int64_t blocksize = 64;
  Shape shape;
  DType dtype = DType::f32;
  ANYBIT_ATTRIBUTES(blocksize, dtype, shape, type);
  OutputTypes infer(const Types& in) const;
};

}  // namespace ops
}  // namespace anybit
#pragma GCC visibility pop
