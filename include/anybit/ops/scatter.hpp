#pragma once

#include "anybit/ops/signature.hpp"

#pragma GCC visibility push(default)
namespace anybit {

/// The bitwise ones are for integers.
enum class Reduction : std::uint8_t { sum, min, max, bit_and, bit_or, bit_xor };

/// `sum`, `min`, `max`, `and`, `or` or `xor`.
std::string_view to_string(Reduction reduction);
Reduction parse_reduction(std::string_view name);

namespace ops {

/// A copy of x[n, ...], in which each row i of values[m, ...] is combined into row index[i]. The
/// dtype is f32, i32 or i64. Integer sums wrap around; in min and max, NaN wins and -0 is below 0.
///
/// Rows are combined by atomics, in no fixed order. So the last bits of an f32 sum can differ from
/// run to run, which is true of no other op.
struct ScatterReduce {
  static constexpr std::string_view name = "scatter_reduce";
  ANYBIT_INPUTS(x, index, values);
  static constexpr std::array inspects{at.index};
  Reduction reduction = Reduction::sum;
  ANYBIT_ATTRIBUTES(reduction);
  OutputTypes infer(const Types& in) const;
  static void check_values(std::span<const Tensor> in);
};

}  // namespace ops
}  // namespace anybit
#pragma GCC visibility pop
