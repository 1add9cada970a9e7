// The kit on `opencl`, for `make test-oclgrind`. Oclgrind is thousands of times slower than a
// device, so this takes only small cases. It fails unless they reach every kernel.
#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>
#include <dlfcn.h>

#include <algorithm>
#include <iostream>
#include <set>
#include <sstream>

#include "anybit/check.hpp"

namespace {

constexpr std::size_t kMostBytes = 20'000;
constexpr std::int64_t kMostRows = 17;

std::set<std::string> all_kernels;
std::set<std::string> used_kernels;

/// At each write from the host, Oclgrind replaces its record of what is set in a buffer by one of
/// that write's size. Mapping the buffer marks all of it as set. That hides nothing: the kit fills
/// its buffers with NaN, and so finds their unset values itself.
void mark_as_set(cl_command_queue queue, cl_mem buffer) {
  std::size_t size = 0;
  clGetMemObjectInfo(buffer, CL_MEM_SIZE, sizeof size, &size, nullptr);
  void* whole = clEnqueueMapBuffer(queue, buffer, CL_TRUE, CL_MAP_WRITE, 0, size, 0, {}, {}, {});
  clEnqueueUnmapMemObject(queue, buffer, whole, 0, {}, {});
}

/// The first small case of each kind.
bool is_wanted(const anybit::ops::Op& op, std::span<const anybit::Tensor> inputs) {
  std::size_t bytes = 0;
  for (const anybit::Tensor& input : inputs) {
    if (input.defined() && input.size() == 0) return false;
    bytes += input.defined() ? input.bytes() : 0;
  }
  const anybit::Tensor& x = inputs.front();
  if (x.size() < 5 || x.shape().rows() > kMostRows || bytes > kMostBytes) return false;
  std::ostringstream kind;
  kind << op.index() << ' ' << (x.shape().rows() == 1);
  if (const auto* product = std::get_if<anybit::ops::QuantizedMatmul>(&op)) {
    kind << static_cast<int>(product->format.family) << product->backward
         << (x.shape().columns() % 16 == 0);
  } else if (const auto* step = std::get_if<anybit::ops::OptimizerStep>(&op)) {
    kind << static_cast<int>(step->optimizer) << (step->max_unorm == 0) << inputs[2].dtype();
  } else {
    // Attention has a kernel for each type of its fourth input, the cache.
    kind << (inputs.size() > 3 && inputs[3].defined() ? inputs[3] : x).dtype();
  }
  static std::set<std::string> taken;
  return taken.insert(kind.str()).second;
}

}  // namespace

// The plug-in finds these before Oclgrind's.
#define NEXT(function) (reinterpret_cast<decltype(&(function))>(dlsym(RTLD_NEXT, #function)))
#pragma GCC visibility push(default)
// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
cl_int clEnqueueWriteBuffer(cl_command_queue queue, cl_mem to, cl_bool blocking, size_t offset,
                            size_t size, const void* from, cl_uint waits, const cl_event* events,
                            cl_event* done) {
  const cl_int status =
      NEXT(clEnqueueWriteBuffer)(queue, to, blocking, offset, size, from, waits, events, done);
  mark_as_set(queue, to);
  return status;
}

cl_int clEnqueueCopyBuffer(cl_command_queue queue, cl_mem from, cl_mem to, size_t from_offset,
                           size_t to_offset, size_t size, cl_uint waits, const cl_event* events,
                           cl_event* done) {
  const cl_int status =
      NEXT(clEnqueueCopyBuffer)(queue, from, to, from_offset, to_offset, size, waits, events, done);
  mark_as_set(queue, to);
  return status;
}

/// Oclgrind computes with the host's floats, but does not say that they are exact.
cl_int clGetDeviceInfo(cl_device_id id, cl_device_info what, size_t size, void* out, size_t* used) {
  const cl_int status = NEXT(clGetDeviceInfo)(id, what, size, out, used);
  if (what == CL_DEVICE_SINGLE_FP_CONFIG && out != nullptr)
    *static_cast<cl_device_fp_config*>(out) |= CL_FP_DENORM | CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT;
  return status;
}

cl_kernel clCreateKernel(cl_program program, const char* name, cl_int* status) {
  std::array<char, 4096> names{};
  clGetProgramInfo(program, CL_PROGRAM_KERNEL_NAMES, names.size(), names.data(), nullptr);
  std::istringstream list(names.data());
  for (std::string each; std::getline(list, each, ';');) all_kernels.insert(each);
  used_kernels.insert(name);
  return NEXT(clCreateKernel)(program, name, status);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
#pragma GCC visibility pop

int main(int argc, char** argv) try {
  anybit::ConformanceOptions options;
  options.ops.assign(argv + 1, argv + argc);
  options.takes = is_wanted;
  const anybit::CheckReport report = anybit::check_backend("opencl", options, false);
  std::cout << to_string(report) << '\n';
  for (const std::string& name : all_kernels) {
    if (!used_kernels.contains(name)) std::cout << "no case reached the kernel " << name << '\n';
  }
  return report.ok() && !all_kernels.empty() && used_kernels == all_kernels ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
