// The driver's library is opened at run time, so that this plug-in loads on any machine.
#include "cuda/driver.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <utility>

namespace anybit::ext::cuda {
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

/// The driver tells only its version of CUDA. Its own is in the name of its library's file.
std::string driver_version() {
  int cuda = 0;
  ANYBIT_CHECKED(cuDriverGetVersion, &cuda);
  Dl_info library{.dli_fname = ""};
  dladdr(find_symbol("cuInit"), &library);
  std::error_code ignored;
  return std::filesystem::canonical(library.dli_fname, ignored).filename().string() + " " +
         std::to_string(cuda);
}

/// Recordings take memory by their launches, and those of a session that has ended are never used
/// again. This holds every size of batch for a few large models.
constexpr std::size_t kMostRecordedLaunches = 1 << 15;

}  // namespace

void Card::Destroy::operator()(CUgraph graph) const { ANYBIT_CUDA(cuGraphDestroy)(graph); }
void Card::Destroy::operator()(CUgraphExec graph) const { ANYBIT_CUDA(cuGraphExecDestroy)(graph); }
void Card::Destroy::operator()(CUevent event) const { ANYBIT_CUDA(cuEventDestroy)(event); }

Card::Card(std::string_view binary) : binary_(binary) {
  if (const CUresult status = ANYBIT_CUDA(cuInit)(0); status != CUDA_SUCCESS)
    throw std::runtime_error("there is no CUDA device: " + explain(status));
  ANYBIT_CHECKED(cuDeviceGet, &device_, 0);
  ANYBIT_CHECKED(cuDevicePrimaryCtxRetain, &context_, device_);
  const Current current(context_);
  const CUresult loading = ANYBIT_CUDA(cuModuleLoadData)(&module_, binary.data());
  if (loading == CUDA_ERROR_NO_BINARY_FOR_GPU)
    throw std::runtime_error("this build has no code for a card of compute capability " + kind());
  check(loading, "cuModuleLoadData");
  ANYBIT_CHECKED(cuStreamCreate, &recorder_, CU_STREAM_NON_BLOCKING);
  capability_ = capability_of_code();
  multiprocessors_ = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
}

int Card::attribute(CUdevice_attribute which) const {
  int value = 0;
  ANYBIT_CHECKED(cuDeviceGetAttribute, &value, which, device_);
  return value;
}

std::string Card::kind() const {
  return std::to_string(attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)).append(".") +
         std::to_string(attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR));
}

int Card::capability_of_code() {
  int version = 0;
  ANYBIT_CHECKED(cuFuncGetAttribute, &version, CU_FUNC_ATTRIBUTE_PTX_VERSION,
                 find_kernel("version_of_code").handle);
  return version;
}

Description Card::describe() const {
  const Current current(context_);
  std::array<char, 256> name{};
  ANYBIT_CHECKED(cuDeviceGetName, name.data(), static_cast<int>(name.size()) - 1, device_);
  // Other programs have a part of the card. What is left is rounded down, so that a model which
  // does not fit is split in the same way from one day to the next.
  std::size_t available = 0, total = 0;
  ANYBIT_CHECKED(cuMemGetInfo, &available, &total);
  const std::size_t capacity = available - available % std::bit_floor(total / 32 + 1);
  return {"cuda",
          std::string("cuda (") + name.data() + ")",
          std::max<std::size_t>(capacity, 1),
          /*largest_buffer=*/0,
          tensor_capabilities(true) | ANYBIT_PLUGIN_REPLAYS,
          driver_version()};
}

// Tensor cores of other generations round in other ways, and so may another compiler's `exp`.
std::string Card::revision() const {
  return std::string(" on ").append(kind()) + ", kernels " +
         std::to_string(std::hash<std::string_view>()(binary_));
}

void Card::replace_kernels(gpu::Launchers& table) {
  if (!has_own_kernels()) return;
  add_own_products(table);
  add_own_attention(table);
}

void* Card::allocate(std::size_t bytes) {
  const Current current(context_);
  CUdeviceptr buffer = 0;
  ANYBIT_CHECKED(cuMemAlloc, &buffer, bytes);
  return std::bit_cast<void*>(buffer);
}

void Card::free(void* buffer) noexcept {
  guard(nullptr, [&] {
    wait();  // Queued kernels may still use it.
    const Current current(context_);
    ANYBIT_CHECKED(cuMemFree, address(buffer, 0));
  });
}

void Card::upload(const void* from, void* buffer, std::size_t offset, std::size_t bytes) {
  const Current current(context_);
  ANYBIT_CHECKED(cuMemcpyHtoD, address(buffer, offset), from, bytes);
}

