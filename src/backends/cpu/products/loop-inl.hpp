// The loop of one task of a matrix product, for any format. layout-inl.hpp explains the words, and
// tasks-inl.hpp makes the tasks. From the outside in, its steps are:
//
//   multiply_panel   walks down the panel, with its totals in the first-level cache
//     one row          multiply_run     decodes the weights in registers, brick after brick
//     many rows        expand_brick     decodes a brick once, for all of them
//                      multiply_rows    and takes them a *tile* at a time: what the registers hold
//   multiply_tile    the multiply-adds of one tile with one brick
//
// Every way ends in multiply_tile, which does the same arithmetic on each output. So a row gets the
// same bits alone as in a batch, on any number of threads.
#if defined(ANYBIT_CPU_PRODUCTS_LOOP_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ANYBIT_CPU_PRODUCTS_LOOP_INL
#undef ANYBIT_CPU_PRODUCTS_LOOP_INL
#else
#define ANYBIT_CPU_PRODUCTS_LOOP_INL
#endif

#include <algorithm>

#include "backends/cpu/products/byte_routes-inl.hpp"
#include "backends/cpu/products/tasks-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybit::cpu::HWY_NAMESPACE {

/// Packed bricks that lie one after the other, all of one span.
struct BrickRun {
  const Word* words;
  /// As many bytes of weights that will be needed soon, or null. They are prefetched bit by bit
  /// during the arithmetic, since a burst of prefetches stalls like a burst of loads.
  const void* upcoming;
  /// At least 1. It may reach past the task's end.
  std::int64_t count = 1;
  Scales scales = {};
  /// For the family `vectors`.
  const std::byte* grid = nullptr;

  /// What to prefetch, whether or not anything is upcoming.
  const Word* ahead() const {
    return upcoming != nullptr ? static_cast<const Word*>(upcoming) : words;
  }
};

/// Gives the task's bricks from number `brick` on. They last until it is asked again.
using BrickSource = FunctionRef<BrickRun(std::int64_t brick)>;

/// A round is decoded in parts, each for one vector of columns at a time.
template <Format F>
struct Rounds {
  static constexpr int kSteps = kRoundSteps<typename F::Arithmetic>;
  static constexpr int kCount = F::Arithmetic::kSteps / kSteps;
  static constexpr int kParts = DecodesRounds<F> ? F::kParts : F::kWords * F::kParts / kCount;
  static constexpr int kPartSteps = kSteps / kParts;

  static HWY_INLINE auto decode(const F& format, const Word* HWY_RESTRICT words, int round,
                                int part, int v) {
    if constexpr (DecodesRounds<F>) {
      return format.decode(words + v * kLanes, round, part);
    } else {
      const int word = round * (kParts / F::kParts) + part / F::kParts;
      return format.decode(hn::Load(df, words + word * kPanel + v * kLanes), part % F::kParts);
    }
  }

  /// The share of a brick's prefetching that goes with that.
  static HWY_INLINE void prefetch(const Word* upcoming, int round, int part, int v) {
    constexpr std::int64_t kLine = 64 / sizeof(Word);
    constexpr std::int64_t kRoundWords = kBrickWords<F> / kCount;
    constexpr std::int64_t kLines = ceil_div(kRoundWords, kLine);
    constexpr int kShares = kParts * kPanelVectors;
    const int share = part * kPanelVectors + v;
    ANYBIT_UNROLL(4)
    for (std::int64_t line = share * kLines / kShares; line < (share + 1) * kLines / kShares;
         ++line)
      prefetch_here(upcoming + round * kRoundWords + line * kLine);
  }
};

