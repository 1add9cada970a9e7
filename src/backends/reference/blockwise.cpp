#include <algorithm>
#include <cmath>
#include <vector>

#include "backends/reference/kernels.hpp"

namespace anybit::reference {
namespace {

std::uint8_t nearest_entry(const float* code, float scaled) {
  int best = 0;
  for (int i = 1; i < 256; ++i) {
    // By the midpoint and not by two distances, which rounding could make equal.
    const double midpoint = (double{code[i]} + code[best]) / 2;
    if ((code[i] > code[best] && scaled > midpoint) || (code[i] < code[best] && scaled <= midpoint))
      best = i;
  }
  return static_cast<std::uint8_t>(best);
}

}  // namespace

float quantize_block(std::span<const float> values, const float* code, std::uint8_t* codes) {
  double largest = 0;
  for (const float value : values) largest = max_or_nan(largest, std::fabs(value));
  const auto absmax = static_cast<float>(largest);
  const bool ordinary = absmax > 0 && std::isfinite(absmax);
  for (const float value : values) *codes++ = nearest_entry(code, ordinary ? value / absmax : 0);
  return absmax;
}

void run(const ops::QuantizeBlockwise& op, In<ops::QuantizeBlockwise> in,
         Out<ops::QuantizeBlockwise> out) {
  const Tensor& x = in.x;
  float mean = 0;
  if (op.centred) {
    double sum = 0;
    for (std::int64_t i = 0; i < x.size(); ++i) sum += load(x, i);
    mean = x.size() == 0 ? 0 : static_cast<float>(sum / static_cast<double>(x.size()));
    store(out.offset, 0, mean);
  }
  for (std::int64_t first = 0; first < x.size(); first += op.blocksize) {
    std::vector<float> block;
    for (std::int64_t i = first; i < std::min(first + op.blocksize, x.size()); ++i) {
      block.push_back(static_cast<float>(load(x, i)) - mean);
    }
    store(out.absmax, first / op.blocksize,
          quantize_block(block, in.code.data<float>(), out.codes.data<std::uint8_t>() + first));
  }
}

void run(const ops::DequantizeBlockwise& op, In<ops::DequantizeBlockwise> in, const Tensor& out) {
  const auto* codes = in.codes.data<std::uint8_t>();
  for (std::int64_t i = 0; i < in.codes.size(); ++i) {
    const float value = in.code.data<float>()[codes[i]] * in.absmax.data<float>()[i / op.blocksize];
    store(out, i, in.offset.defined() ? value + *in.offset.data<float>() : value);
  }
}

}  // namespace anybit::reference
