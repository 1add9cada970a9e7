// Blockwise 8-bit quantization (Dettmers et al., "8-bit Optimizers via Block-wise Quantization").
//
// A tensor is flattened and cut into blocks. Each block stores its largest magnitude (`absmax`,
// f32), and each value the index of the entry nearest to value / absmax in a codebook of 256.
#pragma once

#include "anybit/ops/signature.hpp"

#pragma GCC visibility push(default)
namespace anybit {

/// The codebooks of bitsandbytes, as f32[256] in ascending order. With fewer than 8 bits, the
/// entries that are left over are zero.
///
/// Dynamic: a decimal exponent of up to `max_exponent_bits`, and linear steps in the other bits.
Tensor dynamic_codebook(bool is_signed = true, int max_exponent_bits = 7, int total_bits = 8);
/// Even steps from -1, or from 0, to 1. `add_zero` gives up one step so that 0 is among them.
Tensor linear_codebook(bool is_signed = true, int total_bits = 8, bool add_zero = true);
/// A small float format, scaled so that its largest value is 1.
Tensor fp8_codebook(bool is_signed = true, int exponent_bits = 5, int precision_bits = 2);

namespace ops {

/// Throws unless `blocksize` is a power of two from 32 to `largest`.
void check_blocksize(std::int64_t blocksize, std::int64_t largest);
/// Throws unless every entry is finite.
void check_codebook(std::string_view op, std::string_view argument, const Tensor& code);

/// x, code f32[256] in any order → codes u8 of the shape of x, absmax f32[⌈n / blocksize⌉].
///
/// A tie goes to the smaller entry, and among equal entries to the first. If absmax is zero, NaN or
/// infinite, the block is coded as zeros; in the last two cases it never comes back as ordinary
/// numbers.
struct QuantizeBlockwise {
  static constexpr std::string_view name = "quantize_blockwise";
  ANYBIT_INPUTS(x, code);
  ANYBIT_OUTPUTS(codes, absmax, offset);
  static constexpr std::array inspects{at.code};
  std::int64_t blocksize = 4096;
  /// Subtracts the mean of x first, and gives it as a third output, f32[]. Double quantization
  /// stores a tensor's absmax this way.
  bool centred = false;
  ANYBIT_ATTRIBUTES(blocksize, centred);
  OutputTypes infer(const Types& in) const;
  static void check_values(std::span<const Tensor> in) {
    check_codebook(name, "code", in[at.code]);
  }
};

/// code[codes] · absmax + offset, in `dtype`. The offset, an f32 scalar, is optional.
struct DequantizeBlockwise {
  static constexpr std::string_view name = "dequantize_blockwise";
  ANYBIT_INPUTS(codes, absmax, code, offset);
  std::int64_t blocksize = 4096;
  DType dtype = DType::f32;
  ANYBIT_ATTRIBUTES(blocksize, dtype);
  OutputTypes infer(const Types& in) const;
};

}  // namespace ops
}  // namespace anybit
#pragma GCC visibility pop
