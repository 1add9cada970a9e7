#include "backends/reference/kernels.hpp"

namespace anybit::reference {

StoredWeights::StoredWeights(const WeightFormat& format, std::int64_t columns,
                             const StoredMatrix& in)
    : format_(format), columns_(columns), codes_(in.codes), group_of_(format, columns) {
  if (in.scales.defined()) scales_.emplace(in);
}

double StoredWeights::operator()(std::int64_t row, std::int64_t column) const {
  const std::int64_t index = row * columns_ + column;
  if (!scales_) return load(codes_, index);
  const float scale = (*scales_)[group_of_(row, column)];
  if (format_.family == Family::bytes) return load(codes_, index) * scale / format_.unit;
  return format_.codebook[code_at(codes_.data<std::uint8_t>(), index)] * scale / format_.unit;
}

void run(const ops::QuantizedMatmul& op, In<ops::QuantizedMatmul> in, const Tensor& out) {
  const StoredWeights stored(op.format, op.shape.columns(), in.matrix);
  const auto weight = [&](std::int64_t n, std::int64_t k) {
    return op.backward ? stored(k, n) : stored(n, k);
  };
  product(in.x, weight, in.bias, out);
}

void run(const ops::FusedLinear& op, In<ops::FusedLinear> in, Out<ops::FusedLinear> out) {
  const Tensor h = op.norm == Norm::none ? in.x : Tensor::empty(in.x.type());
  if (op.norm == Norm::rms) run(ops::RmsNorm{op.eps}, {in.x, in.norm_weight}, h);
  if (op.norm == Norm::layer) run(ops::LayerNorm{op.eps}, {in.x, in.norm_weight, in.norm_bias}, h);

  const Tensor& y0 = out.y0;
  const std::array y{y0, op.gated ? Tensor::empty(y0.type()) : out.y1, out.y2};
  for (std::size_t i = 0; i < y.size() && y[i].defined(); ++i)
    run(op.layers[i], {h, in.layers[i].bias, in.layers[i].matrix}, y[i]);

  if (op.activation == Activation::relu) run(ops::Relu{}, {y0}, y0);
  if (op.activation == Activation::silu) run(ops::Silu{}, {y0}, y0);
  if (op.activation == Activation::gelu) run(ops::Gelu{}, {y0}, y0);
  if (op.activation == Activation::gelu_tanh) run(ops::Gelu{.tanh_approximation = true}, {y0}, y0);
  if (op.gated) run(ops::Mul{}, {y0, y[1]}, y0);
  if (in.residual.defined()) run(ops::Add{}, {y0, in.residual}, y0);
}

}  // namespace anybit::reference
