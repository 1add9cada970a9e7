// What an op is made of. It is a struct of attributes, declared as in declaration.hpp, with:
//
//   name          how it is called in messages and by `ops::parse`
//   infer()       checks the attributes and the input types, and gives the output types
//
// and, where they apply, these. The lists hold positions of inputs, such as `at.x`.
//
//   by_rows       the inputs whose row i, and no other, goes into row i of the output
//   mixes_rows()  whether that is untrue for these attributes
//   updates       the inputs that it changes in place
//   check_values  checks what only the data can tell, such as indices
//   inspects      the inputs whose elements check_values reads
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "anybit/core/shape.hpp"
#include "anybit/core/tensor.hpp"
#include "anybit/ops/declaration.hpp"

#pragma GCC visibility push(default)
namespace anybit {

enum class Precision : std::uint8_t {
  exact,    ///< Errs no more than ordinary float arithmetic in the output dtype.
  fast,     ///< May round activations and codebooks to integers; docs/ops.md gives the bound.
  fastest,  ///< May round both to 8 bits, with a wider bound.
};

std::string_view to_string(Precision precision);
Precision parse_precision(std::string_view name);

/// An enum with a function `names_of`, which lists the names of its values in order.
template <class Enum>
concept NamedEnum = requires(Enum value) { names_of(value); };

template <NamedEnum Enum>
std::string_view to_string(Enum value) {
  return names_of(value).at(static_cast<std::size_t>(value));
}

/// The types of a node's inputs. An optional input that is left out has none.
using InputTypes = std::span<const std::optional<TensorType>>;

/// The types of a node's outputs. Stored inline, so that inferring them never allocates.
class OutputTypes {
 public:
  OutputTypes() = default;
  template <class... More>
  OutputTypes(const TensorType& first, const More&... more)
      : types_{first, more...}, size_(1 + sizeof...(more)) {}

  void push_back(const TensorType& type) { types_.at(size_++) = type; }
  std::size_t size() const { return size_; }
  const TensorType& operator[](std::size_t index) const { return types_[index]; }
  const TensorType* begin() const { return types_.data(); }
  const TensorType* end() const { return types_.data() + size_; }

 private:
  std::array<TensorType, 5> types_;
  std::size_t size_ = 0;
};

namespace ops {

/// Throws InvalidArgument: "argument is `got`, but must be `needs`". `ops::infer` adds the op's
/// name. Not API, like the rest of this file.
[[noreturn]] void reject(std::string_view argument, const std::string& got,
                         const std::string& needs);

/// The type of one input. Asking about one that is missing rejects it, as do the checks.
class Operand {
 public:
  Operand(const char* name, const TensorType* type) : name_(name), type_(type) {}

  bool given() const { return type_ != nullptr; }
  const TensorType& type() const {
    if (type_ == nullptr) ops::reject(name_, "missing", "given");
    return *type_;
  }
  const Shape& shape() const { return type().shape; }
  DType dtype() const { return type().dtype; }

  const Operand& floating() const { return of_dtype({DType::f32, DType::f16, DType::bf16}); }
  const Operand& of_dtype(std::initializer_list<DType> allowed) const;
  const Operand& of_rank(std::size_t least, std::size_t most = Shape::kMaxRank) const;
  void expect(const TensorType& wanted) const;
  /// Any shape will do, as long as it has `size` elements.
  void expect_flat(DType wanted, std::int64_t size) const;
  void expect_if_given(const TensorType& wanted) const {
    if (given()) expect(wanted);
  }
  /// If given, it must be `size` floating-point values.
  void expect_bias(std::int64_t size) const {
    if (given()) expect({floating().dtype(), {size}});
  }
  void expect_absent(const char* reason) const;
  [[noreturn]] void reject(const std::string& needs) const;

 private:
  const char* name_;
  const TensorType* type_;
};

/// Checks an op's `dtype` attribute.
TensorType floating_output(DType dtype, const Shape& shape);

/// An op's input tensors by name. One that is left out is undefined.
template <class Op>
using In = typename Op::template Inputs<const Tensor&>;

inline const Tensor& tensor_at(std::span<const Tensor> tensors, std::size_t index) {
  static const Tensor kLeftOut;
  return index < tensors.size() ? tensors[index] : kLeftOut;
}

template <class Op>
In<Op> named_inputs(std::span<const Tensor> tensors) {
  return filled<In<Op>>([&](std::size_t i) -> const Tensor& { return tensor_at(tensors, i); },
                        std::make_index_sequence<Op::inputs.size()>());
}

template <class Op>
typename Op::Types named_types(InputTypes types) {
  const auto operand = [&](std::size_t i) {
    if (i >= types.size()) return Operand(Op::inputs[i], nullptr);
    const std::optional<TensorType>& type = types[i];
    return Operand(Op::inputs[i], type ? &*type : nullptr);
  };
  return filled<typename Op::Types>(operand, std::make_index_sequence<Op::inputs.size()>());
}

/// An op's one output, or else its outputs by name.
template <class Op>
decltype(auto) named_outputs(std::span<const Tensor> tensors) {
  if constexpr (requires { Op::outputs; }) {
    return filled<typename Op::template Outputs<const Tensor&>>(
        [&](std::size_t i) -> const Tensor& { return tensor_at(tensors, i); },
        std::make_index_sequence<Op::outputs.size()>());
  } else {
    return tensors.front();
  }
}

template <class Op>
using Out = decltype(named_outputs<Op>({}));

}  // namespace ops
}  // namespace anybit
#pragma GCC visibility pop
