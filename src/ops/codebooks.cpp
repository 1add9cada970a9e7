// The arithmetic is in float32 where bitsandbytes' is, so that the entries have the same bits.
#include <algorithm>
#include <cmath>
#include <vector>

#include "anybit/ops/blockwise.hpp"
#include "core/portable_math.hpp"
#include "core/text.hpp"

namespace anybit {
namespace {

void check_range(const char* builder, const char* argument, int value, int least, int most) {
  if (value < least || value > most) {
    throw InvalidArgument(
        concat(builder, ": ", argument, " is ", value, ", but must be from ", least, " to ", most));
  }
}

/// Point i of `count` from `first` to 1, measured from the nearer end.
float evenly_spaced(float first, int i, int count) {
  const float step = (1 - first) / static_cast<float>(count - 1);
  return i < count / 2 ? std::fma(step, static_cast<float>(i), first)
                       : std::fma(-step, static_cast<float>(count - 1 - i), 1.0F);
}

Tensor finish(std::vector<float> values) {
  values.resize(256);
  std::sort(values.begin(), values.end());
  return Tensor::from(values);
}

}  // namespace

Tensor dynamic_codebook(bool is_signed, int max_exponent_bits, int total_bits) {
  check_range("dynamic_codebook", "total_bits", total_bits, 2, 8);
  check_range("dynamic_codebook", "max_exponent_bits", max_exponent_bits, 1, total_bits - 1);
  std::vector<float> values{0, 1};
  // The middles of `count` equal parts of [0.1, 1], times a power of ten.
  const auto add_decade = [&](int exponent, int count) {
    for (int i = 0; i < count; ++i) {
      const float middle =
          (evenly_spaced(0.1F, i, count + 1) + evenly_spaced(0.1F, i + 1, count + 1)) / 2;
      values.push_back(middle * static_cast<float>(portable::pow(10, exponent)));
      if (is_signed) values.push_back(-values.back());
    }
  };
  // Each larger decade has one more bit for its fraction.
  const int spare_bits = total_bits - 1 - max_exponent_bits;
  for (int i = 0; i < max_exponent_bits; ++i) {
    add_decade(i + 1 - max_exponent_bits, 1 << (i + spare_bits + (is_signed ? 0 : 1)));
  }
  add_decade(0, (1 << spare_bits) - 1);
  return finish(std::move(values));
}

Tensor linear_codebook(bool is_signed, int total_bits, bool add_zero) {
  check_range("linear_codebook", "total_bits", total_bits, 2, 8);
  const int count = (1 << total_bits) - (is_signed && (add_zero || total_bits < 8) ? 1 : 0);
  std::vector<float> values;
  values.reserve(256);
  for (int i = 0; i < count; ++i) values.push_back(evenly_spaced(is_signed ? -1 : 0, i, count));
  return finish(std::move(values));
}

Tensor fp8_codebook(bool is_signed, int exponent_bits, int precision_bits) {
  const int bits = is_signed ? 7 : 8;
  check_range("fp8_codebook", "exponent_bits", exponent_bits, 1, 7);
  check_range("fp8_codebook", "precision_bits", precision_bits, 0, bits - exponent_bits);
  // The exponent field counts downwards from the largest binade, and 0 marks the subnormals.
  const int bias = 1 << (exponent_bits - 1);
  std::vector<float> values;
  for (int field = 0; field < 2 * bias; ++field) {
    for (int mantissa = 0; mantissa < 1 << precision_bits; ++mantissa) {
      const float fraction = std::ldexp(static_cast<float>(mantissa), -precision_bits);
      values.push_back(field == 0 ? std::ldexp(fraction, -bias)
                                  : std::ldexp(1 + fraction, bias + 1 - field));
      if (is_signed) values.push_back(0 - values.back());
    }
  }
  const float largest = *std::max_element(values.begin(), values.end());
  for (float& value : values) value /= largest;
  return finish(std::move(values));
}

}  // namespace anybit
