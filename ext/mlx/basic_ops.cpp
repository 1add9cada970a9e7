#include <array>
#include <cmath>
#include <numbers>

#include "arrays.hpp"

namespace anybit::ext::mlx {
namespace {

void silu(Node n) {
  const mx::array x = floats(n.in("x"));
  write(n.out(), x / (1.0F + mx::exp(-x)));
}

void gelu(Node n) {
  const mx::array x = floats(n.in("x"));
  const mx::array gate = n.flag("tanh_approximation")
                             ? mx::tanh(0.79788456F * (x + 0.044715F * x * x * x))
                             : mx::erf(x / std::numbers::sqrt2_v<float>);
  write(n.out(), x / 2.0F * (1.0F + gate));
}

void relu(Node n) {
  const mx::array x = floats(n.in("x"));
  write(n.out(), mx::where(x < 0.0F, mx::array(0.0F), x));
}

/// Along the last axis. On the CPU, MLX adds one by one, in `softmax` and the norms too, and the
/// error of a long line grows. Runs of 64 keep it small.
mx::array sum_in_runs(const mx::array& x) {
  const int runs = narrow(ceil_div(x.shape(-1), 64));
  mx::Shape rest = x.shape();
  rest.back() = runs * 64 - x.shape(-1);
  const mx::array padded = mx::concatenate({x, mx::zeros(rest)}, -1);
  return mx::sum(mx::sum(mx::unflatten(padded, -1, {runs, 64}), -1), -1, true);
}

/// For x ≤ 0. MLX's exp loses bits as |x| grows, so the whole part comes from a table.
mx::array exp_of_negative(const mx::array& x) {
  std::array<float, 106> powers{};
  for (std::size_t i = 0; i < powers.size(); ++i) powers[i] = std::exp(-static_cast<float>(i));
  const mx::array least(-105.0F);
  const mx::array whole = mx::where(x > least, mx::round(x), least);
  const mx::array index = mx::astype(-whole, mx::int32);
  return mx::take(mx::array(powers.data(), {106}), index) * mx::exp(x - whole);
}

void softmax(Node n) {
  const int dim = narrow(n.integer("dim"));
  const mx::array x = mx::swapaxes(floats(n.in("x")), dim, -1);
  const mx::array weights = exp_of_negative(x - mx::max(x, -1, true));
  write(n.out(), mx::swapaxes(weights / sum_in_runs(weights), dim, -1));
}

mx::array mean_of_rows(const mx::array& x) {
  return sum_in_runs(x) / static_cast<float>(x.shape(1));
}

mx::array normalized(Node n, const mx::array& x) {
  return x / mx::sqrt(mean_of_rows(x * x) + static_cast<float>(n.real("eps"))) *
         floats(n.in("weight"));
}

void rms_norm(Node n) { write(n.out(), normalized(n, matrix(n.in("x")))); }

void layer_norm(Node n) {
  const mx::array x = matrix(n.in("x"));
  const mx::array y = normalized(n, x - mean_of_rows(x));
  write(n.out(), given(n.in("bias")) ? y + floats(n.in("bias")) : y);
}

void slice(Node n) {
  const mx::array x = view(n.in("x"));
  const std::int64_t first = n.integer("first");
  write(n.out(), range(x, x.ndim() - 1, first, first + n.integer("count")));
}

}  // namespace

void add_basic_ops(Kernels& table) {
  table.insert({
      {"identity", [](Node n) { write(n.out(), view(n.in("x"))); }},
      {"reshape", [](Node n) { write(n.out(), view(n.in("x"))); }},
      {"cast", [](Node n) { write(n.out(), floats(n.in("x"))); }},
      {"relu", relu},
      {"silu", silu},
      {"gelu", gelu},
      {"add", [](Node n) { write(n.out(), floats(n.in("a")) + floats(n.in("b"))); }},
      {"mul", [](Node n) { write(n.out(), floats(n.in("a")) * floats(n.in("b"))); }},
      {"softmax", softmax},
      {"rms_norm", rms_norm},
      {"layer_norm", layer_norm},
      {"matmul", [](Node n) { write(n.out(), mx::matmul(floats(n.in("a")), floats(n.in("b")))); }},
      {"transpose", [](Node n) { write(n.out(), mx::transpose(view(n.in("x")))); }},
      {"slice", slice},
      {"embedding",
       [](Node n) { write(n.out(), mx::take(view(n.in("table")), view(n.in("ids")), 0)); }},
  });
}

}  // namespace anybit::ext::mlx
