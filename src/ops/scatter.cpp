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
  return parse_choice<Reduction>("reduction", name, {sum, min, max, bit_and, bit_or, bit_xor});
}

namespace ops {

OutputTypes ScatterReduce::infer(const Types& in) const {
  const DType dtype = in.x.of_dtype({DType::f32, DType::i32, DType::i64}).dtype();
  if (dtype == DType::f32 && reduction > Reduction::max)
    in.x.reject(concat("i32 or i64 for the reduction '", to_string(reduction), "'"));
  in.index.of_dtype({DType::i32, DType::i64});
  in.values.expect({dtype, in.x.of_rank(1).shape().with(0, in.index.of_rank(1, 1).shape()[0])});
  return in.x.type();
}

void ScatterReduce::check_values(std::span<const Tensor> in) {
  const std::int64_t rows = in[at.x].shape()[0];
  for (std::int64_t i = 0; i < in[at.index].size(); ++i) {
    if (const std::int64_t row = index_at(in[at.index], i); row < 0 || row >= rows)
      throw InvalidArgument(concat(name, ": index holds ", row, ", but x has ", rows, " rows"));
  }
}

}  // namespace ops
}  // namespace anybit
