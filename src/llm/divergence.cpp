#include "anybit/llm/divergence.hpp"

#include <algorithm>
#include <cmath>

#include "anybit/backends/platform.hpp"
#include "anybit/core/parallel.hpp"
#include "core/portable_math.hpp"
#include "core/text.hpp"

namespace anybit::llm {

// With p and q the two softmaxes, and a and b their logits: Σ p · (a - b) + log Σ eᵇ - log Σ eᵃ.
// The last two follow from each one's likeliest token, whose probability cannot have underflowed.
void Divergence::add(const Tensor& base, const Tensor& other) {
  if (base.type() != other.type() || base.dtype() != DType::f32 || base.shape().rank() != 2 ||
      base.shape()[1] == 0) {
    throw InvalidArgument(concat("the logits are ", base.type(), " and ", other.type(),
                                 ", but must be f32 of the same tokens and vocabulary"));
  }
  std::vector<std::pair<double, bool>> rows(static_cast<std::size_t>(base.shape()[0]));
  parallel_for(std::ssize(rows), 1, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t row = begin; row < end; ++row) {
      struct Side {
        std::span<const float> logits;
        Tensor shares;
        std::size_t best;
      };
      const auto side_of = [&](const Tensor& all) {
        const Tensor own = all.slice(row, 1);
        const auto logits = own.span<float>();
        return Side{logits, host_registry().run(ops::Softmax{}, {&own, 1})[0],
                    static_cast<std::size_t>(std::ranges::max_element(logits) - logits.begin())};
      };
      const auto log_sum = [](const Side& side) {
        return side.logits[side.best] - portable::log(side.shares.data<float>()[side.best]);
      };
      const Side p = side_of(base);
      const Side q = side_of(other);
      const double shift = log_sum(q) - log_sum(p);
      const float* shares = p.shares.data<float>();
      double total = 0;
      for (std::size_t i = 0; i < p.logits.size(); ++i)
        total += shares[i] == 0 ? 0 : shares[i] * (double{p.logits[i]} - q.logits[i] + shift);
      rows[static_cast<std::size_t>(row)] = {total, p.best == q.best};
    }
  });
  for (const auto& [divergence, same] : rows) {
    sum += divergence;
    agreed += same ? 1 : 0;
  }
  tokens += std::ssize(rows);
}

}  // namespace anybit::llm
