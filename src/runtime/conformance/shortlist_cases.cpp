#include "core/elements.hpp"
#include "runtime/conformance/cases.hpp"

namespace anybit::conformance {

void add_shortlist_cases(Cases& cases) {
  using Sizes = std::array<std::int64_t, 4>;
  for (const auto& [rows, width, parts, kept] :
       {Sizes{0, 9, 2, 2}, {1, 1, 1, 1}, {3, 12, 3, 4}, {5, 1001, 3, 5}, {2, 9001, 64, 8}}) {
    // Whole numbers make ties.
    for (const Tensor& x : {cases.normal(DType::f32, {rows, width}, 3),
                            cases.uniform(DType::f32, {rows, width}, -3, 3)}) {
      for (std::int64_t i = 0; rows > 2 && i < width; ++i)
        store(x, i, cases.pick(std::array<double, 5>{NAN, HUGE_VAL, -HUGE_VAL, -HUGE_VAL, 1}));
      cases.add(
          {ops::Shortlist{parts, kept}, {x}, [](std::size_t result, std::int64_t, double sum) {
             return result == 2 ? 64 * kEpsilon * sum : 0;
           }});
    }
  }
}

}  // namespace anybit::conformance
