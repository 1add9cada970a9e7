// Sums and exponentials that lose fewer bits than MLX's own.
#pragma once

#include <array>
#include <cmath>

#include "arrays.hpp"

namespace anybit::ext::mlx {

/// Along the last axis. On the CPU, MLX adds one by one, in `softmax` and the norms too, and the
/// error of a long line grows. Runs of 64 keep it small.
inline mx::array sum_in_runs(const mx::array& x) {
  return mx::sum(mx::sum(in_runs(x, 64), -1), -1, true);
}

/// For x ≤ 0. MLX's exp loses bits as |x| grows, so the whole part comes from a table.
inline mx::array exp_of_negative(const mx::array& x) {
  std::array<float, 106> powers{};
  for (std::size_t i = 0; i < powers.size(); ++i) powers[i] = std::exp(-static_cast<float>(i));
  const mx::array least(-105.0F);
  const mx::array whole = mx::where(x > least, mx::round(x), least);
  const mx::array index = mx::astype(-whole, mx::int32);
  return mx::take(mx::array(powers.data(), {106}), index) * mx::exp(x - whole);
}

}  // namespace anybit::ext::mlx