void Card::download(void* buffer, std::size_t offset, void* to, std::size_t bytes) {
  const Current current(context_);
  ANYBIT_CHECKED(cuMemcpyDtoH, to, address(buffer, offset), bytes);
}

void Card::copy(void* from, std::size_t from_offset, void* to, std::size_t to_offset,
                std::size_t bytes) {
  const Current current(context_);
  ANYBIT_CHECKED(cuMemcpyDtoD, address(to, to_offset), address(from, from_offset), bytes);
}

void Card::wait() {
  const Current current(context_);
  ANYBIT_CHECKED(cuStreamSynchronize, nullptr);
}

bool Card::can_time() const {
  if (stream_ != nullptr) return false;
  const Current current(context_);
  std::size_t available = 0, total = 0;
  ANYBIT_CHECKED(cuMemGetInfo, &available, &total);
  return available / 2 > static_cast<std::size_t>(attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE));
}

double Card::seconds_of(const std::function<void()>& launches) {
  const Current current(context_);
  const auto make_event = [] {
    CUevent event = nullptr;
    ANYBIT_CHECKED(cuEventCreate, &event, CU_EVENT_DEFAULT);
    return std::unique_ptr<CUevent_st, Destroy>(event);
  };
  const auto start = make_event(), end = make_event();
  const auto bytes = static_cast<std::size_t>(attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE));
  const std::shared_ptr<void> filler(allocate(bytes), [this](void* buffer) { free(buffer); });
  float shortest = INFINITY;
  for (int run = 0; run < 3; ++run) {
    ANYBIT_CHECKED(cuMemsetD8, address(filler.get(), 0), 0, bytes);
    ANYBIT_CHECKED(cuEventRecord, start.get(), nullptr);
    launches();
    ANYBIT_CHECKED(cuEventRecord, end.get(), nullptr);
    wait();
    float milliseconds = 0;
    ANYBIT_CHECKED(cuEventElapsedTime, &milliseconds, start.get(), end.get());
    shortest = std::min(shortest, milliseconds);
  }
  return double{shortest} / 1000;
}

void Card::run_recorded(const Series::Key& key, const std::function<void()>& launches) {
  const Current current(context_);
  const auto known = std::ranges::find(recent_, key, &Recording::key);
  if (known == recent_.end()) {
    const std::size_t before = launches_;
    launches();  // It may time kernels, which a recording could not.
    recorded_launches_ += recent_.emplace_front(Recording{key, launches_ - before + 1}).launches;
    for (; recorded_launches_ > kMostRecordedLaunches; recent_.pop_back())
      recorded_launches_ -= recent_.back().launches;
    return;
  }
  recent_.splice(recent_.begin(), recent_, known);
  if (!known->graph) known->graph = record(launches);
  ANYBIT_CHECKED(cuGraphLaunch, known->graph.get(), nullptr);
}

Card::Graph Card::record(const std::function<void()>& launches) {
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

Card::Function& Card::find_kernel(const std::string& name) {
  Function& kernel = kernels_[name];
  if (kernel.handle == nullptr)
    ANYBIT_CHECKED(cuModuleGetFunction, &kernel.handle, module_, name.c_str());
  return kernel;
}

void Card::enqueue(const std::string& name, const gpu::Grid& grid,
                   std::span<const gpu::Argument> arguments) {
  const Current current(context_);
  ++launches_;
  pointers_.clear();
  for (const gpu::Argument& argument : arguments)
    pointers_.push_back(const_cast<void*>(argument.data));
  Function& kernel = find_kernel(name);
  if (grid.shared_bytes > kernel.shared_bytes) {  // Past 48 KB in all, a kernel has to ask.
    ANYBIT_CHECKED(cuFuncSetAttribute, kernel.handle,
                   CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                   static_cast<int>(grid.shared_bytes));
    kernel.shared_bytes = grid.shared_bytes;
  }
  CUlaunchAttribute dependent{.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION};
  dependent.value.programmaticStreamSerializationAllowed = 1;
  const CUlaunchConfig launch{static_cast<unsigned>(grid.groups),       1,       1,
                              static_cast<unsigned>(grid.threads),      1,       1,
                              static_cast<unsigned>(grid.shared_bytes), stream_, &dependent,
                              /*numAttrs=*/capability_ >= 90 ? 1U : 0U};
  check(ANYBIT_CUDA(cuLaunchKernelEx)(&launch, kernel.handle, pointers_.data(), nullptr),
        name.c_str());
}

}  // namespace anybit::ext::cuda

std::unique_ptr<anybit::ext::gpu::Driver> anybit::ext::gpu::open_driver(std::string_view program) {
  return std::make_unique<cuda::Card>(program);
}
