#include "backends/cpu/quantized/code_search.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

namespace anybit::cpu {
namespace {

std::int32_t magnitude_bits(float value) { return std::bit_cast<std::int32_t>(std::fabs(value)); }

/// The largest float that is not above the midpoint.
float boundary_between(float low, float high) {
  const double midpoint = (double{low} + high) / 2;
  const auto rounded = static_cast<float>(midpoint);
  return rounded > midpoint ? std::nextafter(rounded, low) : rounded;
}

}  // namespace

CodeSearch::CodeSearch(const Tensor& codebook) {
  std::copy_n(codebook.data<float>(), entries.size(), entries.begin());
  const auto entry = [&](std::int32_t code) { return entries[static_cast<std::size_t>(code)]; };
  std::iota(codes.begin(), codes.end(), 0);
  std::sort(codes.begin(), codes.end(), [&](std::int32_t a, std::int32_t b) {
    return std::pair(entry(a), a) < std::pair(entry(b), b);
  });
  const auto distinct = static_cast<std::size_t>(
      std::unique(codes.begin(), codes.end(),
                  [&](std::int32_t a, std::int32_t b) { return entry(a) == entry(b); }) -
      codes.begin());
  boundaries.fill(HUGE_VALF);
  for (std::size_t i = 0; i + 1 < distinct; ++i)
    boundaries[i] = boundary_between(entry(codes[i]), entry(codes[i + 1]));
  fill_buckets();
}

void CodeSearch::fill_buckets() {
  std::int32_t smallest = magnitude_bits(1);
  for (const float boundary : boundaries) smallest = std::min(smallest, magnitude_bits(boundary));
  if (smallest == 0) return;
  floor = (smallest - 1) & -0x10000;
  const auto key = [&](std::size_t rank) {
    const std::int32_t above = magnitude_bits(boundaries[rank]) - floor;
    return boundaries[rank] < 0 ? ~above : above;
  };

  const std::int32_t half = ((magnitude_bits(1) - floor) >> 16) + 1;
  buckets.reserve(2 * static_cast<std::size_t>(half));
  std::size_t rank = 0;
  for (std::int32_t bucket = -half; bucket < half; ++bucket) {
    while (key(rank) >> 16 < bucket) ++rank;  // The last boundary is infinite.
    const bool split = key(rank) >> 16 == bucket;
    if (split && key(rank + 1) >> 16 == bucket) return buckets.clear();
    buckets.push_back((key(rank) << 16) | codes[rank + (split ? 1 : 0)] << 8 | codes[rank]);
  }
}

std::shared_ptr<const CodeSearch> CodeSearch::of(const Tensor& codebook) {
  thread_local std::array<std::shared_ptr<const CodeSearch>, 4> recent;
  for (const auto& search : recent) {
    if (search &&
        std::equal(search->entries.begin(), search->entries.end(), codebook.data<float>()))
      return search;
  }
  std::shift_right(recent.begin(), recent.end(), 1);
  return recent[0] = std::make_shared<const CodeSearch>(codebook);
}

}  // namespace anybit::cpu
