// OpenCL 1.2: one device, and one queue that runs in order.
#include "gpu/driver.hpp"

#define CL_TARGET_OPENCL_VERSION 120
#ifdef __APPLE__
#include <OpenCL/opencl.h>
#else
#include <CL/cl.h>
#endif

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <map>
#include <vector>

namespace anybit::ext::gpu {
namespace {

void check(cl_int status, const char* call) {
  if (status == CL_SUCCESS) return;
  if (status == CL_MEM_OBJECT_ALLOCATION_FAILURE || status == CL_OUT_OF_HOST_MEMORY)
    throw std::bad_alloc();
  throw std::runtime_error(std::string(call) + " gave the OpenCL error " + std::to_string(status));
}

template <class T>
T info(cl_device_id device, cl_device_info what) {
  T value{};
  check(clGetDeviceInfo(device, what, sizeof(T), &value, nullptr), "clGetDeviceInfo");
  return value;
}

std::string text(cl_device_id device, cl_device_info what) {
  std::size_t length = 0;
  check(clGetDeviceInfo(device, what, 0, nullptr, &length), "clGetDeviceInfo");
  std::vector<char> value(length + 1);
  check(clGetDeviceInfo(device, what, length, value.data(), nullptr), "clGetDeviceInfo");
  return value.data();
}

std::string lower(std::string name) {
  for (char& c : name) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return name;
}

bool is_gpu(cl_device_id device) {
  return (info<cl_device_type>(device, CL_DEVICE_TYPE) & CL_DEVICE_TYPE_GPU) != 0;
}

/// Those that can run the kernels.
std::vector<cl_device_id> usable_devices() {
  constexpr cl_uint kMost = 32;
  std::array<cl_platform_id, kMost> platforms{};
  cl_uint platform_count = 0;
  if (clGetPlatformIDs(kMost, platforms.data(), &platform_count) != CL_SUCCESS ||
      platform_count == 0)
    throw std::runtime_error("there is no OpenCL device: no driver is installed");
  std::vector<cl_device_id> usable;
  for (cl_platform_id platform : std::span(platforms).first(std::min(platform_count, kMost))) {
    std::array<cl_device_id, kMost> devices{};
    cl_uint count = 0;
    if (clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, kMost, devices.data(), &count) != CL_SUCCESS)
      continue;
    for (cl_device_id device : std::span(devices).first(std::min(count, kMost))) {
      if (info<cl_bool>(device, CL_DEVICE_AVAILABLE) &&
          info<cl_bool>(device, CL_DEVICE_COMPILER_AVAILABLE) &&
          info<cl_bool>(device, CL_DEVICE_ENDIAN_LITTLE) &&
          info<std::size_t>(device, CL_DEVICE_MAX_WORK_GROUP_SIZE) >= kWorkGroup &&
          text(device, CL_DEVICE_OPENCL_C_VERSION) >= "OpenCL C 1.2") {
        usable.push_back(device);
      }
    }
  }
  if (usable.empty())
    throw std::runtime_error("there is no device with OpenCL C 1.2 and work-groups of 128");
  return usable;
}

/// The one that ANYBIT_OPENCL_DEVICE names, else a GPU with memory of its own, else any GPU.
cl_device_id choose_device() {
  const std::vector<cl_device_id> devices = usable_devices();
  const char* wanted = std::getenv("ANYBIT_OPENCL_DEVICE");
  if (wanted == nullptr || *wanted == '\0') {
    return *std::ranges::max_element(devices, {}, [](cl_device_id device) {
      return std::pair(is_gpu(device), !info<cl_bool>(device, CL_DEVICE_HOST_UNIFIED_MEMORY));
    });
  }
  std::string names;
  for (cl_device_id device : devices) {
    const std::string name = text(device, CL_DEVICE_NAME);
    if (lower(name).find(lower(wanted)) != std::string::npos) return device;
    names += (names.empty() ? "" : ", ") + name;
  }
  throw std::runtime_error(std::string("ANYBIT_OPENCL_DEVICE is '") + wanted +
                           "', but must be a part of one of: " + names);
}

class OpenCl final : public Driver {
 public:
  explicit OpenCl(std::string_view source) : source_(source), device_(choose_device()) {
    const std::string extensions = text(device_, CL_DEVICE_EXTENSIONS);
    const auto has = [&](const char* name) { return extensions.find(name) != std::string::npos; };
    constexpr cl_device_fp_config kExact = CL_FP_DENORM | CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT;
    features_ = {
        (info<cl_device_fp_config>(device_, CL_DEVICE_SINGLE_FP_CONFIG) & kExact) == kExact,
        has("cl_khr_int64_base_atomics") && has("cl_khr_int64_extended_atomics")};
    cl_int status = CL_SUCCESS;
    context_ = clCreateContext(nullptr, 1, &device_, nullptr, nullptr, &status);
    check(status, "clCreateContext");
    queue_ = clCreateCommandQueue(context_, device_, 0, &status);
    if (status != CL_SUCCESS) clReleaseContext(context_);
    check(status, "clCreateCommandQueue");
  }

