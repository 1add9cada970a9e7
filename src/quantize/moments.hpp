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
//
// Once earlier matrices are rounded, x is no longer the original model's, and the row's output has
// a *drift* d even with no error of its own. The loss is then the mean square of e · x - d:
//
//   loss = Σⱼ Dⱼ · (eⱼ + Σᵢ₍ᵢ<ⱼ₎ Lⱼᵢ · eᵢ - uⱼ)² + a constant,    u = D⁻¹ · L⁻ᵀ · mean(xᵀ · d)
//
// So each weight aims uⱼ higher, and the row makes up for as much of the drift as x tells of.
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

/// In which order a matrix's columns may be rounded.
struct Ordering {
  /// The runs of each of these lengths, which ascend, stay together. A run of 8 keeps its order.
  std::vector<std::int64_t> groups;
  /// i32: the input of each stored column, unless they are simply in order. Runs are of those.
  Tensor inputs = {};
};

/// Of which values a drift is taken. That of the inputs serves every matrix that reads them.
enum class DriftOf : bool { inputs, outputs };

struct Feedback {
  /// The inputs in the order in which they are rounded, and their stored columns. The rest goes by
  /// places in this order.
  std::vector<std::int32_t> order, stored;
  /// L without its diagonal, and D.
  Triangle shares;
  std::vector<float> costs = {};
  /// f32[places, inputs or outputs]: u for each of those. It is undefined if nothing has drifted.
  Tensor shifts = {};
  DriftOf drift_of = DriftOf::inputs;
};

class Moments {
 public:
  explicit Moments(std::int64_t columns, DriftOf drift_of = DriftOf::inputs)
      : sums_(columns), drift_of_(drift_of) {}

  /// f32[tokens, columns], and their drift if they have any.
  void add(const Tensor& x, const Tensor& drift);
  /// Adds the mean of `others` as if it were so many tokens, which steadies the moments of a few.
  void lean_on(const Moments& others, double tokens);
  /// The columns with the largest inputs go first, since others can then make up for them. `extra`
  /// is added to H's diagonal.
  Feedback feedback(const Ordering& ordering, double extra = 0) const;

 private:
  Triangle sums_;
  /// Σ xᵀ · d
  Tensor drifts_;
  DriftOf drift_of_;
  /// The sum of the tokens' weights, and that of their squares.
  double tokens_ = 0, squares_ = 0;
};

}  // namespace anybit::quantizer
