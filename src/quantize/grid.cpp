#include "quantize/grid.hpp"

#include <algorithm>
#include <cmath>

#include "core/elements.hpp"

namespace anybit::quantizer {
namespace {

float as_half(float x) { return static_cast<float>(Float16(std::clamp(x, -65504.0F, 65504.0F))); }

/// For the factor 2n + 1.
float nibble_of(float scale, float unit) { return nearest_within((scale / unit - 1) / 2, 0, 15); }

}  // namespace

void Extremes::include(const Lanes& x) {
  for (std::size_t i = 0; i < kLanes; ++i) {
    least[i] = std::min(least[i], x[i]);
    most[i] = std::max(most[i], x[i]);
    squares[i] += x[i] * x[i];
  }
}

Grid::Grid(const Encoding& encoding)
    : format_(encoding.format),
      floats_(encoding.floats),
      has_offsets_(format_.offset_storage == OffsetStorage::plain ||
                   format_.has_two_level_offsets()) {
  const WeightFormat& format = format_;
  list_attempts(encoding.is_rough);
  if (format.family == Family::vectors) {
    for (std::uint8_t code = 0; format.codebook[code] > 0 && code < 8; ++code)
      levels_.emplace_back(format.codebook[code] / format.unit, code);
    const VectorCodes codes(format.bits);
    double squares = 0;
    for (const std::uint16_t entry : encoding.grid) {
      for (int i = 0; i < codes.length; ++i) {
        const double level = levels_[codes.field(entry, i)].first;
        squares += level * level;
      }
    }
    most_factor_ = 25;  // Of 31, since some groups do better with a larger scale.
    usual_level_ = static_cast<float>(
        std::sqrt(squares / codes.length / static_cast<double>(encoding.grid.size())));
    return;
  }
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
}

void Grid::list_attempts(bool is_rough) {
  // With few levels it pays to give up on the largest weights. With many, one tries for luck.
  float least = 1 - std::min(0.45F, std::ldexp(2.6F, -static_cast<int>(format_.bits)));
  float most = format_.bits >= 8 ? 1.01F : format_.family == Family::lookup ? 1.12F : 1.07F;
  int steps = is_rough ? 1 : format_.bits >= 8 ? 2 : has_offsets_ ? 5 : 12;
  const bool has_signs = format_.family == Family::vectors;
  if (has_signs) std::tie(least, most, steps) = std::tuple(0.76F, 1.28F, 4);
  if (!is_rough)
    nudges_ = has_signs ? std::vector{0.5F, -0.5F} : std::vector{0.4F, -0.4F, 0.15F, -0.15F};
  step_ = (most - least) / static_cast<float>(steps);
  const auto share = [&](int i) { return least + (static_cast<float>(i) + 0.5F) * step_; };
  for (int i = 0; i < steps; ++i) {
    for (int j = 0; j < (has_offsets_ ? steps : has_signs ? 1 : 2); ++j)
      attempts_.emplace_back(has_offsets_ || j == 0 ? share(i) : -share(i), share(j));
  }
}

std::uint8_t Grid::code_of(float level) const {
  if (format_.family == Family::vectors) {
    const auto size = std::ranges::count_if(
        levels_, [&](const auto& other) { return other.first < std::fabs(level); });
    return static_cast<std::uint8_t>(size | (level < 0 ? 8 : 0));
  }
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
    } else if (format_.family == Family::vectors) {
      // Between the scale that suits the weights as a whole, and the one that reaches the largest.
      const float usual =
          std::sqrt(group.squares[i] / static_cast<float>(format_.group)) / usual_level_;
      result.scale[i] =
          low * std::sqrt(usual * std::max(group.most[i], -group.least[i]) / levels_.back().first);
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
    } else if (format_.scale_storage == ScaleStorage::nibbles) {
      scale = units.scale[i] * (2 * nibble_of(scale, units.scale[i]) + 1);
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
    if (format_.scale_storage == ScaleStorage::nibbles) {
      units.scale[i] = as_half(largest / most_factor_);
      continue;
    }
    units.scale[i] = as_half(largest / (has_offsets_ ? most_factor_ : least_factor_));
    units.offset[i] = as_half(-offsets.least[i] / most_factor_);
  }
  return units;
}

void Grid::store(const Scaling& scaling, const Scaling& units, std::size_t lane, std::int64_t index,
                 const MatrixInputs<Tensor>& out) const {
  if (!format_.has_two_level_scales()) {
    anybit::store(out.scales, index, scaling.scale[lane]);
    if (has_offsets_) anybit::store(out.offsets, index, scaling.offset[lane]);
    return;
  }
  const std::int64_t span = index * format_.group / kTwoLevelSpan;
  anybit::store(out.nested_scales, span, units.scale[lane]);
  if (format_.scale_storage == ScaleStorage::nibbles) {
    const auto nibble = static_cast<int>(nibble_of(scaling.scale[lane], units.scale[lane]));
    out.scales.data<std::uint8_t>()[index / 2] |=
        static_cast<std::uint8_t>(nibble << index % 2 * 4);
    return;
  }
  const auto scale = static_cast<int>(
      nearest_within(scaling.scale[lane] / units.scale[lane], least_factor_, most_factor_));
  const auto offset =
      static_cast<int>(nearest_within(-scaling.offset[lane] / units.offset[lane], 0, most_factor_));
  const bool shared = format_.offset_storage == OffsetStorage::shared;
  out.scales.data<std::int8_t>()[index] =
      static_cast<std::int8_t>(shared ? scale | offset << 4 : scale);
  if (has_offsets_) anybit::store(out.nested_offset, span, units.offset[lane]);
  if (out.offsets.defined()) anybit::store(out.offsets, index, offset);
}

}  // namespace anybit::quantizer
