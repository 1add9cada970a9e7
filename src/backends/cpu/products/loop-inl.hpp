// The loop of a matrix product, for any format. layout-inl.hpp explains the words. From the outside
// in, its steps are:
//
//   share_out        cuts the product into tasks, each one panel times one *slab* of rows of x
//   prepare_rows     turns x into the route's chunks, once for all panels
//   multiply_panel   one task: walks down the panel, with its totals in the first-level cache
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

#include "anybit/core/parallel.hpp"
#include "backends/cpu/kernel_table.hpp"
#include "backends/cpu/products/byte_routes-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybit::cpu::HWY_NAMESPACE {

/// The most rows of a task: 32 KiB of totals.
inline constexpr std::int64_t kSlabRows = 8192 / kPanel;
/// Rows of x that are prepared at a time, which bounds the scratch memory.
inline constexpr std::int64_t kPreparedRows = 512;

/// One panel times one slab.
struct Task {
  std::int64_t panel;
  std::int64_t first_row;
  std::int64_t rows;
  /// Where it ends: how many bricks a panel has.
  std::int64_t bricks;
  /// Where the slab begins among the prepared chunks. It is laid out as [brick][row].
  std::int64_t first_chunk;
  /// The bricks before this one are left out, and have no chunks.
  std::int64_t first_brick = 0;
};

/// Packed bricks that lie one after the other, all of one span.
struct BrickRun {
  const Word* words;
  /// As many bytes of weights that will be needed soon, or null. They are prefetched bit by bit
  /// during the arithmetic, since a burst of prefetches stalls like a burst of loads.
  const void* upcoming;
  /// At least 1. It may reach past the task's end.
  std::int64_t count = 1;
  Scales scales = {};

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
  constexpr bool kIsHot = kRows >= (kPrefetch ? 4 : F::Arithmetic::kTileRows);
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
    multiply_rows<4, true>(format, words, upcoming, scales, x, rows, totals);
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

/// The scratch memory that the chunks of an x of this shape take.
inline std::size_t prepared_bytes(const Shape& x, std::size_t chunk_bytes) {
  const std::int64_t chunks =
      std::min(x.rows(), kPreparedRows) * ceil_div(x.columns(), kBrickDepth);
  return static_cast<std::size_t>(chunks) * chunk_bytes;
}

/// The rows of x that are prepared together, and how they are cut.
struct Slabs {
  std::int64_t first_row;
  std::int64_t rows;
  std::int64_t slab_rows = kSlabRows;

  std::int64_t count() const { return ceil_div(rows, slab_rows); }
  /// Each slab decodes the weights again. So they get thinner for an even load only while that is
  /// cheap, and beyond that only for threads that would have no task at all.
  void cut_for(std::int64_t panels, std::int64_t threads) {
    while (slab_rows > 16 && count() * panels < 4 * threads) slab_rows /= 2;
    while (slab_rows > 4 && count() * panels < threads) slab_rows /= 2;
  }
};

/// Calls `body(row, first, stride)` for each row, on all threads. The row's chunks are number
/// `first`, `first + stride`, and so on: they are laid out as [slab][brick][row].
HWY_NOINLINE inline void prepare_rows(
    const Slabs& slabs, std::int64_t depth,
    FunctionRef<void(std::int64_t row, std::int64_t first, std::int64_t stride)> body) {
  const std::int64_t bricks = ceil_div(depth, kBrickDepth);
  parallel_for(slabs.rows, 2 * grain_for(2 * depth), [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t row = begin; row < end; ++row) {
      const std::int64_t slab = row / slabs.slab_rows * slabs.slab_rows;
      body(slabs.first_row + row, slab * bricks + (row - slab),
           std::min(slabs.slab_rows, slabs.rows - slab));
    }
  });
}

/// Turns `count` elements of a row into chunks that are `stride` apart. The last is padded.
template <Route R, class T>
HWY_NOINLINE void prepare_chunks(const T* x, std::int64_t count, Grouping grouping,
                                 typename R::Chunk* out, std::int64_t stride) {
  for (; count > 0; count -= kBrickDepth, x += kBrickDepth, out += stride) {
    T padded[kBrickDepth];
    if (count < kBrickDepth) std::fill(std::copy_n(x, count, padded), padded + kBrickDepth, T{});
    R::prepare(count < kBrickDepth ? padded : x, grouping, *out);
  }
}

/// Runs x[rows, depth] times `panels` panels. `prepare(slabs)` writes the chunks, and
/// `work(task, totals)` does a task, with room for [kSlabRows][kPanel] totals.
HWY_NOINLINE inline void share_out(const Shape& x, std::int64_t panels,
                                   FunctionRef<void(const Slabs&)> prepare,
                                   FunctionRef<void(const Task&, Word*)> work) {
  const std::int64_t bricks = ceil_div(x.columns(), kBrickDepth);
  for (std::int64_t first = 0; first < x.rows(); first += kPreparedRows) {
    const std::int64_t rows = std::min(kPreparedRows, x.rows() - first);
    Slabs slabs{first, rows};
    slabs.cut_for(panels, get_num_threads());
    prepare(slabs);
    const auto tasks = [&](std::int64_t begin, std::int64_t end) HWY_ATTR {
      HWY_ALIGN Word totals[kSlabRows * kPanel];
      for (std::int64_t task = begin; task < end; ++task) {
        const std::int64_t slab = task / panels * slabs.slab_rows;
        work({task % panels, first + slab, std::min(slabs.slab_rows, rows - slab), bricks,
              slab * bricks},
             totals);
      }
    };
    const std::int64_t cost = std::min(rows, slabs.slab_rows) * bricks * kBrickDepth * kPanel / 4;
    parallel_for(slabs.count() * panels, grain_for(cost), tasks);
  }
}

/// totals += the task's part of `bias`, which is zero if it is undefined.
HWY_NOINLINE inline void add_bias(const Task& task, const Tensor& bias, Word* totals) {
  HWY_ALIGN float offsets[kPanel] = {};
  const std::int64_t column = task.panel * kPanel;
  if (bias.defined()) read_floats(bias, column, std::min(kPanel, bias.size() - column), offsets);
  for (std::int64_t i = 0; i < task.rows * kPanel; i += kLanes)
    hn::Store(hn::Add(hn::Load(df, totals + i), hn::Load(df, offsets + i % kPanel)), df,
              totals + i);
}

/// The task's part of `out` = totals, plus that of `residual` if it is defined.
HWY_NOINLINE inline void store_totals(const Task& task, const Word* totals, const Tensor& residual,
                                      const Tensor& out) {
  const std::int64_t width = out.shape().columns();
  const std::int64_t count = std::min(kPanel, width - task.panel * kPanel);
  const auto add = [](Floats a, Floats b) HWY_ATTR { return hn::Add(a, b); };
  visit_floating(out.dtype(), [&]<class T>(T) HWY_ATTR {
    for (std::int64_t row = 0; row < task.rows; ++row, totals += kPanel) {
      const std::int64_t place = (task.first_row + row) * width + task.panel * kPanel;
      if (std::is_same_v<T, float> && residual.defined()) {
        map_range(0, count, out.data<float>() + place, add, totals, residual.data<float>() + place);
      } else {
        convert_floats(totals, count, out.data<T>() + place);
      }
    }
  });
}

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
