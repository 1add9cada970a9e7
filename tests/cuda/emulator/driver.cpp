// A stand-in for NVIDIA's libcuda.so.1, for tests: the calls that the `cuda` plug-in makes, on a
// card whose kernels are interpreted from their PTX. It says nothing about speed.
#include <mutex>
#include <utility>

#include "card.hpp"

#pragma GCC visibility push(default)
#include <cuda.h>

/// What the card has done so far, as a line for each count.
extern "C" const char* emulator_counts();
#pragma GCC visibility pop

using emulator::Card;
using emulator::Fault;

struct CUctx_st {};
struct CUstream_st {};
struct CUevent_st {
  float milliseconds;
};
struct CUgraph_st {
  Card::Graph launches;
};
struct CUgraphExec_st {
  Card::Graph launches;
};

namespace {

/// Never destroyed, as a driver is not.
Card& card() {
  static Card* const only = new Card;
  return *only;
}

std::mutex mutex;
CUctx_st context;
CUstream_st own_stream;
thread_local int contexts_pushed = 0;
/// The reason for the last error, which `cuGetErrorString` gives.
thread_local std::string reason;

/// Runs the body of a call that needs the context to be current.
template <class Body>
CUresult call(const Body& body) {
  const std::lock_guard lock(mutex);
  try {
    if (contexts_pushed == 0) throw Fault("this thread has no current context");
    body();
    return CUDA_SUCCESS;
  } catch (const std::exception& error) {
    reason = error.what();
    return CUDA_ERROR_INVALID_VALUE;
  }
}

/// The same for one that waits for the default stream.
template <class Body>
CUresult call_after_waiting(const char* counted, std::size_t bytes, const Body& body) {
  return call([&] {
    card().wait();
    ++card().counts[counted];
    card().counts[std::string("bytes of ") + counted] += bytes;
    body();
  });
}

Card::Function& function_of(CUfunction handle) {
  return *reinterpret_cast<Card::Function*>(handle);
}

}  // namespace

const char* emulator_counts() {
  static std::string text;
  const std::lock_guard lock(mutex);
  text.clear();
  for (const auto& [name, count] : card().counts)
    text += name + "\t" + std::to_string(count) + "\n";
  return text.c_str();
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): cuda.h has its own style.

CUresult cuInit(unsigned /*flags*/) {
  try {
    card();
  } catch (const Fault& fault) {
    reason = fault.what();
    return CUDA_ERROR_INVALID_VALUE;
  }
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  reason = "no CUDA-capable device is detected";
  return visible != nullptr && *visible == '\0' ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult /*error*/, const char** text) {
  return *text = reason.c_str(), CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) { return *version = CUDA_VERSION, CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* device, int /*number*/) { return *device = 0, CUDA_SUCCESS; }

CUresult cuDeviceGetName(char* name, int size, CUdevice /*device*/) {
  std::snprintf(name, static_cast<std::size_t>(size), "emulated sm_%d", card().capability);
  return CUDA_SUCCESS;
}

// The card is small, so that small tests fill it.
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice /*device*/) {
  const std::map<CUdevice_attribute, int> values{
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, card().capability / 10},
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, card().capability % 10},
      {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 4},
      {CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, 1 << 16}};
  reason = "the emulator does not know this attribute";
  if (!values.contains(attribute)) return CUDA_ERROR_INVALID_VALUE;
  return *value = values.at(attribute), CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* primary, CUdevice /*device*/) {
  return *primary = &context, CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxReset(CUdevice /*device*/) { return card() = Card(), CUDA_SUCCESS; }
CUresult cuCtxPushCurrent(CUcontext /*context*/) { return ++contexts_pushed, CUDA_SUCCESS; }
CUresult cuCtxPopCurrent(CUcontext* /*popped*/) {
  return call([] { --contexts_pushed; });
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  if (card().capability < 75) return CUDA_ERROR_NO_BINARY_FOR_GPU;  // nvcc 13 has none that old.
  return call([&] {
    *module = reinterpret_cast<CUmodule>(&card().modules.emplace_back(image, card().memory));
  });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule handle, const char* name) {
  return call([&] {
    auto& module = *reinterpret_cast<emulator::Module*>(handle);
    const emulator::Kernel* kernel = module.find(name);
    if (kernel == nullptr) throw Fault(std::string("there is no kernel ") + name);
    // An older card gets the same PTX, but is told that it has code of its own.
    const int capability = std::min(module.capability(), card().capability);
    *function = reinterpret_cast<CUfunction>(
        &card().functions.try_emplace(kernel, Card::Function{kernel, capability}).first->second);
  });
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction function) {
  return call([&] {
    if (attribute != CU_FUNC_ATTRIBUTE_PTX_VERSION)
      throw Fault("the emulator does not know this attribute");
    *value = function_of(function).capability;
  });
}

CUresult cuFuncSetAttribute(CUfunction handle, CUfunction_attribute attribute, int value) {
  return call([&] {
    Card::Function& function = function_of(handle);
    const auto bytes = static_cast<std::size_t>(value);
    if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)
      throw Fault("the emulator does not know this attribute");
    if (function.kernel->static_shared_bytes + bytes > card().shared_bytes())
      throw Fault("the card has less shared memory for a block");
    function.dynamic_shared_bytes = bytes;
  });
}

