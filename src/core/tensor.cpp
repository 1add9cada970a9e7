#include "anybit/core/tensor.hpp"

#include <utility>

#include "core/allocator.hpp"
#include "core/text.hpp"

namespace anybit {

Tensor Tensor::empty(const TensorType& type) {
  std::shared_ptr<void> buffer = allocate(type.bytes());
  void* data = buffer.get();
  return borrow(data, type, std::move(buffer));
}

Tensor Tensor::zeros(DType dtype, const Shape& shape) {
  Tensor result = empty(dtype, shape);
  std::fill_n(result.raw(), result.bytes(), std::byte{0});
  return result;
}

Tensor Tensor::copy_of(std::span<const std::byte> bytes, const TensorType& type) {
  if (bytes.size() != type.bytes()) {
    throw InvalidArgument(
        concat("tensor: got ", bytes.size(), " bytes, but ", type, " needs ", type.bytes()));
  }
  Tensor result = empty(type);
  std::copy(bytes.begin(), bytes.end(), result.raw());
  return result;
}

Tensor Tensor::borrow(void* data, const TensorType& type, std::shared_ptr<const void> keep_alive) {
  if (data == nullptr && type.bytes() != 0) {
    throw InvalidArgument(concat("tensor: the data of ", type, " is a null pointer"));
  }
  const auto alignment = static_cast<std::uintptr_t>(size_of(type.dtype));
  if ((reinterpret_cast<std::uintptr_t>(data) & (alignment - 1)) != 0) {
    throw InvalidArgument(concat("tensor: the data of ", type, " is not aligned to its elements"));
  }
  Tensor result;
  result.data_ = static_cast<std::byte*>(data);
  result.type_ = type;
  result.keep_alive_ = std::move(keep_alive);
  result.defined_ = result.writable_ = true;
  return result;
}

Tensor Tensor::borrow(const void* data, const TensorType& type,
                      std::shared_ptr<const void> keep_alive) {
  Tensor result = borrow(const_cast<void*>(data), type, std::move(keep_alive));
  result.writable_ = false;
  return result;
}

Tensor Tensor::reshape(const Shape& shape) const {
  if (shape.size() != size()) {
    throw InvalidArgument(concat("reshape: ", type_, " does not have the size of ", shape));
  }
  Tensor result = *this;
  result.type_.shape = shape;
  return result;
}

Tensor Tensor::slice(std::int64_t first, std::int64_t count) const {
  const Shape& whole = shape();
  if (whole.rank() == 0 || first < 0 || count < 0 || count > whole[0] - first) {
    throw InvalidArgument(concat("slice: ", type_, " has no ", count, " rows from ", first, " on"));
  }
  Tensor result = *this;
  result.data_ += first * whole.product(1, whole.rank()) * size_of(dtype());
  result.type_.shape = whole.with(0, count);
  return result;
}

void Tensor::throw_wrong_dtype(DType wanted) const {
  throw InvalidArgument(concat("tensor: asked for ", wanted, " elements of ", type_));
}

}  // namespace anybit
