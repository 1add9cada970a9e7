// Python's arrays as Tensors and back, through DLPack.
#pragma once

#include <nanobind/ndarray.h>

#include <string_view>

#include "anybit/core/tensor.hpp"
#include "bindings.hpp"

namespace anybit::python {

/// An array that was passed in. Contiguous and aligned data is used where it is; anything else goes
/// through a copy, which `write_back` returns to the original.
class ArrayArgument {
 public:
  /// `object` is None, a DLPack capsule, or has `__dlpack__` or the buffer protocol. Needs the GIL,
  /// as does the destructor.
  ArrayArgument(nb::handle object, bool written, std::string_view op, std::string_view argument);

  /// Undefined for None. These two need no GIL.
  const Tensor& tensor();
  void write_back() const;

 private:
  void copy_elements(bool to_original) const;

  nb::ndarray<nb::ro> array_;
  TensorType type_;
  bool written_;
  Tensor tensor_;
};

/// Both share the tensor's memory. The capsule is for `from_dlpack`.
nb::object to_numpy(const Tensor& tensor);
nb::object to_capsule(const Tensor& tensor);

}  // namespace anybit::python
