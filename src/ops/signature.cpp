#include "anybit/ops/signature.hpp"

#include <algorithm>

#include "core/text.hpp"

namespace anybit {

std::string_view to_string(Precision precision) {
  if (precision == Precision::fastest) return "fastest";
  return precision == Precision::exact ? "exact" : "fast";
}

Precision parse_precision(std::string_view name) {
  return parse_choice<Precision>("precision", name,
                                 {Precision::exact, Precision::fast, Precision::fastest});
}

namespace ops {

void reject(std::string_view argument, const std::string& got, const std::string& needs) {
  throw InvalidArgument(concat(argument, " is ", got, ", but must be ", needs));
}

void Operand::reject(const std::string& needs) const { ops::reject(name_, concat(type()), needs); }

const Operand& Operand::of_dtype(std::initializer_list<DType> allowed) const {
  if (std::find(allowed.begin(), allowed.end(), dtype()) == allowed.end())
    reject(concat(allowed.size() > 1 ? "one of " : "", join(allowed)));
  return *this;
}

const Operand& Operand::of_rank(std::size_t least, std::size_t most) const {
  if (shape().rank() < least) reject(concat(least == most ? "" : "at least ", least, "-D"));
  if (shape().rank() > most) reject(concat(least == most ? "" : "at most ", most, "-D"));
  return *this;
}

void Operand::expect(const TensorType& wanted) const {
  if (type() != wanted) reject(concat(wanted));
}

void Operand::expect_flat(DType wanted, std::int64_t size) const {
  if (dtype() != wanted || shape().size() != size)
    reject(concat(wanted, " with ", size, size == 1 ? " element" : " elements"));
}

void Operand::expect_absent(const char* reason) const {
  if (given()) reject(concat("left out ", reason));
}

TensorType floating_output(DType dtype, const Shape& shape) {
  if (!is_floating(dtype)) reject("dtype", concat(dtype), "one of f32, f16, bf16");
  return {dtype, shape};
}

}  // namespace ops
}  // namespace anybit
