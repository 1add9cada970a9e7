// The entry point of the OpenCL, CUDA and SYCL plug-ins.
#include "embedded.hpp"
#include "gpu/driver.hpp"

const anybit_plugin* anybit_plugin_open(uint32_t /*host_abi*/, anybit_plugin_message* message) {
  using namespace anybit::ext;
  return open_extension([] { return gpu::make_extension(gpu::open_driver(embedded())); }, message);
}
