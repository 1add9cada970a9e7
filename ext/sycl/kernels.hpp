// SYCL links its kernels into the program, so they enter themselves here to be found by name.
#pragma once

#include <map>
#include <sycl/sycl.hpp>

#include "gpu/driver.hpp"

namespace anybit::ext::gpu {

using SyclKernel = void (*)(sycl::queue&, sycl::nd_range<1>, std::span<const Argument>);

std::map<std::string, SyclKernel>& sycl_kernels();

}  // namespace anybit::ext::gpu
