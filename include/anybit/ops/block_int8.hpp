// 8-bit weights with a scale for every 64 values of a row: how the model runner holds the output
// head under `fast`. It is a working format and is never stored.
#pragma once

#include "anybit/ops/signature.hpp"

namespace anybit::ops {

inline constexpr std::int64_t kInt8Block = 64;

/// x[n, k] → codes i8[n, k], absmax f32[n, ⌈k / 64⌉]; code = round(x · (1 / absmax) · 127).
struct QuantizeBlockInt8 {
  static constexpr std::string_view name = "quantize_block_int8";
  static constexpr std::array inputs{"x"};
  static OutputTypes infer(const Operands& in);
};

/// x · Wᵀ + bias with W = codes · absmax / 127, always at `fast` precision.
struct MatmulBlockInt8 {
  static constexpr std::string_view name = "matmul_block_int8";
  static constexpr std::array inputs{"x", "bias", "codes", "absmax"};
  static OutputTypes infer(const Operands& in);
};

}  // namespace anybit::ops
