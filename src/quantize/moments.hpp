// What a layer's inputs say about its weights' errors.
//
// If a row of weights is off by e, its output is off by e · x, whose mean square is e · H · eᵀ with
// H = mean(xᵀ · x). Written as H = Lᵀ · D · L, where L is lower triangular with ones on its
// diagonal, that is a sum of squares:
//
//   loss = Σⱼ Dⱼ · (eⱼ + Σᵢ₍ᵢ<ⱼ₎ Lⱼᵢ · eᵢ)²
//
// So weight j should not be rounded as it is, but once the earlier errors are taken off it. This is
// the *error feedback* of GPTQ (Frantar et al., 2022), in the form that QuIP calls LDLQ.
#pragma once

#include <vector>

#include "anybit/ops/signature.hpp"

namespace anybit::quantizer {

/// The lower half of a square matrix. Panel p has its rows from p · kRows on, as far as the last of
/// them reaches.
struct Triangle {
  static constexpr std::int64_t kRows = 128;

  /// Of zeros.
  explicit Triangle(std::int64_t columns);
  std::int64_t panels() const { return ceil_div(size, kRows); }
  /// f32[rows, as many columns as its last row has]. It does not keep `elements` alive.
  Tensor panel(std::int64_t p) const {
    const Shape shape{width(p) - p * kRows, width(p)};
    return elements.unowned().slice(start(p), shape.size()).reshape(shape);
  }
  float* row(std::int64_t i) const {
    return reinterpret_cast<float*>(elements.raw()) + start(i / kRows) +
           i % kRows * width(i / kRows);
  }
  /// Adds factor · xᵀ · x, for f32 x[any, n]. That changes its first n rows.
  void add_square(const Tensor& x, float factor, Precision precision);

  std::int64_t size;
  Tensor elements;

 private:
  static std::int64_t start(std::int64_t p) { return p * (p + 1) / 2 * kRows * kRows; }
  std::int64_t width(std::int64_t p) const { return std::min(size, (p + 1) * kRows); }
};

struct Feedback {
  /// The columns in the order in which they are rounded. The rest goes by places in this order.
  std::vector<std::int32_t> order;
  /// L without its diagonal, and D.
  Triangle shares;
  std::vector<float> costs;
};

class Moments {
 public:
  explicit Moments(std::int64_t columns) : sums_(columns) {}

  /// f32[tokens, columns]
  void add(const Tensor& x);
  /// The columns with the largest inputs go first, since others can then make up for them. But the
  /// runs of each length in `groups`, which ascends, stay together. `extra` is added to H's
  /// diagonal.
  Feedback feedback(std::span<const std::int64_t> groups, double extra = 0) const;

 private:
  Triangle sums_;
  std::int64_t tokens_ = 0;
};

}  // namespace anybit::quantizer
