#include "quantize/grid.hpp"

#include <algorithm>
#include <cmath>

#include "core/elements.hpp"

namespace anybit::quantizer {
namespace {

float as_half(float x) { return static_cast<float>(Float16(std::clamp(x, -65504.0F, 65504.0F))); }

}  // namespace

void Extremes::include(const Lanes& x) {
  for (std::size_t i = 0; i < kLanes; ++i) {
    least[i] = std::min(least[i], x[i]);
    most[i] = std::max(most[i], x[i]);
  }
}

Grid::Grid(const WeightFormat& format, DType floats)
    : format_(format),
      floats_(floats),
      has_offsets_(format.offset_storage == OffsetStorage::plain ||
                   format.has_two_level_offsets()) {
  const int count = 1 << format.bits;
  for (int code = 0; code < count; ++code) {
    const int signed_code = format.family == Family::bytes ? (code ^ 128) - 128 : code - count / 2;
    const float level = format.family == Family::lookup
                            ? format.codebook.at(static_cast<std::size_t>(code))
                            : static_cast<float>(has_offsets_ ? code : signed_code);
    if (level != -128) levels_.emplace_back(level, code);  // llama.cpp's kernels negate bytes.
  }
  std::ranges::sort(levels_);
  for (std::size_t k = 0; format.family == Family::lookup && k < levels_.size(); ++k) {
    sorted_[k] = levels_[k].first;
    borders_[k] = k == 0 ? -INFINITY : (sorted_[k - 1] + sorted_[k]) / 2;
  }

  // GGUF keeps the factors in 4 bits for Q2_K, in 8 for Q6_K, and otherwise in 6.
  const int factors = format.bits == 2 ? 16 : format.bits == 6 ? 256 : 64;
  least_factor_ = has_offsets_ ? 0 : static_cast<float>(factors) / -2;
  most_factor_ = least_factor_ + static_cast<float>(factors - 1);

  // With few levels it pays to give up on the largest weights. With many, one tries for luck.
  const float least = 1 - std::min(0.45F, 2.6F / static_cast<float>(count));
  const float most = format.bits >= 8 ? 1.01F : format.family == Family::lookup ? 1.12F : 1.07F;
  const int steps = format.bits >= 8 ? 2 : has_offsets_ ? 5 : 12;
  step_ = (most - least) / static_cast<float>(steps);
  const auto share = [&](int i) { return least + (static_cast<float>(i) + 0.5F) * step_; };
  for (int i = 0; i < steps; ++i) {
    for (int j = 0; j < (has_offsets_ ? steps : 2); ++j)
      attempts_.emplace_back(has_offsets_ || j == 0 ? share(i) : -share(i), share(j));
  }
}

std::uint8_t Grid::code_of(float level) const {
  if (format_.family != Family::lookup)
    return levels_[static_cast<std::size_t>(level - levels_.front().first)].second;
  const auto below = std::ranges::count_if(sorted_, [&](float other) { return other < level; });
  return levels_[static_cast<std::size_t>(below)].second;
}

Scaling Grid::ideal(const Attempt& attempt, const Extremes& group) const {
  const auto [low, high] = attempt;
  Scaling result;
  for (std::size_t i = 0; i < kLanes; ++i) {
    if (has_offsets_) {
      result.offset[i] = low * group.least[i];
      result.scale[i] = (high * group.most[i] - result.offset[i]) / levels_.back().first;
    } else {
      const float largest = group.most[i] > -group.least[i] ? group.most[i] : group.least[i];
      result.scale[i] =
          largest * (low > 0 ? low / levels_.front().first : -low / levels_.back().first);
    }
  }
  return result;
}

Scaling Grid::storable(Scaling scaling, const Scaling& units) const {
  for (std::size_t i = 0; i < kLanes; ++i) {
    float& scale = scaling.scale[i];
    float& offset = scaling.offset[i];
    if (format_.scale_storage == ScaleStorage::two_level) {
      scale = units.scale[i] * nearest_within(scale / units.scale[i], least_factor_, most_factor_);
      offset = -units.offset[i] * nearest_within(-offset / units.offset[i], 0, most_factor_);
    } else if (floats_ == DType::f16) {
      scale = as_half(scale);
      offset = as_half(offset);
    }
  }
  return scaling;
}

Scaling Grid::attempt(std::size_t index, const Extremes& group, const Scaling& units) const {
  return storable(ideal(attempts_[index], group), units);
}

Scaling Grid::nudged(Scaling scaling, float direction, const Scaling& units) const {
  for (float& scale : scaling.scale) scale *= 1 + direction * step_;
  return storable(scaling, units);
}

Scaling Grid::units_for(std::span<const Extremes> groups) const {
  Extremes scales;
  Extremes offsets;
  for (const Extremes& group : groups) {
    const Scaling plain = ideal({1, 1}, group);
    scales.include(plain.scale);
    offsets.include(plain.offset);
  }
  Scaling units;
  for (std::size_t i = 0; i < kLanes; ++i) {
    const float largest = scales.most[i] > -scales.least[i] ? scales.most[i] : scales.least[i];
    units.scale[i] = as_half(largest / (has_offsets_ ? most_factor_ : least_factor_));
    units.offset[i] = as_half(-offsets.least[i] / most_factor_);
  }
  return units;
}

void Grid::store(const Scaling& scaling, const Scaling& units, std::size_t lane, std::int64_t index,
                 const MatrixInputs<Tensor>& out) const {
  if (format_.scale_storage != ScaleStorage::two_level) {
    anybit::store(out.scales, index, scaling.scale[lane]);
    if (has_offsets_) anybit::store(out.offsets, index, scaling.offset[lane]);
    return;
  }
  const std::int64_t span = index * format_.group / kTwoLevelSpan;
  const auto scale = static_cast<int>(
      nearest_within(scaling.scale[lane] / units.scale[lane], least_factor_, most_factor_));
  const auto offset =
      static_cast<int>(nearest_within(-scaling.offset[lane] / units.offset[lane], 0, most_factor_));
  const bool shared = format_.offset_storage == OffsetStorage::shared;
  out.scales.data<std::int8_t>()[index] =
      static_cast<std::int8_t>(shared ? scale | offset << 4 : scale);
  anybit::store(out.nested_scales, span, units.scale[lane]);
  if (has_offsets_) anybit::store(out.nested_offset, span, units.offset[lane]);
  if (out.offsets.defined()) anybit::store(out.offsets, index, offset);
}

}  // namespace anybit::quantizer
