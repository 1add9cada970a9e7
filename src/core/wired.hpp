#pragma once

#include "anybit/core/tensor.hpp"

namespace anybit {

/// A view of `tensor` whose pages count as weights for `set_wired_limit` while the view lives.
Tensor as_weights(const Tensor& tensor);

}  // namespace anybit
