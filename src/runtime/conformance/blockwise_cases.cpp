#include <cmath>

#include "core/elements.hpp"
#include "runtime/conformance/cases.hpp"

namespace anybit::conformance {
namespace {

/// One block whose values lie on and right beside the midpoints between neighbouring entries.
Tensor near_midpoints(const Tensor& code) {
  std::vector<float> values{1, 0, -0.0F, 1e-30F, -1e-30F, -1};
  for (std::int64_t i = 0; i < 255; ++i) {
    const auto midpoint = static_cast<float>((load(code, i) + load(code, i + 1)) / 2);
    for (const float toward : {-1.0F, midpoint, 1.0F})
      values.push_back(std::nextafter(midpoint, toward));
  }
  return Tensor::from(values);
}

}  // namespace

void add_blockwise_cases(Cases& cases) {
  // The last two are out of order, reach past ±1, and repeat entries or crowd them.
  const std::array codebooks{dynamic_codebook(),
                             dynamic_codebook(false),
                             linear_codebook(),
                             linear_codebook(true, 8, false),
                             linear_codebook(false, 3),
                             fp8_codebook(),
                             cases.uniform(DType::f32, {256}, -2, 2),
                             cases.normal(DType::f32, {256}, 0.6)};
  for (const Tensor& code : codebooks)
    cases.add({ops::QuantizeBlockwise{}, {near_midpoints(code), code}});

  const auto add_round_trip = [&](const Tensor& x, std::int64_t blocksize, bool centred) {
    const ops::QuantizeBlockwise op{blocksize, centred};
    const Tensor code = cases.pick(codebooks);
    cases.add({op, {x, code}});
    const std::vector<Tensor> stored = cases.compute(op, {x, code});
    cases.add({ops::DequantizeBlockwise{blocksize, x.dtype()},
               {stored[0], stored[1], code, centred ? stored[2] : Tensor()}});
  };
  for (const DType dtype : kFloatTypes) {
    for (const Shape& shape : {Shape{0}, Shape{}, Shape{7}, Shape{65}, Shape{3, 85}}) {
      add_round_trip(cases.normal(dtype, shape), 64, cases.coin());
    }
    for (const std::int64_t blocksize : kBlocksizes) {
      add_round_trip(cases.normal(dtype, {blocksize * 2 + 5}), blocksize, cases.coin());
    }
    add_round_trip(cases.normal(dtype, {16384 + 5000}), 16384, cases.coin());
    add_round_trip(hard_blocks(cases, dtype), 64, false);
  }
}

}  // namespace anybit::conformance