/// sums[kRows][kPanelVectors] += the steps of one round.
template <int kRows, bool kPrefetch, Format F, class Sums>
HWY_INLINE void multiply_round(const F& format, const Word* HWY_RESTRICT words,
                               const Word* upcoming, const ChunkOf<F>* HWY_RESTRICT x, int round,
                               Sums& sums) {
  using R = typename F::Arithmetic;
  ANYBIT_UNROLL(8)
  for (int part = 0; part < Rounds<F>::kParts; ++part) {
    const int first_step = round * Rounds<F>::kSteps + part * Rounds<F>::kPartSteps;
    ANYBIT_UNROLL(4)
    for (int v = 0; v < kPanelVectors; ++v) {
      if constexpr (kPrefetch) Rounds<F>::prefetch(upcoming, round, part, v);
      auto operands = Rounds<F>::decode(format, words, round, part, v);
      if constexpr (kRows > 1) keep_in_register(operands[0]);
      ANYBIT_UNROLL(24)
      for (int i = 0; i < Rounds<F>::kPartSteps * kRows; ++i) {
        const int step = i / kRows;
        const int row = i % kRows;
        sums[row][v] = R::step(operands[static_cast<std::size_t>(step)], x[row], first_step + step,
                               sums[row][v]);
      }
    }
  }
}

/// The same for decoded words and more rows than vectors. It goes row by row, so that the registers
/// hold a step's weights and not its elements of x: with those, AVX-512 runs out of them.
template <int kRows, Format F, class Sums>
HWY_INLINE void multiply_tall_round(const Word* HWY_RESTRICT words,
                                    const ChunkOf<F>* HWY_RESTRICT x, int round, Sums& sums) {
  ANYBIT_UNROLL(8)
  for (int step = 0; step < Rounds<F>::kSteps; ++step) {
    ANYBIT_UNROLL(24)
    for (int i = 0; i < kRows * kPanelVectors; ++i) {
      const int row = i / kPanelVectors;
      const int v = i % kPanelVectors;
      sums[row][v] = F::Arithmetic::step(Rounds<F>::decode(F(), words, round, step, v)[0], x[row],
                                         round * Rounds<F>::kSteps + step, sums[row][v]);
    }
  }
}

/// totals[kRows][kPanel] += x[kRows] · one brick. The weights that share a row of scales are summed
/// in registers; then that sum is scaled and added to the total. `cuts` is the scales'
/// own, given apart so that the usual 0 can be a constant.
template <int kRows, bool kPrefetch, Format F>
HWY_INLINE void multiply_tile(const F& format, const Word* HWY_RESTRICT words, const Word* upcoming,
                              const Scales& scales, int cuts, const ChunkOf<F>* HWY_RESTRICT x,
                              Word* HWY_RESTRICT totals) {
  using R = typename F::Arithmetic;
  constexpr int kSums = kRows * kPanelVectors;
  constexpr bool kInPairs = kRows % 2 == 0 && requires { &R::pair_steps; };
  const int groups = 1 << cuts;
  const int rounds = Rounds<F>::kCount >> cuts;
  // Where there is room, the totals stay in registers from one group to the next.
  constexpr bool kKeeps = WithGroups<R> && kSums <= (kHas32Registers ? 12 : 4);
  Floats kept[kKeeps ? kSums : 1];
  HWY_UNROLL(12)
  for (int i = 0; kKeeps && i < kSums; ++i) kept[i] = hn::Load(df, totals + i * kLanes);
  HWY_UNROLL(1)
  for (int group = 0, round = 0; group < groups; ++group) {
    typename R::Sum sums[kRows][kPanelVectors];
    HWY_UNROLL(24)
    for (int i = 0; i < kSums; ++i)
      sums[i / kPanelVectors][i % kPanelVectors] = R::start(x[i / kPanelVectors], group);

    if constexpr (kInPairs) R::swap_halves(sums);
    const int end = round + rounds;
    if (round >= end) __builtin_unreachable();  // Spares a second way to `finish`.
    // Outside the loop, the compiler sees that the first step need not add.
    if constexpr (requires { R::kStartsAtZero; })
      multiply_round<kRows, kPrefetch>(format, words, upcoming, x, round++, sums);
    HWY_UNROLL(1)
    for (; round < end; ++round) {
      if constexpr (kInPairs) {
        R::multiply_round(words, x, round, sums);
      } else if constexpr (kLanes == 16 && kRows > kPanelVectors) {
        multiply_tall_round<kRows, F>(words, x, round, sums);
      } else {
        multiply_round<kRows, kPrefetch>(format, words, upcoming, x, round, sums);
      }
    }
    if constexpr (kInPairs) R::swap_halves(sums);

    const auto finish = [&](auto... offsets) HWY_ATTR __attribute__((always_inline)) {
      HWY_UNROLL(24)
      for (int i = 0; i < kSums; ++i) {
        const int row = i / kPanelVectors;
        const int v = i % kPanelVectors;
        const std::int64_t place = group * kPanel + v * kLanes;
        const Floats total = R::finish(sums[row][v], hn::Load(df, scales.scales + place),
                                       hn::Load(df, offsets + place)..., x[row], group,
                                       kKeeps ? kept[i] : hn::Load(df, totals + i * kLanes));
        if constexpr (kKeeps) {
          kept[i] = total;
        } else {
          hn::Store(total, df, totals + i * kLanes);
        }
      }
    };
    if constexpr (WithOffsets<R>) {
      if (scales.offsets != nullptr) {
        finish(scales.offsets);
        continue;
      }
    }
    finish();
  }
  HWY_UNROLL(12)
  for (int i = 0; kKeeps && i < kSums; ++i) hn::Store(kept[i], df, totals + i * kLanes);
}

