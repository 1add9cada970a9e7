// Finds the nearest vector of a grid, for a row in each lane.
//
// A weight keeps its sign, so only sizes are searched. Their distance is a sum over the weights,
// and an entry of the grid is two bytes. So the distance is worked out once for each byte that
// occurs, and then each entry takes one comparison. A *key* has a distance in its upper 16 bits,
// and the fields that it belongs to in the lower, so the least sum of keys is also the entry
// itself.
#pragma once

#include <cmath>

#include "quantize/grid.hpp"

namespace anybit::quantizer {

class VectorSearch {
 public:
  explicit VectorSearch(const Encoding& encoding);

  /// Makes eight neighbours, in units of their scale, the nearest levels. Their squared errors
  /// count by `costs`, whose mean is 1.
  void round(std::span<Lanes, 8> x, std::span<const float, 8> costs) const;
  /// From a byte for each code, to the layout of `VectorCodes`.
  Tensor pack(const Tensor& codes) const;

 private:
  using Eight [[gnu::vector_size(32), gnu::aligned(4), gnu::may_alias]] = std::uint32_t;
  static constexpr std::size_t kParts = kLanes / 8;
  struct Keys {
    Eight parts[kParts];
  };

  void search(Lanes* sizes, const float* costs) const;

  VectorCodes codes_;
  bool even_signs_;
  /// The sizes that a field stands for.
  std::vector<float> levels_;
  /// In ascending order, with their indices.
  std::vector<std::uint16_t> entries_, indices_;
  std::vector<std::uint8_t> low_bytes_;
  /// Each high byte, and the end of its entries.
  std::vector<std::pair<std::uint8_t, std::size_t>> high_bytes_;
};

inline void VectorSearch::round(std::span<Lanes, 8> x, std::span<const float, 8> costs) const {
  std::array<Lanes, 8> signs;
  Lanes parity, cheapest, which{};
  parity.fill(1);
  cheapest.fill(INFINITY);
  for (std::size_t j = 0; j < 8; ++j) {
    for (std::size_t i = 0; i < kLanes; ++i) {
      parity[i] *= signs[j][i] = std::copysign(1.0F, x[j][i]);
      const float cost = costs[j] * std::fabs(x[j][i]);
      which[i] = cost < cheapest[i] ? static_cast<float>(j) : which[i];
      cheapest[i] = std::min(cheapest[i], cost);
    }
  }
  // If the signs cannot be stored, the weight that matters least gets the wrong one.
  for (std::size_t j = 0; j < 8; ++j) {
    for (std::size_t i = 0; even_signs_ && i < kLanes; ++i)
      signs[j][i] *= which[i] == static_cast<float>(j) ? parity[i] : 1;
    for (std::size_t i = 0; i < kLanes; ++i) x[j][i] *= signs[j][i];
  }
  for (std::size_t first = 0; first < 8; first += static_cast<std::size_t>(codes_.length))
    search(&x[first], &costs[first]);
  for (std::size_t j = 0; j < 8; ++j) {
    for (std::size_t i = 0; i < kLanes; ++i) x[j][i] *= signs[j][i];
  }
}

inline void VectorSearch::search(Lanes* sizes, const float* costs) const {
  const auto each_part = [](const auto& step) {
#pragma GCC unroll 4
    for (std::size_t k = 0; k < kParts; ++k) step(k);
  };
  // The keys of a vector's weights add up to less than 2¹⁶.
  const auto cap = std::floor(0xFFFF / static_cast<float>(codes_.length));
  const float top = levels_.back();
  Keys of_weights[8][8];
  for (int j = 0; j < codes_.length; ++j) {
    const float factor = costs[j] * cap / (2 * top * top);
    for (std::uint32_t field = 0; field < levels_.size(); ++field) {
      std::array<std::uint32_t, kLanes> keys;
      const std::uint32_t bits = field << codes_.field_bit(j);
      for (std::size_t i = 0; i < kLanes; ++i) {
        // What no level can reach is left out.
        const float error = sizes[j][i] - levels_[field];
        const float beyond = std::max(sizes[j][i] - top, 0.0F);
        const float distance = std::min(cap, factor * (error * error - beyond * beyond));
        keys[i] = static_cast<std::uint32_t>(static_cast<std::int32_t>(distance)) << 16 | bits;
      }
      of_weights[j][field] = std::bit_cast<Keys>(keys);
    }
  }
  const auto key_of = [&](int parity, std::uint8_t byte, Keys& sum) {
    sum = {};
    for (int j = parity; j < codes_.length; j += 2) {
      const Keys& own =
          of_weights[j][codes_.field(static_cast<std::uint16_t>(byte << 8 * parity), j)];
      each_part([&](std::size_t k) { sum.parts[k] += own.parts[k]; });
    }
  };
  const auto lower = [&](Keys& least, const Keys& other) {
    each_part([&](std::size_t k) {
      least.parts[k] = other.parts[k] < least.parts[k] ? other.parts[k] : least.parts[k];
    });
  };

  Keys of_low_bytes[256];
  for (const std::uint8_t byte : low_bytes_) key_of(0, byte, of_low_bytes[byte]);
  Keys best;
  each_part([&](std::size_t k) { best.parts[k] = ~Eight{}; });
  for (std::size_t entry = 0; const auto& [byte, end] : high_bytes_) {
    Keys least = of_low_bytes[entries_[entry] & 255];
    while (++entry < end) lower(least, of_low_bytes[entries_[entry] & 255]);
    Keys own;
    key_of(1, byte, own);
    each_part([&](std::size_t k) { least.parts[k] += own.parts[k]; });
    lower(best, least);
  }

  const auto found = std::bit_cast<std::array<std::uint32_t, kLanes>>(best);
  for (int j = 0; j < codes_.length; ++j) {
    for (std::size_t i = 0; i < kLanes; ++i)
      sizes[j][i] = levels_[codes_.field(static_cast<std::uint16_t>(found[i]), j)];
  }
}

}  // namespace anybit::quantizer