  ~OpenCl() override {
    clFinish(queue_);
    for (const auto& [name, kernel] : kernels_) clReleaseKernel(kernel);
    if (program_ != nullptr) clReleaseProgram(program_);
    clReleaseCommandQueue(queue_);
    clReleaseContext(context_);
  }

  Description describe() const override {
    const bool gpu = is_gpu(device_);
    return {"opencl",
            "opencl (" + text(device_, CL_DEVICE_NAME) + (gpu ? ", gpu)" : ", cpu)"),
            info<cl_ulong>(device_, CL_DEVICE_GLOBAL_MEM_SIZE),
            info<cl_ulong>(device_, CL_DEVICE_MAX_MEM_ALLOC_SIZE),
            tensor_capabilities(gpu),
            text(device_, CL_DRIVER_VERSION)};
  }
  Features features() const override { return features_; }

  void* allocate(std::size_t bytes) override {
    cl_int status = CL_SUCCESS;
    cl_mem buffer = clCreateBuffer(context_, CL_MEM_READ_WRITE, bytes, nullptr, &status);
    check(status, "clCreateBuffer");
    return buffer;
  }
  void free(void* buffer) noexcept override { clReleaseMemObject(static_cast<cl_mem>(buffer)); }

  void upload(const void* from, void* buffer, std::size_t offset, std::size_t bytes) override {
    check(clEnqueueWriteBuffer(queue_, static_cast<cl_mem>(buffer), CL_TRUE, offset, bytes, from, 0,
                               nullptr, nullptr),
          "clEnqueueWriteBuffer");
  }
  void download(void* buffer, std::size_t offset, void* to, std::size_t bytes) override {
    check(clEnqueueReadBuffer(queue_, static_cast<cl_mem>(buffer), CL_TRUE, offset, bytes, to, 0,
                              nullptr, nullptr),
          "clEnqueueReadBuffer");
  }
  void copy(void* from, std::size_t from_offset, void* to, std::size_t to_offset,
            std::size_t bytes) override {
    check(clEnqueueCopyBuffer(queue_, static_cast<cl_mem>(from), static_cast<cl_mem>(to),
                              from_offset, to_offset, bytes, 0, nullptr, nullptr),
          "clEnqueueCopyBuffer");
  }

 private:
  void enqueue(const std::string& name, const Grid& grid,
               std::span<const Argument> arguments) override {
    cl_kernel kernel = find_kernel(name);
    for (cl_uint i = 0; i < arguments.size(); ++i)
      check(clSetKernelArg(kernel, i, arguments[i].size, arguments[i].data), "clSetKernelArg");
    if (const auto last = static_cast<cl_uint>(arguments.size()); grid.shared_bytes != 0)
      check(clSetKernelArg(kernel, last, grid.shared_bytes, nullptr), "clSetKernelArg");
    const auto local = static_cast<std::size_t>(grid.threads);
    const std::size_t global = static_cast<std::size_t>(grid.groups) * local;
    check(clEnqueueNDRangeKernel(queue_, kernel, 1, nullptr, &global, &local, 0, nullptr, nullptr),
          "clEnqueueNDRangeKernel");
  }

  cl_kernel find_kernel(const std::string& name) {
    if (const auto found = kernels_.find(name); found != kernels_.end()) return found->second;
    if (program_ == nullptr && log_.empty()) build();
    if (program_ == nullptr)
      throw std::runtime_error(std::string("the driver does not compile the kernels: ") +
                               log_.data());
    cl_int status = CL_SUCCESS;
    cl_kernel kernel = clCreateKernel(program_, name.c_str(), &status);
    check(status, "clCreateKernel");
    return kernels_[name] = kernel;
  }

  void build() {
    const char* source = source_.data();
    const std::size_t length = source_.size();
    cl_int status = CL_SUCCESS;
    cl_program program = clCreateProgramWithSource(context_, 1, &source, &length, &status);
    check(status, "clCreateProgramWithSource");
    const char* options = features_.exact_arithmetic
                              ? "-cl-std=CL1.2 -w -cl-fp32-correctly-rounded-divide-sqrt"
                              : "-cl-std=CL1.2 -w";
    if (clBuildProgram(program, 1, &device_, options, nullptr, nullptr) == CL_SUCCESS) {
      program_ = program;
      return;
    }
    std::size_t size = 0;
    clGetProgramBuildInfo(program, device_, CL_PROGRAM_BUILD_LOG, 0, nullptr, &size);
    log_.resize(size + 1);
    clGetProgramBuildInfo(program, device_, CL_PROGRAM_BUILD_LOG, size, log_.data(), nullptr);
    clReleaseProgram(program);
  }

  std::string_view source_;
  cl_device_id device_;
  Features features_;
  cl_context context_ = nullptr;
  cl_command_queue queue_ = nullptr;
  cl_program program_ = nullptr;
  /// Of a build that failed, and is not tried again.
  std::vector<char> log_;
  std::map<std::string, cl_kernel> kernels_;
};

}  // namespace

std::unique_ptr<Driver> open_driver(std::string_view program) {
  return std::make_unique<OpenCl>(program);
}

}  // namespace anybit::ext::gpu
