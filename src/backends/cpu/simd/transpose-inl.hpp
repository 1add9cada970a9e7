// Rows of 32-bit words, read so that each row is a lane.
#if defined(ANYBIT_CPU_SIMD_TRANSPOSE_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ANYBIT_CPU_SIMD_TRANSPOSE_INL
#undef ANYBIT_CPU_SIMD_TRANSPOSE_INL
#else
#define ANYBIT_CPU_SIMD_TRANSPOSE_INL
#endif

#include <algorithm>
#include <cstring>

#include "backends/cpu/simd/vectors-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybit::cpu::HWY_NAMESPACE {

/// A vector whose 16-byte blocks come from `from`, `from + stride`, and so on.
template <class D>
HWY_INLINE hn::Vec<D> gather_blocks(D d, const std::uint8_t* from, std::int64_t stride) {
  constexpr auto kBlocks = static_cast<std::int64_t>(hn::MaxLanes(D()) / 16);
  if constexpr (kBlocks == 1) {
    return hn::LoadU(d, from);
  } else {
    const hn::Half<D> half;
    return hn::Combine(d, gather_blocks(half, from + kBlocks / 2 * stride, stride),
                       gather_blocks(half, from, stride));
  }
}

/// Calls `take(word, vector)` for the first kWords words of kLanes rows that are `stride` bytes
/// apart. Each row is a lane of the vector.
template <int kWords, class Take>
HWY_INLINE void transpose_words(const std::uint8_t* first_row, std::int64_t stride,
                                const Take& take) {
  const hn::ScalableTag<std::uint64_t> d64;
  for (int word = 0; kWords < 4 && word < kWords; ++word) {
    float lanes[kLanes];
    for (std::int64_t i = 0; i < kLanes; ++i)
      std::memcpy(lanes + i, first_row + i * stride + std::ptrdiff_t{4} * word, sizeof(float));
    take(word, hn::LoadU(df, lanes));
  }
  for (int next = 0; kWords >= 4 && next < kWords; next += 4) {
    const int word = std::min(next, kWords - 4);  // The last four may overlap those before.
    const std::uint8_t* rows = first_row + std::ptrdiff_t{4} * word;
    const Ints a = hn::BitCast(di32, gather_blocks(du8, rows, 4 * stride));
    const Ints b = hn::BitCast(di32, gather_blocks(du8, rows + stride, 4 * stride));
    const Ints c = hn::BitCast(di32, gather_blocks(du8, rows + 2 * stride, 4 * stride));
    const Ints d = hn::BitCast(di32, gather_blocks(du8, rows + 3 * stride, 4 * stride));
    const auto take_two = [&](Ints ab, Ints cd, int first) HWY_ATTR {
      const auto left = hn::BitCast(d64, ab);
      const auto right = hn::BitCast(d64, cd);
      take(first, hn::BitCast(df, hn::InterleaveLower(d64, left, right)));
      take(first + 1, hn::BitCast(df, hn::InterleaveUpper(d64, left, right)));
    };
    take_two(hn::InterleaveLower(di32, a, b), hn::InterleaveLower(di32, c, d), word);
    take_two(hn::InterleaveUpper(di32, a, b), hn::InterleaveUpper(di32, c, d), word + 2);
  }
}

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
