// The steps of attention that know nothing of heads or threads: the small product that gives both
// scores and weighted values, the softmax of a stretch of positions, and merging partial results.
#if defined(ANYBIT_CPU_FLOATS_ATTENTION_STEPS_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ANYBIT_CPU_FLOATS_ATTENTION_STEPS_INL
#undef ANYBIT_CPU_FLOATS_ATTENTION_STEPS_INL
#else
#define ANYBIT_CPU_FLOATS_ATTENTION_STEPS_INL
#endif

#include <algorithm>
#include <cmath>

#include "anybit/ops/kv_layout.hpp"
#include "backends/cpu/simd/intrinsics-inl.hpp"
#include "backends/cpu/simd/math-inl.hpp"
#include "backends/cpu/simd/transpose-inl.hpp"
#include "core/portable_math.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybit::cpu::HWY_NAMESPACE {

inline constexpr int kQueryRows = 6;
/// Two vectors of a row's columns. The registers hold the sums of one or two such strips.
inline constexpr std::int64_t kStrip = 2 * kLanes;
inline constexpr int kStrips = kLanes == 16 ? 2 : 1;

/// A partial result is a row of floats: Σ weight · value, then the largest score, then Σ weight.
inline constexpr std::int64_t kPartialExtra = 2;

/// Rows that are `stride` elements apart. A second strip lies `gap` after the first; with a gap of
/// 0, the first is done twice.
template <class T>
struct Strips {
  T* data;
  std::int64_t stride;
  std::int64_t gap = 0;

  T* vector(std::int64_t row, int v) const {
    return data + row * stride + v / 2 * gap + v % 2 * kLanes;
  }
};

template <class Part, class T>
HWY_INLINE Floats load_cached(Part part, const T* from) {
  if constexpr (std::is_same_v<T, std::int8_t>) {
    return hn::ConvertTo(df, part.load_ints(from));
  } else {
    return part.load(from);
  }
}

/// c[r] (+)= Σⱼ a[r][j] · b[j], for kRows rows. It prefetches what lies `ahead` bytes after b.
template <int kRows, class T>
HWY_NOINLINE void multiply_strips(const Strips<const float>& a, const Strips<const T>& given,
                                  std::int64_t count, std::uintptr_t ahead, bool add,
                                  const Strips<float>& c) {
  constexpr int kVectors = 2 * kStrips;
  Floats sums[kRows][kVectors];
  ANYBIT_UNROLL(24)
  for (int i = 0; i < kRows * kVectors; ++i)
    sums[i / kVectors][i % kVectors] =
        add ? load_floats(c.vector(i / kVectors, i % kVectors)) : hn::Zero(df);
  Strips<const T> b = given;
  for (std::int64_t j = 0; j < count; ++j, b.data += b.stride) {
    Floats cached[kVectors];
    ANYBIT_UNROLL(4)
    for (int v = 0; v < kVectors; ++v) {
      cached[v] = load_cached(FullVector(), b.vector(0, v));
      if (v % 2 == 0) prefetch_after(b.vector(0, v), ahead);
    }
    ANYBIT_UNROLL(24)
    for (int i = 0; i < kRows * kVectors; ++i) {
      Floats& sum = sums[i / kVectors][i % kVectors];
      sum = hn::MulAdd(splat(a.data[i / kVectors * a.stride + j]), cached[i % kVectors], sum);
    }
  }
  const Strips<float> to = c;  // A copy cannot be changed by a store.
  ANYBIT_UNROLL(24)
  for (int i = 0; i < kRows * kVectors; ++i)
    store_floats(sums[i / kVectors][i % kVectors], to.vector(i / kVectors, i % kVectors));
}

/// The same for up to kQueryRows rows.
template <class T>
HWY_INLINE auto strips_product(std::int64_t rows) {
  static constexpr std::array kProducts{multiply_strips<1, T>, multiply_strips<2, T>,
                                        multiply_strips<3, T>, multiply_strips<4, T>,
                                        multiply_strips<5, T>, multiply_strips<6, T>};
  return kProducts[static_cast<std::size_t>(rows - 1)];
}

/// c += a · b, for rows of any width.
template <class T>
void multiply_add(std::int64_t rows, const Strips<const float>& a, const Strips<const T>& b,
                  std::int64_t width, std::int64_t count, std::uintptr_t ahead,
                  const Strips<float>& c) {
  std::int64_t done = 0;
  while (done + kStrip <= width) {
    const std::int64_t gap = done + kStrips * kStrip <= width ? (kStrips - 1) * kStrip : 0;
    strips_product<T>(rows)(a, {b.data + done, b.stride, gap}, count, ahead, true,
                            {c.data + done, c.stride, gap});
    done += gap + kStrip;
  }
  for (std::int64_t r = 0; done < width && r < rows; ++r) {
    for_each_vector(done, width, [&](std::int64_t i, auto part) HWY_ATTR {
      Floats sum = part.load(c.data + r * c.stride + i);
      for (std::int64_t j = 0; j < count; ++j)
        sum = hn::MulAdd(splat(a.data[r * a.stride + j]),
                         load_cached(part, b.data + j * b.stride + i), sum);
      part.store(sum, c.data + r * c.stride + i);
    });
  }
}