CUresult cuMemGetInfo(std::size_t* available, std::size_t* total) {
  return call([&] { *available = (*total = card().capacity) - card().memory.used(); });
}

CUresult cuMemAlloc(CUdeviceptr* address, std::size_t bytes) {
  const CUresult status = call([&] {
    if (bytes == 0) throw Fault("a buffer has at least a byte");
    *address = card().memory.allocate(bytes, card().capacity);
    reason = "out of memory";
  });
  return status == CUDA_SUCCESS && *address == 0 ? CUDA_ERROR_OUT_OF_MEMORY : status;
}

CUresult cuMemFree(CUdeviceptr address) {
  return call_after_waiting("frees", 0, [&] { card().memory.free(address); });
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, std::size_t bytes) {
  return call_after_waiting("uploads", bytes,
                            [&] { std::memcpy(card().memory.at(to, bytes), from, bytes); });
}

CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, std::size_t bytes) {
  return call_after_waiting("downloads", bytes,
                            [&] { std::memcpy(to, card().memory.at(from, bytes), bytes); });
}

CUresult cuMemcpyDtoD(CUdeviceptr to, CUdeviceptr from, std::size_t bytes) {
  return call_after_waiting("copies", bytes, [&] {
    if (to < from + bytes && from < to + bytes) throw Fault("the two ranges overlap");
    std::memcpy(card().memory.at(to, bytes), card().memory.at(from, bytes), bytes);
  });
}

CUresult cuMemsetD8(CUdeviceptr to, unsigned char value, std::size_t bytes) {
  return call_after_waiting("fills", bytes,
                            [&] { std::memset(card().memory.at(to, bytes), value, bytes); });
}

CUresult cuStreamCreate(CUstream* stream, unsigned /*flags*/) {
  return call([&] { *stream = &own_stream; });
}

CUresult cuStreamSynchronize(CUstream /*stream*/) {
  return call([] { card().wait(); });
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction handle, void** parameters,
                          void** /*extra*/) {
  return call([&] {
    const Card::Function& function = function_of(handle);
    if (config->gridDimY * config->gridDimZ * config->blockDimY * config->blockDimZ != 1)
      throw Fault("the emulator takes only grids and blocks of one dimension");
    emulator::Launch launch{function.kernel,
                            config->gridDimX,
                            config->blockDimX,
                            config->sharedMemBytes,
                            std::vector<std::uint8_t>(function.kernel->parameter_bytes),
                            false};
    for (const auto& [offset, size] : function.kernel->parameters)
      std::memcpy(launch.parameters.data() + offset, *parameters++, size);
    for (const CUlaunchAttribute& attribute : std::span(config->attrs, config->numAttrs)) {
      if (attribute.id != CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
        throw Fault("the emulator does not know this attribute");
      launch.is_dependent = attribute.value.programmaticStreamSerializationAllowed != 0;
    }
    card().check(function, launch);
    std::optional<Card::Graph>& capture = card().capture;
    if (capture.has_value() != (config->hStream != nullptr))
      throw Fault(capture ? "the launch is not in the stream that is captured"
                          : "nothing orders this stream with the default one");
    if (capture) return capture->push_back(std::move(launch));
    ++card().counts["launches"];
    card().run(launch);
  });
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode /*mode*/) {
  return call([&] {
    if (stream == nullptr || card().capture) throw Fault("this stream cannot be captured");
    card().capture.emplace();
  });
}

CUresult cuStreamEndCapture(CUstream /*stream*/, CUgraph* graph) {
  return call([&] {
    std::optional<Card::Graph> launches = std::exchange(card().capture, std::nullopt);
    if (!launches) throw Fault("the stream is not being captured");
    *graph = new CUgraph_st{std::move(*launches)};
  });
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* made, CUgraph graph,
                                     unsigned long long /*flags*/) {
  return call([&] {
    *made = new CUgraphExec_st{graph->launches};
    ++card().counts["graphs"];
  });
}

CUresult cuGraphLaunch(CUgraphExec graph, CUstream /*stream*/) {
  return call([&] {
    if (card().capture) throw Fault("the launch is not in the stream that is captured");
    ++card().counts["graph launches"];
    for (const emulator::Launch& launch : graph->launches) card().run(launch);
  });
}

CUresult cuGraphDestroy(CUgraph graph) {
  return call([&] { delete graph; });
}
CUresult cuGraphExecDestroy(CUgraphExec graph) {
  return call([&] { delete graph; });
}

CUresult cuEventCreate(CUevent* event, unsigned /*flags*/) {
  return call([&] { *event = new CUevent_st{}; });
}

CUresult cuEventDestroy(CUevent event) {
  return call([&] { delete event; });
}

CUresult cuEventRecord(CUevent event, CUstream /*stream*/) {
  return call_after_waiting("events", 0, [&] { event->milliseconds = card().milliseconds(); });
}

CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  return call([&] { *milliseconds = end->milliseconds - start->milliseconds; });
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
