// An op's attributes by name, for the edges at which they cross into another language.
#pragma once

#include <string_view>

#pragma GCC visibility push(default)
namespace anybit::ops {

/// Calls `visitor(name, field)` for each attribute of one of the structs in `Op`. The names are
/// those of the fields, and are string literals.
template <class Known, class Visitor>
void for_each_attribute(Known& op, const Visitor& visitor) {
#define ANYBIT_ATTRIBUTE(field) \
  if constexpr (requires { op.field; }) visitor(#field, op.field)
  ANYBIT_ATTRIBUTE(alpha);
  ANYBIT_ATTRIBUTE(backward);
  ANYBIT_ATTRIBUTE(beta1);
  ANYBIT_ATTRIBUTE(beta2);
  ANYBIT_ATTRIBUTE(beta3);
  ANYBIT_ATTRIBUTE(bf16_codebook);
  ANYBIT_ATTRIBUTE(blocksize);
  ANYBIT_ATTRIBUTE(centred);
  ANYBIT_ATTRIBUTE(count);
  ANYBIT_ATTRIBUTE(dim);
  ANYBIT_ATTRIBUTE(dtype);
  ANYBIT_ATTRIBUTE(eps);
  ANYBIT_ATTRIBUTE(first);
  ANYBIT_ATTRIBUTE(gnorm_scale);
  ANYBIT_ATTRIBUTE(lr);
  ANYBIT_ATTRIBUTE(max_unorm);
  ANYBIT_ATTRIBUTE(optimizer);
  ANYBIT_ATTRIBUTE(param_norm);
  ANYBIT_ATTRIBUTE(precision);
  ANYBIT_ATTRIBUTE(reduction);
  ANYBIT_ATTRIBUTE(scale);
  ANYBIT_ATTRIBUTE(shape);
  ANYBIT_ATTRIBUTE(skip_zeros);
  ANYBIT_ATTRIBUTE(step);
  ANYBIT_ATTRIBUTE(tanh_approximation);
  ANYBIT_ATTRIBUTE(threshold);
  ANYBIT_ATTRIBUTE(type);
  ANYBIT_ATTRIBUTE(weight_decay);
  ANYBIT_ATTRIBUTE(window);
#undef ANYBIT_ATTRIBUTE
}

}  // namespace anybit::ops
#pragma GCC visibility pop
