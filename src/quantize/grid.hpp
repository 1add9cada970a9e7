// The values that a format's weights can take, and which scales are worth trying for a group.
#pragma once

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

struct Extremes {
  Lanes least{}, most{};
  /// Zero is always among them.
  void include(const Lanes& x);
};

class Grid {
 public:
  /// `floats` is the dtype of plain scales.
  Grid(const WeightFormat& format, DType floats);

  /// Makes each x its nearest level.
  void round(Lanes& x) const;
  std::uint8_t code_of(float level) const;

  std::size_t attempts() const { return attempts_.size(); }
  /// One way to cover a group, as the format can store it.
  Scaling attempt(std::size_t index, const Extremes& group, const Scaling& units) const;
  /// The same for a scale that is a little larger or smaller.
  Scaling nudged(Scaling scaling, float direction, const Scaling& units) const;
  /// The units of a two-level span that has these groups.
  Scaling units_for(std::span<const Extremes> groups) const;
  /// Writes one lane's scaling as group `index` of a matrix.
  void store(const Scaling& scaling, const Scaling& units, std::size_t lane, std::int64_t index,
             const MatrixInputs<Tensor>& out) const;

 private:
  /// With offsets, how far each end of the levels lies towards the group's. Without, the second is
  /// unused, and the first is negative if the largest weight goes to the shorter end of the levels.
  using Attempt = std::pair<float, float>;

  Scaling ideal(const Attempt& attempt, const Extremes& group) const;
  Scaling storable(Scaling scaling, const Scaling& units) const;

  WeightFormat format_;
  DType floats_;
  bool has_offsets_;
  /// They ascend, with their codes.
  std::vector<std::pair<float, std::uint8_t>> levels_;
  /// The multiples of its unit that a two-level scale can be; an offset goes from 0 to the most.
  float least_factor_ = 0, most_factor_ = 0;
  std::vector<Attempt> attempts_;
  float step_ = 0;
};

}  // namespace anybit::quantizer
