#include "anybit/ops/normalization.hpp"

#include <cmath>

#include "core/text.hpp"

namespace anybit::ops {
namespace {

OutputTypes infer_norm(const Operands& in, float eps) {
  if (!std::isfinite(eps) || eps < 0) in.reject("eps", concat(eps), "finite and not negative");
  const TensorType row{in.floating(0).dtype, {in.of_rank(0, 1).shape.columns()}};
  in.expect(1, row);
  in.expect_if_given(2, row);
  return in[0];
}

}  // namespace

OutputTypes Softmax::infer(const Operands& in) const {
  const auto rank = static_cast<std::int64_t>(in.of_rank(0, 1).shape.rank());
  if (dim < -rank || dim >= rank) {
    in.reject("dim", concat(dim), concat("from ", -rank, " to ", rank - 1, " for ", in[0]));
  }
  return in.floating(0);
}

Softmax::Extents Softmax::extents(const Shape& shape) const {
  const auto axis =
      static_cast<std::size_t>(dim < 0 ? dim + static_cast<std::int64_t>(shape.rank()) : dim);
  return {shape.product(0, axis), shape[axis], shape.product(axis + 1, shape.rank())};
}

OutputTypes RmsNorm::infer(const Operands& in) const { return infer_norm(in, eps); }
OutputTypes LayerNorm::infer(const Operands& in) const { return infer_norm(in, eps); }
OutputTypes ScaleColumns::infer(const Operands& in) { return infer_norm(in, 0); }

}  // namespace anybit::ops
