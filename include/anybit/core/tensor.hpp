#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <type_traits>
#include <vector>

#include "anybit/core/device.hpp"
#include "anybit/core/dtype.hpp"
#include "anybit/core/error.hpp"
#include "anybit/core/shape.hpp"

#pragma GCC visibility push(default)
namespace anybit {

/// The owner tag of tensors in ordinary memory.
inline constexpr std::string_view kHostOwner = "cpu";

/// A dense row-major array. A Tensor is a handle, like `std::span` or `std::shared_ptr`: copies
/// share their elements, and `const` applies to the handle alone.
class Tensor {
 public:
  /// No tensor. Stands for an optional input that is left out.
  Tensor() = default;

  /// Owning tensors, from anybit's allocator. They throw OutOfMemory. A null device is the host.
  static Tensor empty(const TensorType& type, Device* device = nullptr);
  static Tensor empty(DType dtype, const Shape& shape) { return empty({dtype, shape}); }
  static Tensor zeros(DType dtype, const Shape& shape);
  template <class T>
  static Tensor from(const std::vector<T>& elements, const Shape& shape) {
    return copy_of(std::as_bytes(std::span(elements)), {dtype_of<T>(), shape});
  }
  template <class T>
  static Tensor from(const std::vector<T>& elements) {
    return from(elements, {static_cast<std::int64_t>(elements.size())});
  }
  static Tensor copy_of(std::span<const std::byte> bytes, const TensorType& type);

  /// A view of the caller's memory, which must be aligned to the element size and outlive every
  /// copy of the view. `keep_alive`, if given, is released with the last copy. A view of const
  /// memory is read-only: ops refuse to write to it.
  static Tensor borrow(void* data, const TensorType& type,
                       std::shared_ptr<const void> keep_alive = {});
  static Tensor borrow(const void* data, const TensorType& type,
                       std::shared_ptr<const void> keep_alive = {});

  /// The same for a buffer of `device`.
  static Tensor borrow(Device& device, DeviceAddress address, const TensorType& type,
                       std::shared_ptr<const void> keep_alive = {});
  /// Not defined, but it has a type: an input whose elements a kernel has absorbed. Not API.
  static Tensor without_data(const TensorType& type);

  bool defined() const { return defined_; }
  bool writable() const { return writable_; }
  /// Whose memory holds the elements: `kHostOwner`, or the tag of a backend's device.
  std::string_view owner() const { return device_ != nullptr ? device_->tag() : kHostOwner; }
  /// Null on the host.
  Device* device() const { return device_; }
  /// Where the elements are on the device.
  DeviceAddress address() const { return {base_, offset_}; }

  const TensorType& type() const { return type_; }
  DType dtype() const { return type_.dtype; }
  const Shape& shape() const { return type_.shape; }
  std::int64_t size() const { return type_.shape.size(); }
  std::size_t bytes() const { return type_.bytes(); }

  /// Null on a device.
  std::byte* raw() const { return device_ != nullptr ? nullptr : base_ + offset_; }
  /// The elements. Throws InvalidArgument if T is not the dtype, or they are on a device.
  template <class T>
  T* data() const {
    if (dtype_of<T>() != type_.dtype || device_ != nullptr) throw_inaccessible(dtype_of<T>());
    return reinterpret_cast<T*>(base_ + offset_);
  }
  template <class T>
  std::span<T> span() const {
    if (!defined_) throw_inaccessible(dtype_of<T>());
    return {data<T>(), static_cast<std::size_t>(size())};
  }
  template <class T>
  std::vector<T> to_vector() const {
    const std::span<T> elements = span<T>();
    return {elements.begin(), elements.end()};
  }

  /// Views that share the elements: another shape, and a range of the first dimension.
  Tensor reshape(const Shape& shape) const;
  Tensor slice(std::int64_t first, std::int64_t count) const;
  /// A view of the bytes from `offset` on, as `type`.
  Tensor part(std::size_t offset, const TensorType& type) const;
  /// A view that keeps nothing alive. Copying it touches no reference count.
  Tensor unowned() const;

  /// An owning copy in the same memory.
  Tensor clone() const;
  /// This tensor if it is on `device`, or on the host for null. Otherwise a copy there.
  Tensor to(Device* device) const;

 private:
  [[noreturn]] void throw_inaccessible(DType wanted) const;

  std::byte* base_ = nullptr;
  std::size_t offset_ = 0;
  Device* device_ = nullptr;
  TensorType type_;
  std::shared_ptr<const void> keep_alive_;
  bool defined_ = false;
  bool writable_ = false;
};

/// Copies the elements between two tensors of one type that do not overlap, wherever they are.
/// What crosses between the host and a device is counted: see `get_copied_bytes`.
void copy(const Tensor& from, const Tensor& to);

}  // namespace anybit
#pragma GCC visibility pop
