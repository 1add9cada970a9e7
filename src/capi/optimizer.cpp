#include "capi/boundary.hpp"

using namespace anybit;
using namespace anybit::capi;

namespace {

Optimizer to_optimizer(int value) { return to_enum(value, Optimizer::lars, "optimizer"); }

}  // namespace

anybit_step_options anybit_default_step_options(int optimizer) {
  const ops::OptimizerStep s;
  return {optimizer, s.step, s.lr,           s.beta1,       s.beta2,     s.beta3,
          s.alpha,   s.eps,  s.weight_decay, s.gnorm_scale, s.max_unorm, s.skip_zeros};
}

int anybit_optimizer_state_new(anybit_optimizer_state* res, int optimizer,
                               const anybit_tensor* param, int bits) {
  return give(res, [&] {
    const OptimizerState made = make_optimizer_state(to_optimizer(optimizer),
                                                     required(param, "param").tensor.shape(), bits);
    anybit_optimizer_state s{};
    hand_over<6>({&s.state1, &s.state2, &s.absmax1, &s.absmax2, &s.code1, &s.code2},
                 {made.state1, made.state2, made.absmax1, made.absmax2, made.code1, made.code2});
    return s;
  });
}

void anybit_optimizer_state_free(anybit_optimizer_state* state) {
  if (state == nullptr) return;
  free_all({&state->state1, &state->state2, &state->absmax1, &state->absmax2, &state->code1,
            &state->code2});
}

int anybit_optimizer_step(float* update_norm, const anybit_step_options* options,
                          const anybit_tensor* grad, anybit_tensor* param,
                          anybit_optimizer_state* state) {
  return guard([&] {
    const anybit_step_options& o = required(options, "options");
    const anybit_optimizer_state& s = required(state, "state");
    const float norm = optimizer_step(
        {to_optimizer(o.optimizer), o.step, o.lr, o.beta1, o.beta2, o.beta3, o.alpha, o.eps,
         o.weight_decay, o.gnorm_scale, o.max_unorm, std::nullopt, o.skip_zeros},
        unwrap(grad), unwrap(param),
        {unwrap(s.state1), unwrap(s.state2), unwrap(s.absmax1), unwrap(s.absmax2), unwrap(s.code1),
         unwrap(s.code2)});
    if (update_norm != nullptr) *update_norm = norm;
  });
}