/// A tile that decodes for itself needs registers for that too.
inline constexpr int kRowsOfTileInPlace = kHas32Registers ? 4 : 2;

/// Any number of rows times one brick: full tiles, then ever smaller ones.
template <int kRows, bool kPrefetch, Format F>
HWY_NOINLINE void multiply_rows(const F& format, const Word* words, const Word* upcoming,
                                const Scales& given, const ChunkOf<F>* x, std::int64_t rows,
                                Word* totals) {
  const Scales scales = given;  // A copy cannot be changed by a store.
  const auto tiles = [&](int cuts) HWY_ATTR __attribute__((always_inline)) {
    for (; rows >= kRows; rows -= kRows, x += kRows, totals += kRows * kPanel)
      multiply_tile<kRows, kPrefetch>(format, words, upcoming, scales, cuts, x, totals);
  };
  constexpr bool kIsHot = kRows >= (kPrefetch ? kRowsOfTileInPlace : F::Arithmetic::kTileRows);
  if (kIsHot && scales.cuts() == 0) {
    tiles(0);
  } else {
    tiles(scales.cuts());
  }
  if constexpr (kRows > 1) {
    constexpr int kFewer = kRows - (kRows > 3 ? 2 : 1);
    if (rows > 0) multiply_rows<kFewer, kPrefetch>(format, words, upcoming, given, x, rows, totals);
  }
}

/// Writes a brick's words in the format `Decoded`.
template <Format F>
HWY_NOINLINE void expand_brick(const F& format, const Word* HWY_RESTRICT words,
                               const Word* upcoming, Word* HWY_RESTRICT out) {
  HWY_UNROLL(1)
  for (int round = 0; round < Rounds<F>::kCount; ++round, out += Rounds<F>::kSteps * kPanel) {
    ANYBIT_UNROLL(16)
    for (int i = 0; i < Rounds<F>::kParts * kPanelVectors; ++i) {
      const int part = i / kPanelVectors;
      const int v = i % kPanelVectors;
      Rounds<F>::prefetch(upcoming, round, part, v);
      auto operands = Rounds<F>::decode(format, words, round, part, v);
      Word* to = out + part * std::ssize(operands) * kPanel + v * kLanes;
      ANYBIT_UNROLL(8)
      for (std::size_t step = 0; step < operands.size(); ++step, to += kPanel)
        hn::Store(hn::BitCast(df, operands[step]), df, to);
    }
  }
}

