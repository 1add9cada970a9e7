#include "arrays.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <string>
#include <vector>

#include "anybit/core/parallel.hpp"

namespace anybit::python {
namespace {

using Code = nb::dlpack::dtype_code;

nb::dlpack::dtype dlpack_dtype(DType dtype) {
  constexpr std::array kCodes{Code::Float, Code::Float, Code::Bfloat, Code::Int,
                              Code::UInt,  Code::Int,   Code::Int};
  return {static_cast<std::uint8_t>(kCodes.at(static_cast<std::size_t>(dtype))),
          static_cast<std::uint8_t>(8 * size_of(dtype)), 1};
}

std::string describe_dtype(nb::dlpack::dtype dtype) {
  constexpr std::array kKinds{"int", "uint", "float", "opaque", "bfloat", "complex", "bool"};
  return (dtype.code < kKinds.size() ? kKinds[dtype.code] : "float") + std::to_string(dtype.bits);
}

bool is_dense(const nb::ndarray<nb::ro>& array) {
  std::int64_t expected = 1;
  for (std::size_t axis = array.ndim(); axis-- > 0;) {
    if (array.shape(axis) != 1 && array.stride(axis) != expected) return array.size() == 0;
    expected *= array.shape_ptr()[axis];
  }
  return reinterpret_cast<std::uintptr_t>(array.data()) % array.itemsize() == 0;
}

template <class... Framework>
nb::object share(const Tensor& tensor) {
  static std::int64_t nothing = 0;  // Consumers dislike a null pointer, even with no elements.
  const std::vector<std::size_t> shape(tensor.shape().begin(), tensor.shape().end());
  const nb::capsule owner(new Tensor(tensor),
                          [](void* held) noexcept { delete static_cast<Tensor*>(held); });
  void* data = tensor.raw() != nullptr ? static_cast<void*>(tensor.raw()) : &nothing;
  return nb::ndarray<Framework...>(data, shape.size(), shape.data(), owner, nullptr,
                                   dlpack_dtype(tensor.dtype()), nb::device::cpu::value)
      .cast(nb::rv_policy::reference);
}

}  // namespace

ArrayArgument::ArrayArgument(nb::handle object, bool written, std::string_view op,
                             std::string_view argument)
    : written_(written) {
  if (object.is_none()) return;
  const auto reject = [&](const std::string& got, const char* needs) {
    throw InvalidArgument(std::string(op) + ": " + std::string(argument) + " is " + got +
                          ", but must be " + needs);
  };
  if (nb::ndarray<> writable; written && nb::try_cast(object, writable, /*convert=*/false)) {
    array_ = nb::ndarray<nb::ro>(writable);
  } else if (!nb::try_cast(object, array_, /*convert=*/false)) {
    reject(std::string("of type ") + nb::inst_name(object).c_str(), "a numeric array or a tensor");
  } else if (written) {
    reject("read-only", "writable");
  }
  if (array_.device_type() != nb::device::cpu::value) reject("on another device", "on the CPU");

  constexpr std::array kDTypes{DType::f32, DType::f16, DType::bf16, DType::i8,
                               DType::u8,  DType::i32, DType::i64};
  const auto* dtype = std::find_if(kDTypes.begin(), kDTypes.end(), [&](DType known) {
    return dlpack_dtype(known) == array_.dtype();
  });
  if (dtype == kDTypes.end())
    reject(describe_dtype(array_.dtype()),
           "float32, float16, bfloat16, int8, uint8, int32 or int64");
  type_ = {*dtype, Shape(std::span(array_.shape_ptr(), array_.ndim()))};
  for (std::size_t axis = 0; written && array_.size() != 0 && axis < array_.ndim(); ++axis) {
    if (array_.shape(axis) > 1 && array_.stride(axis) == 0)
      reject("broadcast", "writable element by element");
  }
}

const Tensor& ArrayArgument::tensor() {
  if (!array_.is_valid() || tensor_.defined()) return tensor_;
  if (array_.size() != 0 && is_dense(array_)) {
    return tensor_ = written_ ? Tensor::borrow(const_cast<void*>(array_.data()), type_)
                              : Tensor::borrow(array_.data(), type_);
  }
  tensor_ = Tensor::empty(type_);
  copy_elements(/*to_original=*/false);
  return tensor_;
}

void ArrayArgument::write_back() const {
  if (written_ && tensor_.defined() && tensor_.raw() != array_.data())
    copy_elements(/*to_original=*/true);
}

void ArrayArgument::copy_elements(bool to_original) const {
  if (tensor_.size() == 0) return;
  const Shape& shape = type_.shape;
  const std::size_t outer_axes = std::max<std::size_t>(shape.rank(), 1) - 1;
  const std::int64_t width = shape.columns();
  const std::int64_t step = shape.rank() == 0 ? 0 : array_.stride(outer_axes);
  visit_dtype(type_.dtype, [&]<class T>(T /*type*/) {
    constexpr auto kBytes = static_cast<std::int64_t>(sizeof(T));
    parallel_for(shape.rows(), 16384 / width + 1, [&](std::int64_t begin, std::int64_t end) {
      for (std::int64_t row = begin; row < end; ++row) {
        auto* original = static_cast<std::byte*>(const_cast<void*>(array_.data()));
        std::int64_t rest = row;
        for (std::size_t axis = outer_axes; axis-- > 0; rest /= shape[axis])
          original += rest % shape[axis] * array_.stride(axis) * kBytes;
        std::byte* copy = tensor_.raw() + row * width * kBytes;
        for (std::int64_t i = 0; i < width; ++i, original += step * kBytes, copy += kBytes) {
          std::memcpy(to_original ? original : copy, to_original ? copy : original, sizeof(T));
        }
      }
    });
  });
}

nb::object to_numpy(const Tensor& tensor) {
  if (tensor.dtype() == DType::bf16)
    throw Unsupported("NumPy has no bfloat16; pass PyTorch tensors, or ask for another dtype");
  return share<nb::numpy>(tensor);
}

nb::object to_capsule(const Tensor& tensor) { return share<>(tensor); }

}  // namespace anybit::python
