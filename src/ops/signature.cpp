#include "anybit/ops/signature.hpp"

#include <algorithm>

#include "core/text.hpp"

namespace anybit {

std::string_view to_string(Precision precision) {
  return precision == Precision::exact ? "exact" : "fast";
}

Precision parse_precision(std::string_view name) {
  return parse_choice("precision", name, {Precision::exact, Precision::fast});
}

namespace ops {

Operands::Operands(std::string_view op, std::span<const char* const> names, InputTypes types)
    : op_(op), names_(names), types_(types) {
  if (types.size() > names.size()) {
    reject("the number of inputs", concat(types.size()),
           concat("at most ", names.size(), " (", join(names), ")"));
  }
}

const TensorType& Operands::operator[](std::size_t index) const {
  if (index < types_.size()) {
    if (const auto& type = types_[index]) return *type;
  }
  reject(names_[index], "missing", "given");
}

const TensorType& Operands::floating(std::size_t index) const {
  return of_dtype(index, {DType::f32, DType::f16, DType::bf16});
}

const TensorType& Operands::of_dtype(std::size_t index,
                                     std::initializer_list<DType> allowed) const {
  const TensorType& type = (*this)[index];
  if (std::find(allowed.begin(), allowed.end(), type.dtype) == allowed.end()) {
    reject(index, concat(allowed.size() > 1 ? "one of " : "", join(allowed)));
  }
  return type;
}

const TensorType& Operands::of_rank(std::size_t index, std::size_t least, std::size_t most) const {
  const TensorType& type = (*this)[index];
  if (type.shape.rank() < least)
    reject(index, concat(least == most ? "" : "at least ", least, "-D"));
  if (type.shape.rank() > most) reject(index, concat(least == most ? "" : "at most ", most, "-D"));
  return type;
}

void Operands::expect(std::size_t index, const TensorType& type) const {
  if ((*this)[index] != type) reject(index, concat(type));
}

void Operands::expect_flat(std::size_t index, DType dtype, std::int64_t size) const {
  const TensorType& type = (*this)[index];
  if (type.dtype != dtype || type.shape.size() != size) {
    reject(index, concat(dtype, " with ", size, size == 1 ? " element" : " elements"));
  }
}

TensorType Operands::floating_output(DType dtype, const Shape& shape) const {
  if (!is_floating(dtype)) reject("dtype", concat(dtype), "one of f32, f16, bf16");
  return {dtype, shape};
}

void Operands::reject(std::size_t index, const std::string& needs) const {
  reject(names_[index], concat((*this)[index]), needs);
}

void Operands::reject(std::string_view argument, const std::string& got,
                      const std::string& needs) const {
  throw InvalidArgument(concat(op_, ": ", argument, " is ", got, ", but must be ", needs));
}

}  // namespace ops
}  // namespace anybit
