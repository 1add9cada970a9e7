#include "anybit/core/tensor.hpp"

#include <utility>

#include "core/allocator.hpp"
#include "core/text.hpp"

namespace anybit {

Tensor Tensor::empty(const TensorType& type, Device* device) {
  return allocate_tensor(type, WhenFreed::cache, device);
}

Tensor allocate_tensor(const TensorType& type, WhenFreed when_freed, Device* device) {
  std::shared_ptr<void> buffer = allocate(type.bytes(), when_freed, device);
  void* data = buffer.get();
  if (device != nullptr) return Tensor::borrow(*device, {data, 0}, type, std::move(buffer));
  return Tensor::borrow(data, type, std::move(buffer));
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
  result.base_ = static_cast<std::byte*>(data);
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

Tensor Tensor::borrow(Device& device, DeviceAddress address, const TensorType& type,
                      std::shared_ptr<const void> keep_alive) {
  Tensor result = without_data(type);
  result.base_ = static_cast<std::byte*>(address.buffer);
  result.offset_ = address.offset;
  result.device_ = &device;
  result.keep_alive_ = std::move(keep_alive);
  result.defined_ = result.writable_ = true;
  return result;
}

Tensor Tensor::without_data(const TensorType& type) {
  Tensor result;
  result.type_ = type;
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
  result.offset_ +=
      static_cast<std::size_t>(first * whole.product(1, whole.rank()) * size_of(dtype()));
  result.type_.shape = whole.with(0, count);
  return result;
}

Tensor Tensor::part(std::size_t offset, const TensorType& type) const {
  const std::uintptr_t start =
      device_ != nullptr ? offset_ : reinterpret_cast<std::uintptr_t>(raw());
  if (!defined_ || offset > bytes() || type.bytes() > bytes() - offset ||
      (start + offset) % static_cast<std::size_t>(size_of(type.dtype)) != 0) {
    throw InvalidArgument(concat("part: ", type_, " has no aligned ", type, " at byte ", offset));
  }
  Tensor result = *this;
  result.offset_ += offset;
  result.type_ = type;
  return result;
}

Tensor Tensor::unowned() const {
  Tensor result = *this;
  result.keep_alive_.reset();
  return result;
}

Tensor Tensor::clone() const {
  Tensor result = empty(type_, device_);
  copy(*this, result);
  return result;
}

Tensor Tensor::to(Device* device) const {
  if (!defined_ || device == device_) return *this;
  Tensor result = empty(type_, device);
  copy(*this, result);
  return result;
}

void Tensor::throw_inaccessible(DType wanted) const {
  if (!defined_) throw InvalidArgument("tensor: it is not defined, and so has no elements");
  if (device_ != nullptr) {
    throw InvalidArgument(concat("tensor: the elements of ", type_, " are on ", owner(),
                                 "; copy them to the host with to(nullptr)"));
  }
  throw InvalidArgument(concat("tensor: asked for ", wanted, " elements of ", type_));
}

}  // namespace anybit
