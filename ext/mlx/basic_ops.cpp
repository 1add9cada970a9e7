#include <numbers>

#include "arithmetic.hpp"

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

mx::array sigmoid_of(const mx::array& x) {
  const mx::array small = exp_of_negative(-mx::abs(x));
  return mx::where(x < 0.0F, small, mx::array(1.0F)) / (1.0F + small);
}

void soft_cap(Node n) {
  const auto cap = static_cast<float>(n.real("cap"));
  write(n.out(), cap * mx::tanh(floats(n.in("x")) / cap));
}

void clamped_swiglu(Node n) {
  const mx::array limit(static_cast<float>(n.real("limit")));
  const mx::array gate = mx::minimum(floats(n.in("a")), limit);
  const mx::array up = mx::maximum(mx::minimum(floats(n.in("b")), limit), -limit);
  write(n.out(), gate * sigmoid_of(static_cast<float>(n.real("alpha")) * gate) * (up + 1.0F));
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
  write(n.out(), plus_bias(normalized(n, x - mean_of_rows(x)), n.in("bias")));
}

void scale_columns(Node n) {
  write(n.out(), plus_bias(floats(n.in("x")) * floats(n.in("weight")), n.in("bias")));
}

void slice(Node n) {
  const mx::array x = view(n.in("x"));
  const std::int64_t first = n.integer("first");
  write(n.out(), range(x, x.ndim() - 1, first, first + n.integer("count")));
}

void gather_columns(Node n) {
  const mx::array x =
      mx::reshape(view(n.in("x")), {narrow(rows(n.out())), narrow(columns(n.in("x")))});
  const mx::array wanted = view(n.in("columns"));
  // A column that x does not have is taken from one more, of zeros.
  const mx::array padded = mx::concatenate({x, mx::zeros({x.shape(0), 1}, x.dtype())}, 1);
  const mx::array extra(x.shape(1));
  write(n.out(), mx::take(padded, mx::where(wanted >= 0 && wanted < extra, wanted, extra), 1));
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
      {"sigmoid", [](Node n) { write(n.out(), sigmoid_of(floats(n.in("x")))); }},
      {"soft_cap", soft_cap},
      {"clamped_swiglu", clamped_swiglu},
      {"add", [](Node n) { write(n.out(), floats(n.in("a")) + floats(n.in("b"))); }},
      {"mul", [](Node n) { write(n.out(), floats(n.in("a")) * floats(n.in("b"))); }},
      {"softmax", softmax},
      {"rms_norm", rms_norm},
      {"layer_norm", layer_norm},
      {"scale_columns", scale_columns},
      {"matmul", [](Node n) { write(n.out(), mx::matmul(floats(n.in("a")), floats(n.in("b")))); }},
      {"transpose", [](Node n) { write(n.out(), mx::transpose(view(n.in("x")))); }},
      {"slice", slice},
      {"gather_columns", gather_columns},
      {"embedding",
       [](Node n) { write(n.out(), mx::take(view(n.in("table")), view(n.in("ids")), 0)); }},
  });
}

}  // namespace anybit::ext::mlx