/// One row times the bricks from `brick` to `end`. It makes no calls, so the format stays in
/// registers. It takes one brick at a time: two side by side are two streams of loads, which cost
/// Zen 4 a third of its memory's speed.
template <Format F>
HWY_NOINLINE void multiply_run(const F& format, const Word* words, const Word* upcoming,
                               const Scales& given, const ChunkOf<F>* x, std::int64_t brick,
                               std::int64_t end, Word* totals) {
  const Scales scales = given;
  const auto bricks = [&](int cuts) HWY_ATTR __attribute__((always_inline)) {
    for (; brick < end; ++brick, ++x, words += kBrickWords<F>, upcoming += kBrickWords<F>)
      multiply_tile<1, true>(format, words, upcoming, scales.of_brick(brick), cuts, x, totals);
  };
  !F::kHasScales || (DecodesWords<F> && scales.cuts() == 0) ? bricks(0) : bricks(scales.cuts());
}

/// Several rows times one brick that is decoded.
template <Route R>
HWY_INLINE void multiply_decoded(const Word* words, const Scales& scales,
                                 const typename R::Chunk* x, std::int64_t rows, Word* totals) {
  std::int64_t done = 0;
#if ANYBIT_NEON
  if constexpr (kMultipliesBytes<R>) {
    if (rows >= 4 && has_matrix_products()) {
      HWY_ALIGN Word paired[kBrickWords<Decoded<R>>];
      InPairs<R>::pair_steps(words, paired);
      done = rows & -2;
      multiply_rows<R::kTileRows, false>(Decoded<InPairs<R>>(), paired, nullptr, scales, x, done,
                                         totals);
    }
  }
#endif
  multiply_rows<R::kTileRows, false>(Decoded<R>(), words, nullptr, scales, x + done, rows - done,
                                     totals + done * kPanel);
}

/// Several rows times one brick.
template <Format F>
HWY_INLINE void multiply_brick(const F& format, const Word* words, const Word* upcoming,
                               const Scales& scales, const ChunkOf<F>* x, std::int64_t rows,
                               Word* totals) {
  using R = typename F::Arithmetic;
  if constexpr (F::kWords == R::kSteps) {  // There is nothing to decode.
    for (std::int64_t i = 0; upcoming != words && i < kBrickWords<F>; i += 16)
      prefetch_here(upcoming + i);
    multiply_decoded<R>(words, scales, x, rows, totals);
  } else if (rows > F::kRowsInPlace) {
    HWY_ALIGN Word expanded[kBrickWords<Decoded<R>>];
    expand_brick(format, words, upcoming, expanded);
    multiply_decoded<R>(expanded, scales, x, rows, totals);
  } else if constexpr (F::kRowsInPlace > 1) {
    multiply_rows<kRowsOfTileInPlace, true>(format, words, upcoming, scales, x, rows, totals);
  }
}

/// One task, into totals[rows][kPanel].
template <Format F>
HWY_NOINLINE void multiply_panel(const F& format, BrickSource source, const Task& task,
                                 const std::byte* prepared, Word* totals) {
  const std::int64_t rows = task.rows;
  const ChunkOf<F>* x = reinterpret_cast<const ChunkOf<F>*>(prepared) + task.first_chunk;
  std::fill_n(totals, rows * kPanel, Word{});
  for (std::int64_t brick = task.first_brick; brick < task.bricks;) {
    const BrickRun run = source(brick);
    const std::int64_t count = std::min(run.count, task.bricks - brick);
    const Word* upcoming = run.ahead();
    if (rows == 1) {
      multiply_run(format, run.words, upcoming, run.scales, x, brick, brick + count, totals);
    } else {
      for (std::int64_t i = 0; i < count; ++i) {
        multiply_brick(format, run.words + i * kBrickWords<F>, upcoming + i * kBrickWords<F>,
                       run.scales.of_brick(brick + i), x + i * rows, rows, totals);
      }
    }
    brick += count;
    x += count * rows;
  }
}

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