struct Range {
  std::int64_t begin;
  std::int64_t end;
  std::int64_t size() const { return end - begin; }
  bool empty() const { return begin >= end; }
};

/// The part of each word that holds its element number `index`.
template <class T>
HWY_INLINE Floats element_in_words(Floats words, int index) {
  constexpr int kBits = 8 * sizeof(T);
  const Ints on_top = hn::ShiftLeftSame(bits_of(words), 32 - kBits * (index + 1));
  if constexpr (std::is_same_v<T, std::int8_t>) {
    return hn::ConvertTo(df, hn::ShiftRight<24>(on_top));
  } else if constexpr (std::is_same_v<T, Float16>) {
    return from_f16(
        hn::TruncateTo(Narrow<std::uint16_t>(), hn::ShiftRight<16>(hn::BitCast(du32, on_top))));
  } else {
    return hn::BitCast(df, hn::ShiftLeft<32 - kBits>(hn::ShiftRight<32 - kBits>(on_top)));
  }
}

/// A row of floats for each of these positions in a page of keys, with their first `size` elements.
/// It may write the rows of their neighbours too.
template <class T>
HWY_NOINLINE void transpose_page(const T* keys, std::int64_t size, Range positions,
                                 const Strips<float>& out) {
  constexpr int kInWord = 4 / sizeof(T);
  constexpr std::int64_t kTogether = std::int64_t{4} * kInWord;
  for (std::int64_t first = positions.begin & -kTogether; first < positions.end;
       first += kTogether) {
    const T* from = keys + first;
    float* to = out.data + first * out.stride;
    const std::int64_t stride = out.stride;
    std::int64_t i = 0;
    for (; i + kLanes <= size; i += kLanes) {
      const auto store = [&](int word, Floats words) HWY_ATTR {
        for (int j = 0; j < kInWord; ++j)
          hn::Store(element_in_words<T>(words, j), df, to + (word * kInWord + j) * stride + i);
      };
      transpose_words<4>(reinterpret_cast<const std::uint8_t*>(from + i * ops::kPageTokens),
                         ops::kPageTokens * sizeof(T), store);
    }
    for (; i < size; ++i) {
      for (std::int64_t p = 0; p < kTogether; ++p)
        to[p * stride + i] = static_cast<float>(from[i * ops::kPageTokens + p]);
    }
  }
}

/// Turns the visible scores of a stretch into weights, and writes the partial's two extras.
HWY_NOINLINE inline void weigh(float* scores, Range visible, float* extras) {
  constexpr int kTogether = 4;
  constexpr std::int64_t kRun = kTogether * kLanes;
  const Range padded{visible.begin & -kRun, ceil_div(visible.end, kRun) * kRun};
  std::fill(scores + padded.begin, scores + visible.begin, -HUGE_VALF);
  std::fill(scores + visible.end, scores + padded.end, -HUGE_VALF);
  Floats largest = splat(-HUGE_VALF);
  for (const float* run = scores + padded.begin; run != scores + padded.end; run += kRun) {
    const auto of_two = [&](const float* first) HWY_ATTR {
      return hn::Max(hn::Load(df, first), hn::Load(df, first + kLanes));
    };
    largest = hn::Max(largest, hn::Max(of_two(run), of_two(run + 2 * kLanes)));
  }
  extras[0] = max_of_lanes(largest);
  const Floats shift = splat(extras[0]);
  LaneSums sums;
  for (float* run = scores + padded.begin; run != scores + padded.end; run += kRun) {
    Floats weights[kTogether];
    ANYBIT_UNROLL(4)
    for (int i = 0; i < kTogether; ++i) weights[i] = hn::Sub(hn::Load(df, run + i * kLanes), shift);
    exp_of_negatives(weights);
    ANYBIT_UNROLL(4)
    for (int i = 0; i < kTogether; ++i) {
      hn::Store(weights[i], df, run + i * kLanes);
      sums.add(weights[i]);
    }
  }
  extras[1] = sums.total();
}

inline void clear_partial(float* partial, std::int64_t d) {
  std::fill_n(partial, d + kPartialExtra, 0.0F);
  partial[d] = -HUGE_VALF;
}

inline void merge_partial(const float* next, std::int64_t d, float* total) {
  if (next[d + 1] == 0) return;  // The query sees nothing of that stretch.
  const bool rises = next[d] > total[d];
  const float fade = portable::exp(-std::fabs(next[d] - total[d]));
  const float keep = rises ? fade : 1;
  const float take = rises ? 1 : fade;
  for_each_vector(0, d, [&](std::int64_t i, auto part) HWY_ATTR {
    const Floats kept = hn::Mul(part.load(total + i), splat(keep));
    part.store(hn::MulAdd(part.load(next + i), splat(take), kept), total + i);
  });
  total[d] = rises ? next[d] : total[d];
  total[d + 1] = total[d + 1] * keep + next[d + 1] * take;
}

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
