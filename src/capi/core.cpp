// Errors, memory, threads and tensors.
#include <cstdio>
#include <new>

#include "capi/boundary.hpp"

namespace anybit::capi {
namespace {

// Not a std::string: reporting that memory ran out must not need any.
thread_local char last_error[1024];

int fail(int status, const char* message) noexcept {
  std::snprintf(last_error, sizeof(last_error), "%s", message);
  return status;
}

}  // namespace

int guard(FunctionRef<void()> body) noexcept {
  try {
    body();
    return ANYBIT_OK;
  } catch (const InvalidArgument& error) {
    return fail(ANYBIT_INVALID_ARGUMENT, error.what());
  } catch (const Unsupported& error) {
    return fail(ANYBIT_UNSUPPORTED, error.what());
  } catch (const OutOfMemory& error) {
    return fail(ANYBIT_OUT_OF_MEMORY, error.what());
  } catch (const std::bad_alloc&) {
    return fail(ANYBIT_OUT_OF_MEMORY, "out of memory");
  } catch (const FileError& error) {
    return fail(ANYBIT_FILE_ERROR, error.what());
  } catch (const FormatError& error) {
    return fail(ANYBIT_FORMAT_ERROR, error.what());
  } catch (const std::exception& error) {
    return fail(ANYBIT_ERROR, error.what());
  } catch (...) {
    return fail(ANYBIT_ERROR, "an unknown exception");
  }
}

Shape to_shape(const std::int64_t* dims, std::size_t rank) {
  return rank == 0 ? Shape() : Shape(std::span(&required(dims, "shape"), rank));
}

}  // namespace anybit::capi

using namespace anybit;
using namespace anybit::capi;

static_assert(ANYBIT_I64 == static_cast<int>(DType::i64) && ANYBIT_MAX_RANK == Shape::kMaxRank);

const char* anybit_last_error() { return last_error; }
const char* anybit_version() { return ANYBIT_VERSION; }

int anybit_get_active_memory(size_t* res) { return give(res, get_active_memory); }
int anybit_get_cache_memory(size_t* res) { return give(res, get_cache_memory); }
int anybit_get_peak_memory(size_t* res) { return give(res, get_peak_memory); }
int anybit_get_memory_limit(size_t* res) { return give(res, get_memory_limit); }
int anybit_get_num_threads(int* res) { return give(res, get_num_threads); }
int anybit_reset_peak_memory() {
  return guard([] { reset_peak_memory(); });
}
int anybit_clear_cache() {
  return guard([] { clear_cache(); });
}
int anybit_set_memory_limit(size_t* res, size_t limit) {
  return give(res, [&] { return set_memory_limit(limit); });
}
int anybit_set_cache_limit(size_t* res, size_t limit) {
  return give(res, [&] { return set_cache_limit(limit); });
}
int anybit_set_wired_limit(size_t* res, size_t limit) {
  return give(res, [&] { return set_wired_limit(limit); });
}
int anybit_set_num_threads(int threads) {
  return guard([&] { set_num_threads(threads); });
}

int anybit_load_plugin(const char* file) {
  return guard([&] { load_plugin(&required(file, "file")); });
}

int anybit_tensor_new(anybit_tensor** res, int dtype, const int64_t* shape, size_t rank,
                      const void* data) {
  return give(res, [&] {
    const TensorType type{to_dtype(dtype), to_shape(shape, rank)};
    if (data == nullptr) return Tensor::zeros(type.dtype, type.shape);
    return Tensor::copy_of({static_cast<const std::byte*>(data), type.bytes()}, type);
  });
}

int anybit_tensor_borrow(anybit_tensor** res, int dtype, const int64_t* shape, size_t rank,
                         void* data) {
  return give(res, [&] { return Tensor::borrow(data, {to_dtype(dtype), to_shape(shape, rank)}); });
}

void anybit_tensor_free(anybit_tensor* tensor) { delete tensor; }
int anybit_tensor_dtype(const anybit_tensor* tensor) {
  return tensor != nullptr ? static_cast<int>(tensor->tensor.dtype()) : -1;
}
size_t anybit_tensor_rank(const anybit_tensor* tensor) { return unwrap(tensor).shape().rank(); }
const int64_t* anybit_tensor_shape(const anybit_tensor* tensor) {
  return tensor != nullptr ? tensor->tensor.shape().begin() : nullptr;
}
int64_t anybit_tensor_size(const anybit_tensor* tensor) {
  return tensor != nullptr ? tensor->tensor.size() : 0;
}
void* anybit_tensor_data(const anybit_tensor* tensor) { return unwrap(tensor).raw(); }
