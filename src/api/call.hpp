#pragma once

#include <initializer_list>
#include <vector>

#include "anybit/backends/platform.hpp"

namespace anybit {

inline std::vector<Tensor> call(const ops::Op& op, std::initializer_list<Tensor> inputs) {
  return default_registry().run(op, inputs);
}

}  // namespace anybit
