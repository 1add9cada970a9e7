// CUDA's driver API on the first visible device, and its default stream, which runs in order.
//
// The driver's library is opened at run time, so that this plug-in loads on any machine.
// This file has never run on a GPU: see docs/backends.md.
#include "gpu/driver.hpp"

#include <cuda.h>
#include <dlfcn.h>

#include <bit>
#include <map>
#include <vector>

namespace anybit::ext::gpu {
namespace {

void* open_library() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr)
    throw std::runtime_error("there is no CUDA device: NVIDIA's driver is not installed");
  return library;
}

void* find_symbol(const char* name) {
  static void* const library = open_library();
  void* symbol = dlsym(library, name);
  if (symbol == nullptr) throw std::runtime_error(std::string("NVIDIA's driver lacks ") + name);
  return symbol;
}

// cuda.h renames functions by macros, as cuMemAlloc to cuMemAlloc_v2, so names are expanded first.
#define ANYBIT_QUOTE(name) #name
#define ANYBIT_CUDA(function)                                                         \
  [] {                                                                                \
    static const auto found =                                                         \
        reinterpret_cast<decltype(&(function))>(find_symbol(ANYBIT_QUOTE(function))); \
    return found;                                                                     \
  }()
#define ANYBIT_CHECKED(function, ...) check(ANYBIT_CUDA(function)(__VA_ARGS__), #function)

std::string explain(CUresult status) {
  const char* text = nullptr;
  ANYBIT_CUDA(cuGetErrorString)(status, &text);
  return text != nullptr ? text : "error " + std::to_string(status);
}

void check(CUresult status, const char* call) {
  if (status == CUDA_ERROR_OUT_OF_MEMORY) throw std::bad_alloc();
  if (status != CUDA_SUCCESS) throw std::runtime_error(call + (": " + explain(status)));
}

CUdeviceptr address(void* buffer, std::size_t offset) {
  return std::bit_cast<CUdeviceptr>(buffer) + offset;
}

class Cuda final : public Driver {
 public:
  explicit Cuda(std::string_view binary) {
    if (const CUresult status = ANYBIT_CUDA(cuInit)(0); status != CUDA_SUCCESS)
      throw std::runtime_error("there is no CUDA device: " + explain(status));
    ANYBIT_CHECKED(cuDeviceGet, &device_, 0);
    ANYBIT_CHECKED(cuDevicePrimaryCtxRetain, &context_, device_);
    // Now, so that a GPU which this build has no code for never becomes the default.
    const Current current(context_);
    ANYBIT_CHECKED(cuModuleLoadData, &module_, binary.data());
  }

  Description describe() const override {
    std::array<char, 256> name{};
    std::size_t capacity = 0;
    ANYBIT_CHECKED(cuDeviceGetName, name.data(), static_cast<int>(name.size()) - 1, device_);
    ANYBIT_CHECKED(cuDeviceTotalMem, &capacity, device_);
    return {"cuda", std::string("cuda (") + name.data() + ")", capacity};
  }
  Features features() const override { return {}; }

  void* allocate(std::size_t bytes) override {
    const Current current(context_);
    CUdeviceptr buffer = 0;
    ANYBIT_CHECKED(cuMemAlloc, &buffer, bytes);
    return std::bit_cast<void*>(buffer);
  }
  void free(void* buffer) noexcept override {
    guard(nullptr, [&] {
      const Current current(context_);
      ANYBIT_CHECKED(cuStreamSynchronize, nullptr);  // Queued kernels may still use it.
      ANYBIT_CHECKED(cuMemFree, address(buffer, 0));
    });
  }

  void upload(const void* from, void* buffer, std::size_t offset, std::size_t bytes) override {
    const Current current(context_);
    ANYBIT_CHECKED(cuMemcpyHtoD, address(buffer, offset), from, bytes);
  }
  void download(void* buffer, std::size_t offset, void* to, std::size_t bytes) override {
    const Current current(context_);
    ANYBIT_CHECKED(cuMemcpyDtoH, to, address(buffer, offset), bytes);
  }
  void copy(void* from, std::size_t from_offset, void* to, std::size_t to_offset,
            std::size_t bytes) override {
    const Current current(context_);
    ANYBIT_CHECKED(cuMemcpyDtoD, address(to, to_offset), address(from, from_offset), bytes);
  }

 private:
  /// Calls come from any thread, which may be using another context for work of its own.
  struct Current {
    explicit Current(CUcontext context) : pop(ANYBIT_CUDA(cuCtxPopCurrent)) {
      ANYBIT_CHECKED(cuCtxPushCurrent, context);
    }
    ~Current() {
      CUcontext popped = nullptr;
      pop(&popped);
    }
    decltype(&cuCtxPopCurrent) pop;
  };

  void enqueue(const std::string& name, std::uint32_t groups,
               std::span<const Argument> arguments) override {
    const Current current(context_);
    CUfunction& kernel = kernels_[name];
    if (kernel == nullptr) ANYBIT_CHECKED(cuModuleGetFunction, &kernel, module_, name.c_str());
    pointers_.clear();
    for (const Argument& argument : arguments)
      pointers_.push_back(const_cast<void*>(argument.data));
    ANYBIT_CHECKED(cuLaunchKernel, kernel, groups, 1, 1, kWorkGroup, 1, 1, 0, nullptr,
                   pointers_.data(), nullptr);
  }

  CUdevice device_ = 0;
  CUcontext context_ = nullptr;
  CUmodule module_ = nullptr;
  std::map<std::string, CUfunction> kernels_;
  std::vector<void*> pointers_;
};

}  // namespace

std::unique_ptr<Driver> open_driver(std::string_view program) {
  return std::make_unique<Cuda>(program);
}

}  // namespace anybit::ext::gpu
