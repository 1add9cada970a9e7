#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <iosfwd>
#include <span>

#include "anybit/core/dtype.hpp"

#pragma GCC visibility push(default)
namespace anybit {

/// The dimensions of a tensor, outermost first. Stored inline, so a copy never allocates.
class Shape {
 public:
  static constexpr std::size_t kMaxRank = 8;

  /// Rank 0: one element.
  Shape() = default;
  /// Throws InvalidArgument for a negative dimension, too many of them or too large a product.
  explicit Shape(std::span<const std::int64_t> dims);
  Shape(std::initializer_list<std::int64_t> dims) : Shape(std::span(dims.begin(), dims.size())) {}

  std::size_t rank() const { return rank_; }
  std::int64_t operator[](std::size_t axis) const { return dims_[axis]; }
  const std::int64_t* begin() const { return dims_.data(); }
  const std::int64_t* end() const { return dims_.data() + rank_; }

  /// The product of the dimensions in [first, last).
  std::int64_t product(std::size_t first, std::size_t last) const {
    std::int64_t result = 1;
    for (std::size_t axis = first; axis < last; ++axis) result *= dims_[axis];
    return result;
  }
  std::int64_t size() const { return product(0, rank_); }

  /// Seen as a matrix, the last dimension gives the columns and all others the rows.
  std::int64_t rows() const { return rank_ == 0 ? 1 : product(0, rank_ - 1); }
  std::int64_t columns() const { return rank_ == 0 ? 1 : dims_[rank_ - 1]; }

  /// This shape with one dimension replaced.
  Shape with(std::size_t axis, std::int64_t dim) const;
  Shape with_columns(std::int64_t dim) const { return with(rank_ - 1, dim); }

  bool operator==(const Shape& other) const = default;

 private:
  std::array<std::int64_t, kMaxRank> dims_{};
  std::size_t rank_ = 0;
};

/// All that is known of a tensor before it has data.
struct TensorType {
  DType dtype = DType::f32;
  Shape shape;

  std::size_t bytes() const { return static_cast<std::size_t>(shape.size() * size_of(dtype)); }
  bool operator==(const TensorType& other) const = default;
};

/// Written as `[2, 3]` and `f32[2, 3]`.
std::ostream& operator<<(std::ostream& out, const Shape& shape);
std::ostream& operator<<(std::ostream& out, const TensorType& type);

constexpr std::int64_t ceil_div(std::int64_t count, std::int64_t unit) {
  return (count + unit - 1) / unit;
}

}  // namespace anybit
#pragma GCC visibility pop
