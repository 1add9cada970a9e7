#pragma once

#include <memory>
#include <vector>

#include "anybit/check.hpp"

namespace anybit {

/// Times the products of a language model that `backend` supports, with the weights already there.
std::vector<Timing> time_beside_cpu(const std::shared_ptr<Backend>& backend);

}  // namespace anybit
