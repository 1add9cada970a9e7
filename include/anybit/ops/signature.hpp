// What an op definition is made of. An op is a struct of attributes with:
//
//   name          how it is called in messages and by `ops::parse`
//   inputs        the names of its inputs, in order; optional ones may be left out
//   infer()       checks the attributes and the input types, and gives the output types
//   updates       (optional) the positions of the inputs that it changes in place
//   check_values  (optional) checks what only the data can tell, such as indices
//   inspects      with check_values, the positions of the inputs whose elements it reads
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

#pragma GCC visibility push(default)
namespace anybit {

enum class Precision : std::uint8_t {
  exact,  ///< Errs no more than ordinary float arithmetic in the output dtype.
  fast,   ///< May round activations and codebooks to integers; docs/ops.md gives the bound.
};

std::string_view to_string(Precision precision);
Precision parse_precision(std::string_view name);

/// The types of a node's inputs. An optional input that is left out has none.
using InputTypes = std::span<const std::optional<TensorType>>;

/// The types of a node's outputs. Stored inline, so that inferring them never allocates.
class OutputTypes {
 public:
  OutputTypes() = default;
  template <class... More>
  OutputTypes(const TensorType& first, const More&... more)
      : types_{first, more...}, size_(1 + sizeof...(more)) {}

  std::size_t size() const { return size_; }
  const TensorType& operator[](std::size_t index) const { return types_[index]; }
  const TensorType* begin() const { return types_.data(); }
  const TensorType* end() const { return types_.data() + size_; }

 private:
  std::array<TensorType, 5> types_;
  std::size_t size_ = 0;
};

namespace ops {

/// An op's input types, with checks whose errors read "op: argument is X, but must be Y".
/// Not API.
class Operands {
 public:
  Operands(std::string_view op, std::span<const char* const> names, InputTypes types);

  bool has(std::size_t index) const { return index < types_.size() && types_[index]; }
  /// Each of these throws InvalidArgument if the input is missing or is not as asked.
  const TensorType& operator[](std::size_t index) const;
  const TensorType& floating(std::size_t index) const;
  const TensorType& of_dtype(std::size_t index, std::initializer_list<DType> allowed) const;
  const TensorType& of_rank(std::size_t index, std::size_t least,
                            std::size_t most = Shape::kMaxRank) const;
  void expect(std::size_t index, const TensorType& type) const;
  /// Any shape will do, as long as it has `size` elements.
  void expect_flat(std::size_t index, DType dtype, std::int64_t size) const;
  void expect_if_given(std::size_t index, const TensorType& type) const {
    if (has(index)) expect(index, type);
  }
  /// If given, it must be `size` floating-point values.
  void expect_bias(std::size_t index, std::int64_t size) const {
    if (has(index)) expect(index, {floating(index).dtype, {size}});
  }
  /// Checks an op's `dtype` attribute.
  TensorType floating_output(DType dtype, const Shape& shape) const;

  [[noreturn]] void reject(std::size_t index, const std::string& needs) const;
  [[noreturn]] void reject(std::string_view argument, const std::string& got,
                           const std::string& needs) const;

 private:
  std::string_view op_;
  std::span<const char* const> names_;
  InputTypes types_;
};

}  // namespace ops
}  // namespace anybit
#pragma GCC visibility pop
