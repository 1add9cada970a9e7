#include "anybit/ops/scatter.hpp"

#include "anybit/ops/dense.hpp"
#include "core/text.hpp"

namespace anybit {

std::string_view to_string(Reduction reduction) {
  constexpr std::array kNames{"sum", "min", "max", "and", "or", "xor"};
  return kNames.at(static_cast<std::size_t>(reduction));
}

Reduction parse_reduction(std::string_view name) {
  using enum Reduction;
  return parse_choice("reduction", name, {sum, min, max, bit_and, bit_or, bit_xor});
}

namespace ops {

OutputTypes ScatterReduce::infer(const Operands& in) const {
  const DType dtype = in.of_dtype(0, {DType::f32, DType::i32, DType::i64}).dtype;
  if (dtype == DType::f32 && reduction > Reduction::max)
    in.reject(0, concat("i32 or i64 for the reduction '", to_string(reduction), "'"));
  in.of_dtype(1, {DType::i32, DType::i64});
  in.expect(2, {dtype, in.of_rank(0, 1).shape.with(0, in.of_rank(1, 1, 1).shape[0])});
  return in[0];
}

void ScatterReduce::check_values(std::span<const Tensor> in) {
  const std::int64_t rows = in[0].shape()[0];
  for (std::int64_t i = 0; i < in[1].size(); ++i) {
    if (const std::int64_t row = index_at(in[1], i); row < 0 || row >= rows)
      throw InvalidArgument(concat(name, ": index holds ", row, ", but x has ", rows, " rows"));
  }
}

}  // namespace ops
}  // namespace anybit
