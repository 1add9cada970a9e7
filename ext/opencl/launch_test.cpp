#include <gmock/gmock.h>

#include "gpu/driver.hpp"

namespace anybit::ext::gpu {
namespace {

TEST(Launch, HasItsOwnGroupSizeAndSharedMemory) {
  const std::unique_ptr<Driver> gpu = open_driver(R"(
    __kernel void reverse(__global int* out, long offset, long dtype, __local int* shared) {
      shared[get_local_id(0)] = get_global_id(0);
      barrier(CLK_LOCAL_MEM_FENCE);
      out[get_global_id(0)] = shared[get_local_size(0) - 1 - get_local_id(0)];
    })");
  std::array<int, 6> out{};
  const Tensor there{.buffer = gpu->allocate(sizeof(out))};
  gpu->launch("reverse", {2, 3, 3 * sizeof(int)}, there);
  gpu->download(there.buffer, 0, out.data(), sizeof(out));
  gpu->free(there.buffer);
  EXPECT_THAT(out, testing::ElementsAre(2, 1, 0, 5, 4, 3));
}

}  // namespace
}  // namespace anybit::ext::gpu
