// anybit's tensors as MLX arrays.
//
// A buffer is an array of bytes from MLX's allocator, which both the CPU and Metal can address. An
// input is a view of one, with no copy. MLX's ops make new arrays, so a result is held, and later
// ops take it from there. `flush` evaluates all that are held at once, and copies them out.
#pragma once

#include <mlx/mlx.h>

#include <map>
#include <vector>

#include "extension.hpp"

namespace anybit::ext::mlx {

namespace mx = ::mlx::core;

inline char* bytes_of(void* buffer, std::size_t offset) {
  return static_cast<mx::array*>(buffer)->data<char>() + offset;
}

/// Every size fits: larger nodes are declined.
inline int narrow(std::int64_t size) { return static_cast<int>(size); }

mx::Dtype dtype_of(const Tensor& tensor);
mx::Shape shape_of(const Tensor& tensor);

/// Indices [first, last) of the first dimension. The whole tensor may be too large to view.
Tensor part(const Tensor& tensor, std::int64_t first, std::int64_t last);

mx::array view(const Tensor& tensor);
/// All arithmetic is done in float32.
inline mx::array in_f32(const mx::array& x) { return mx::astype(x, mx::float32); }
inline mx::array floats(const Tensor& tensor) { return in_f32(view(tensor)); }
/// The same, as the matrix of its last dimension.
inline mx::array matrix(const Tensor& tensor) {
  return mx::reshape(floats(tensor), {narrow(rows(tensor)), narrow(columns(tensor))});
}
/// The elements of an i32 tensor. If they are a held result, this waits for it.
std::vector<int> integers(const Tensor& tensor);
inline mx::array indices(const std::vector<int>& values) {
  return mx::array(values.data(), {narrow(std::ssize(values))});
}

/// Indices [first, last) of one axis.
mx::array range(const mx::array& x, std::size_t axis, std::int64_t first, std::int64_t last);
/// Cuts the last axis into two, [runs, length]. Zeros fill up the last run.
mx::array in_runs(const mx::array& x, int length);
/// The bias is optional.
inline mx::array plus_bias(const mx::array& x, const Tensor& bias) {
  return given(bias) ? x + floats(bias) : x;
}

/// Rounds `value` to the tensor's dtype, and writes it from element `first` on.
void write(const Tensor& tensor, const mx::array& value, std::int64_t first = 0);
/// Brings the buffers up to date.
void flush();
/// Forgets the results that are held.
void discard();

/// By op. None is called if the output is empty.
using Kernels = std::map<std::string_view, void (*)(Node)>;

void add_basic_ops(Kernels& table);
void add_attention_ops(Kernels& table);
void add_quantized_ops(Kernels& table);
void add_recurrent_ops(Kernels& table);
void add_routing_ops(Kernels& table);
void scatter_reduce(Node n);

}  // namespace anybit::ext::mlx
