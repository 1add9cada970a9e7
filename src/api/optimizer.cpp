#include "anybit/optimizer.hpp"

#include <algorithm>
#include <vector>

#include "api/call.hpp"
#include "core/text.hpp"

namespace anybit {
namespace {

Shape stacked(std::int64_t parts, const Shape& shape) {
  if (parts == 1) return shape;
  std::vector<std::int64_t> dims(shape.begin(), shape.end());
  dims.insert(dims.begin(), parts);
  return Shape(dims);
}

}  // namespace

OptimizerState make_optimizer_state(Optimizer optimizer, const Shape& param, int bits) {
  if (bits != 8 && bits != 32)
    throw InvalidArgument(concat("optimizer state: bits is ", bits, ", but must be 8 or 32"));
  const ops::OptimizerStep step{optimizer};
  const DType dtype = bits == 8 ? DType::u8 : DType::f32;
  const Shape blocks{ceil_div(param.size(), kStateBlock)};
  OptimizerState state;
  state.state1 = Tensor::zeros(dtype, stacked(step.state1_parts(), param));
  if (step.has_state2()) state.state2 = Tensor::zeros(dtype, param);
  if (bits == 32) return state;

  // With an absmax of zero, any code means zero.
  state.absmax1 = Tensor::zeros(DType::f32, stacked(step.state1_parts(), blocks));
  state.code1 = dynamic_codebook(/*is_signed=*/true);
  if (step.has_state2()) {
    state.absmax2 = Tensor::zeros(DType::f32, blocks);
    state.code2 = dynamic_codebook(/*is_signed=*/false);
  }
  return state;
}

float optimizer_step(const ops::OptimizerStep& step, const Tensor& grad, const Tensor& param,
                     const OptimizerState& state) {
  const OptimizerState& s = state;
  const Tensor norm =
      call(step, {grad, param, s.state1, s.state2, s.absmax1, s.absmax2, s.code1, s.code2})[0];
  return *norm.to(nullptr).data<float>();
}

}  // namespace anybit
