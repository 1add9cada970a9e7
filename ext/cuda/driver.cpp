// CUDA's driver API on the first visible device, and its default stream, which runs in order.
//
// The driver's library is opened at run time, so that this plug-in loads on any machine.
#include "gpu/driver.hpp"

#include <cuda.h>
#include <dlfcn.h>

#include <algorithm>
#include <bit>
#include <list>
#include <map>
#include <utility>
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
    ANYBIT_CHECKED(cuStreamCreate, &recorder_, CU_STREAM_NON_BLOCKING);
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

  /// The second time that a key comes, its launches are recorded as a CUDA graph. From then on they
  /// cost the host one call.
  void run_recorded(const Series::Key& key, const std::function<void()>& launches) override {
    const Current current(context_);
    const auto known = std::ranges::find(recent_, key, &Recording::key);
    if (known == recent_.end()) {
      if (recent_.size() == kMostRecordings) recent_.pop_back();
      recent_.push_front({key});
      return launches();
    }
    recent_.splice(recent_.begin(), recent_, known);
    if (!known->graph) known->graph = record(launches);
    ANYBIT_CHECKED(cuGraphLaunch, known->graph.get(), nullptr);
  }

 private:
  struct Destroy {
    void operator()(CUgraph graph) const { ANYBIT_CUDA(cuGraphDestroy)(graph); }
    void operator()(CUgraphExec graph) const { ANYBIT_CUDA(cuGraphExecDestroy)(graph); }
  };
  using Graph = std::unique_ptr<CUgraphExec_st, Destroy>;
  struct Recording {
    Series::Key key;
    Graph graph;
  };
  /// An engine has a key for each count of rows and sequences that its batches come to have.
  static constexpr std::size_t kMostRecordings = 128;

  Graph record(const std::function<void()>& launches) {
    const auto stop = [&] {
      CUgraph recorded = nullptr;
      ANYBIT_CHECKED(cuStreamEndCapture, std::exchange(stream_, nullptr), &recorded);
      return std::unique_ptr<CUgraph_st, Destroy>(recorded);
    };
    ANYBIT_CHECKED(cuStreamBeginCapture, recorder_, CU_STREAM_CAPTURE_MODE_RELAXED);
    stream_ = recorder_;
    try {
      launches();
    } catch (...) {
      guard(nullptr, stop);
      throw;
    }
    CUgraphExec graph = nullptr;
    ANYBIT_CHECKED(cuGraphInstantiateWithFlags, &graph, stop().get(), 0);
    return Graph(graph);
  }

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

  CUfunction find_kernel(const std::string& name) {
    if (const auto found = kernels_.find(name); found != kernels_.end()) return found->second;
    CUfunction kernel = nullptr;
    ANYBIT_CHECKED(cuModuleGetFunction, &kernel, module_, name.c_str());
    return kernels_[name] = kernel;
  }

  void enqueue(const std::string& name, const Grid& grid,
               std::span<const Argument> arguments) override {
    const Current current(context_);
    pointers_.clear();
    for (const Argument& argument : arguments)
      pointers_.push_back(const_cast<void*>(argument.data));
    CUfunction kernel = find_kernel(name);
    if (grid.shared_bytes != 0) {  // Past 48 KB in all, a kernel has to ask.
      ANYBIT_CHECKED(cuFuncSetAttribute, kernel, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                     static_cast<int>(grid.shared_bytes));
    }
    ANYBIT_CHECKED(cuLaunchKernel, kernel, static_cast<unsigned>(grid.groups), 1, 1,
                   static_cast<unsigned>(grid.threads), 1, 1,
                   static_cast<unsigned>(grid.shared_bytes), stream_, pointers_.data(), nullptr);
  }

  CUdevice device_ = 0;
  CUcontext context_ = nullptr;
  CUmodule module_ = nullptr;
  /// Where kernels go: the default stream, but `recorder_` while a graph is recorded.
  CUstream stream_ = nullptr;
  CUstream recorder_ = nullptr;
  /// The latest first.
  std::list<Recording> recent_;
  std::map<std::string, CUfunction> kernels_;
  std::vector<void*> pointers_;
};

}  // namespace

std::unique_ptr<Driver> open_driver(std::string_view program) {
  return std::make_unique<Cuda>(program);
}

}  // namespace anybit::ext::gpu
