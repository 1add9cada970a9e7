// anybit's tensors as MLX arrays.
//
// A buffer is an array of bytes from MLX's allocator, which both the CPU and Metal can address. An
// input is a view of one, with no copy. MLX's ops make new arrays, so a result is held, and later
// ops take it from there. `flush` evaluates all that are held at once, and copies them out.
#pragma once

#include <mlx/mlx.h>

#include <map>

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

mx::array view(const Tensor& tensor);
/// In float32, which all arithmetic is done in.
inline mx::array floats(const Tensor& tensor) { return mx::astype(view(tensor), mx::float32); }
/// The same, as the matrix of its last dimension.
inline mx::array matrix(const Tensor& tensor) {
  return mx::reshape(floats(tensor), {narrow(rows(tensor)), narrow(columns(tensor))});
}
/// Indices [first, last) of one axis.
mx::array range(const mx::array& x, std::size_t axis, std::int64_t first, std::int64_t last);

/// Rounds `value` to the tensor's dtype, and writes it from element `first` on.
void write(const Tensor& tensor, const mx::array& value, std::int64_t first = 0);
/// The same for a product, which gets its bias first if there is one.
void write_product(const Tensor& out, const mx::array& product, const Tensor& bias);
/// Brings the buffers up to date.
void flush();
/// Forgets the results that are held.
void discard();

/// By op. None is called if the output is empty.
using Kernels = std::map<std::string_view, void (*)(Node)>;

void add_basic_ops(Kernels& table);
void add_attention_ops(Kernels& table);
const char* objection_to_attention(Node n);
void dequantize_4bit(Node n);
/// For the products whose format MLX's own does not take.
bool can_expand(Node n);
void expanding_product(Node n);
void scatter_reduce(Node n);
void quantized_matmul(Node n);
const char* objection_to_quantized_matmul(Node n);

}  // namespace anybit::ext::mlx
