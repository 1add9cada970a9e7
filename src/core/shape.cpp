#include "anybit/core/shape.hpp"

#include <ostream>

#include "core/text.hpp"

namespace anybit {

Shape::Shape(std::span<const std::int64_t> dims) : rank_(dims.size()) {
  // Small enough that a size in bytes, rounded up to any unit we use, cannot overflow.
  constexpr std::int64_t kMaxElements = std::int64_t{1} << 56;
  if (dims.size() > kMaxRank) {
    throw InvalidArgument(
        concat("shape: got ", dims.size(), " dimensions, needs at most ", kMaxRank));
  }
  std::int64_t elements = 1;
  for (std::size_t axis = 0; axis < rank_; ++axis) {
    const std::int64_t dim = dims_[axis] = dims[axis];
    if (dim < 0)
      throw InvalidArgument(concat("shape: [", join(dims), "] has a negative dimension"));
    if (__builtin_mul_overflow(elements, std::max<std::int64_t>(dim, 1), &elements) ||
        elements > kMaxElements) {
      throw InvalidArgument(concat("shape: [", join(dims), "] has more than 2^56 elements"));
    }
  }
}

Shape Shape::with(std::size_t axis, std::int64_t dim) const {
  if (axis >= rank_) throw InvalidArgument(concat("shape: ", *this, " has no such axis"));
  std::array<std::int64_t, kMaxRank> dims = dims_;
  dims[axis] = dim;
  return Shape(std::span(dims.data(), rank_));
}

std::ostream& operator<<(std::ostream& out, const Shape& shape) {
  return out << '[' << join(shape) << ']';
}

std::ostream& operator<<(std::ostream& out, const TensorType& type) {
  return out << type.dtype << type.shape;
}

}  // namespace anybit
