// The values that a format's weights can take, and which scales are worth trying for a group.
#pragma once

#include <algorithm>
#include <vector>

#include "anybit/ops/format.hpp"

namespace anybit::quantizer {

/// So many rows are rounded side by side, so that the compiler can use vectors.
inline constexpr std::size_t kLanes = 32;
using Lanes = std::array<float, kLanes>;

/// A weight is level · scale + offset. For two-level scales, these are also the units of both.
struct Scaling {
  Lanes scale{}, offset{};
};

/// What a matrix is rounded to.
struct Encoding {
  WeightFormat format;
  /// The dtype of plain scales.
  DType floats = DType::f32;
  /// For the family `vectors`, as in `io::GgufType`.
  std::span<const std::uint16_t> grid = {};
  bool even_signs = false;
  /// Few scales are tried, since the result is only for measuring.
  bool is_rough = false;
};

struct Extremes {
  Lanes least{}, most{}, squares{};
  /// Zero is always among them.
  void include(const Lanes& x);
};

/// The nearest whole number within the bounds, in a form that compilers make vectors of.
inline float nearest_within(float x, float least, float most) {
  constexpr float kShift = 0x1.8p23F;
  return std::min(most, std::max(least, x)) + kShift - kShift;
}

class Grid {
 public:
  explicit Grid(const Encoding& encoding);

  /// Makes each x its nearest level. `VectorSearch` does that for vectors.
  void round(Lanes& x) const;
  std::uint8_t code_of(float level) const;

  std::size_t attempts() const { return attempts_.size(); }
  /// One way to cover a group, as the format can store it.
  Scaling attempt(std::size_t index, const Extremes& group, const Scaling& units) const;
  /// The same for a scale that is a little larger or smaller.
  Scaling nudged(Scaling scaling, float direction, const Scaling& units) const;
  std::span<const float> nudges() const { return nudges_; }
  /// The units of a two-level span that has these groups.
  Scaling units_for(std::span<const Extremes> groups) const;
  /// Writes one lane's scaling as group `index` of a matrix.
  void store(const Scaling& scaling, const Scaling& units, std::size_t lane, std::int64_t index,
             const MatrixInputs<Tensor>& out) const;

 private:
  /// With offsets, how far each end of the levels lies towards the group's. Without, the second is
  /// unused, and the first is negative if the largest weight goes to the shorter end of the levels.
  using Attempt = std::pair<float, float>;

  void list_attempts(bool is_rough);
  Scaling ideal(const Attempt& attempt, const Extremes& group) const;
  Scaling storable(Scaling scaling, const Scaling& units) const;

  WeightFormat format_;
  DType floats_;
  bool has_offsets_;
  /// They ascend, with their codes.
  std::vector<std::pair<float, std::uint8_t>> levels_;
  /// For a codebook: the same levels, and what lies halfway below each.
  std::array<float, 16> sorted_{}, borders_{};
  /// The multiples of its unit that a two-level scale can be; an offset goes from 0 to the most.
  float least_factor_ = 0, most_factor_ = 0;
  /// For vectors, the root mean square of their levels.
  float usual_level_ = 0;
  std::vector<Attempt> attempts_;
  std::vector<float> nudges_;
  float step_ = 0;
};

inline void Grid::round(Lanes& x) const {
  if (format_.family != Family::lookup) {
    const float least = levels_.front().first;
    const float most = levels_.back().first;
    for (float& value : x) value = nearest_within(value, least, most);
    return;
  }
  for (float& value : x) {
    float nearest = sorted_[0];
#pragma GCC unroll 15
    for (std::size_t k = 1; k < sorted_.size(); ++k) {
      const float level = sorted_[k];
      nearest = value > borders_[k] ? level : nearest;
    }
    value = nearest;
  }
}

}  // namespace anybit::quantizer
