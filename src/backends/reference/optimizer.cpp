#include <algorithm>
#include <cmath>
#include <vector>

#include "backends/reference/kernels.hpp"

namespace anybit::reference {
namespace {

/// One element's state: state1, state2, and AdEMAMix's second part of state1.
struct Moments {
  double first = 0;
  double second = 0;
  double slow = 0;
};

/// Advances the state, and returns the update u.
double advance(const ops::OptimizerStep& op, double g, Moments& s) {
  const auto average = [](double old, double beta, double value) {
    return beta * old + (1 - beta) * value;
  };
  const auto unbiased = [&](double value, double beta) {
    return value / (1 - std::pow(beta, op.step));
  };
  switch (op.rule()) {
    case Optimizer::momentum:
      s.first = op.step == 1 ? g : op.beta1 * s.first + g;
      return s.first;
    case Optimizer::lion: {
      const double direction = average(s.first, op.beta1, g);
      s.first = average(s.first, op.beta2, g);
      if (!std::isfinite(direction)) return NAN;
      return (direction > 0) - (direction < 0);
    }
    case Optimizer::rmsprop:
      s.first = average(s.first, op.beta1, g * g);
      return g / (std::sqrt(s.first) + op.eps);
    case Optimizer::adagrad:
      s.first += g * g;
      return g / (std::sqrt(s.first) + op.eps);
    default:
      s.first = average(s.first, op.beta1, g);
      s.second = average(s.second, op.beta2, g * g);
      if (op.rule() == Optimizer::ademamix) s.slow = average(s.slow, op.beta3, g);
      return (unbiased(s.first, op.beta1) + op.alpha * s.slow) /
             (std::sqrt(unbiased(s.second, op.beta2)) + op.eps);
  }
}

/// A second moment that is rounded to zero, while the first is not, would make the next update
/// m / eps. So a positive one is raised to the smallest value that the block's codes can hold.
void keep_positive(std::vector<float>& values, const Tensor& code) {
  float smallest = 1;
  for (const float entry : code.span<float>())
    smallest = entry > 0 ? std::min(smallest, entry) : smallest;
  const float floor = smallest * *std::max_element(values.begin(), values.end());
  for (float& value : values) value = value > 0 ? std::max(value, floor) : value;
}

/// Where one of the moments is stored: part `part` of a state of `size` elements each.
struct Store {
  double Moments::* moment;
  Tensor state, absmax, code;
  std::int64_t part, size;

  std::int64_t block_of(std::int64_t i) const {
    return part * ceil_div(size, kStateBlock) + i / kStateBlock;
  }

  double read(std::int64_t i) const {
    const double stored = load(state, part * size + i);
    if (!code.defined()) return stored;
    return load(code, static_cast<std::int64_t>(stored)) * load(absmax, block_of(i));
  }

  void write(std::int64_t first, const std::vector<Moments>& block) const {
    std::vector<float> values(block.size());
    std::transform(block.begin(), block.end(), values.begin(),
                   [&](const Moments& s) { return static_cast<float>(s.*moment); });
    if (code.defined()) {
      if (moment == &Moments::second) keep_positive(values, code);
      auto* codes = state.data<std::uint8_t>() + part * size + first;
      store(absmax, block_of(first), quantize_block(values, code.data<float>(), codes));
    } else {
      std::copy(values.begin(), values.end(), state.data<float>() + part * size + first);
    }
  }
};

}  // namespace

void run(const ops::OptimizerStep& op, In<ops::OptimizerStep> in, const Tensor& out) {
  const Tensor& grad = in.grad;
  const Tensor& param = in.param;
  const std::int64_t size = param.size();
  std::vector<Store> stores{{&Moments::first, in.state1, in.absmax1, in.code1, 0, size}};
  if (op.has_state2())
    stores.push_back({&Moments::second, in.state2, in.absmax2, in.code2, 0, size});
  if (op.state1_parts() == 2)
    stores.push_back({&Moments::slow, in.state1, in.absmax1, in.code1, 1, size});

  const auto skipped = [&](std::int64_t i) { return op.skip_zeros && load(grad, i) == 0; };
  const auto update = [&](std::int64_t i, Moments& s) {
    for (const Store& place : stores) s.*place.moment = place.read(i);
    const double decay =
        op.decouples_decay() || op.weight_decay == 0 ? 0 : op.weight_decay * load(param, i);
    return skipped(i) ? 0 : advance(op, op.gnorm_scale * load(grad, i) + decay, s);
  };

  double update_squares = 0;
  double param_squares = 0;
  for (std::int64_t i = 0; op.max_unorm > 0 && i < size; ++i) {
    Moments discarded;
    update_squares += std::pow(update(i, discarded), 2);
    param_squares += std::pow(load(param, i), 2);
  }
  store(out, 0, std::sqrt(update_squares));
  const double rate = op.lr * op.clip(std::sqrt(update_squares), std::sqrt(param_squares));
  const double shrink = op.decouples_decay() ? 1 - op.lr * op.weight_decay : 1;

  for (std::int64_t first = 0; first < size; first += kStateBlock) {
    std::vector<Moments> block;
    for (std::int64_t i = first; i < std::min(first + kStateBlock, size); ++i) {
      Moments& s = block.emplace_back();
      const double u = update(i, s);
      if (!skipped(i)) store(param, i, load(param, i) * shrink - rate * u);
      // Eight bits cannot hold a NaN or an infinity, and as an absmax it would spoil the block.
      if (in.state1.dtype() == DType::u8 &&
          !std::isfinite(static_cast<float>(s.first + s.second + s.slow))) {
        store(param, i, NAN);
        s = {};
      }
    }
    for (const Store& place : stores) place.write(first, block);
  }
}

}  // namespace anybit::reference
