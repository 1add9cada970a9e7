#include "anybit/ops/normalization.hpp"

#include <cmath>

#include "core/text.hpp"

namespace anybit::ops {
namespace {

template <class Types>
OutputTypes infer_norm(const Types& in, float eps) {
  if (!std::isfinite(eps) || eps < 0) reject("eps", concat(eps), "finite and not negative");
  const TensorType row{in.x.floating().dtype(), {in.x.of_rank(1).shape().columns()}};
  in.weight.expect(row);
  if constexpr (requires { in.bias; }) in.bias.expect_if_given(row);
  return in.x.type();
}

}  // namespace

OutputTypes Softmax::infer(const Types& in) const {
  const auto rank = static_cast<std::int64_t>(in.x.of_rank(1).shape().rank());
  if (dim < -rank || dim >= rank) {
    reject("dim", concat(dim), concat("from ", -rank, " to ", rank - 1, " for ", in.x.type()));
  }
  return in.x.floating().type();
}

Softmax::Extents Softmax::extents(const Shape& shape) const {
  const auto axis =
      static_cast<std::size_t>(dim < 0 ? dim + static_cast<std::int64_t>(shape.rank()) : dim);
  return {shape.product(0, axis), shape[axis], shape.product(axis + 1, shape.rank())};
}

OutputTypes RmsNorm::infer(const Types& in) const { return infer_norm(in, eps); }
OutputTypes LayerNorm::infer(const Types& in) const { return infer_norm(in, eps); }
OutputTypes ScaleColumns::infer(const Types& in) { return infer_norm(in, 0); }

}  // namespace anybit::ops
