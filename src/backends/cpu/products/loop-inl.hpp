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
#include "backends/cpu/products/formats-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybit::cpu::HWY_NAMESPACE {

/// Rows per task: 32 KiB of totals.
inline constexpr std::int64_t kSlabRows = 8192 / kPanel;
/// Rows of x that are prepared at a time, which bounds the scratch memory.
inline constexpr std::int64_t kPreparedRows = 512;

/// One panel times one slab.
struct Task {
  std::int64_t panel;
  std::int64_t first_row;
  std::int64_t rows;
  /// How many bricks a panel has.
  std::int64_t bricks;
  /// Where the slab begins among the prepared chunks. It is laid out as [brick][row].
  std::int64_t first_chunk;
};

/// Packed bricks that lie one after the other.
struct BrickRun {
  const Word* words;
  /// As many bytes of weights that will be needed soon, or null. They are prefetched bit by bit
  /// during the arithmetic, since a burst of prefetches stalls like a burst of loads.
  const void* upcoming;
  /// At least 1. It may reach past the panel's end.
  std::int64_t count = 1;
};

/// Gives the task's bricks from number `brick` on: either those packed in advance, or in `buffer`,
/// which has room for kPackedTogether. They are asked for in order, with the same buffer.
using BrickSource = FunctionRef<BrickRun(std::int64_t brick, Word* buffer)>;

/// The rows of scales that follow a brick's words: 1, 2 or 4.
template <int kScaleRows>
struct Scales {
  const float* first;
};

/// The scales of a brick that has none.
alignas(64) inline constexpr std::array<float, kPanel> kOnes = [] {
  std::array<float, kPanel> ones{};
  ones.fill(1);
  return ones;
}();

/// The share of the prefetching that goes with one row of a brick.
HWY_INLINE void prefetch_row(const Word* upcoming, std::int64_t row) {
  ANYBIT_UNROLL(4)
  for (std::int64_t i = 0; i < kPanel; i += 16) prefetch_here(upcoming + row * kPanel + i);
}

/// Finds a brick's scales. It prefetches as many rows, and moves `upcoming` past them.
template <int kScaleRows, Format F>
HWY_INLINE Scales<std::max(kScaleRows, 1)> take_scales(const Word* words, const Word*& upcoming) {
  for (int row = 0; row < kScaleRows; ++row, upcoming += kPanel) prefetch_row(upcoming, 0);
  return {kScaleRows == 0 ? kOnes.data() : words + F::kWords * kPanel};
}

/// The loop over a brick is unrolled by so many steps, which are called a round.
inline constexpr int kRoundSteps = 8;

/// sums[kRows][kPanelVectors] += the steps of one round.
template <int kRows, bool kPrefetch, Format F, class Sums>
HWY_INLINE void multiply_round(const F& format, const Word* HWY_RESTRICT words,
                               const Word* upcoming, const ChunkOf<F>* HWY_RESTRICT x, int round,
                               Sums& sums) {
  using R = typename F::Arithmetic;
  constexpr int kStepsPerPart = R::kSteps / F::kWords / F::kParts;
  constexpr int kPartsPerRound = kRoundSteps / kStepsPerPart;
  ANYBIT_UNROLL(8)
  for (int part = 0; part < kPartsPerRound; ++part) {
    const int word = round * (kPartsPerRound / F::kParts) + part / F::kParts;
    const int first_step = round * kRoundSteps + part * kStepsPerPart;
    if (kPrefetch && part % F::kParts == 0) prefetch_row(upcoming, word);
    ANYBIT_UNROLL(4)
    for (int v = 0; v < kPanelVectors; ++v) {
      auto operands =
          format.decode(hn::Load(df, words + word * kPanel + v * kLanes), part % F::kParts);
      if constexpr (kRows > 1) keep_in_register(operands[0]);
      ANYBIT_UNROLL(24)
      for (int i = 0; i < kStepsPerPart * kRows; ++i) {
        const int step = i / kRows;
        const int row = i % kRows;
        sums[row][v] = R::step(operands[static_cast<std::size_t>(step)], x[row], first_step + step,
                               sums[row][v]);
      }
    }
  }
}

/// totals[kRows][kPanel] += x[kRows] · one brick. The weights that share a row of scales are summed
/// in registers; then that sum is scaled and added to the total.
template <int kRows, bool kPrefetch, Format F, int kScaleRows>
HWY_INLINE void multiply_tile(const F& format, const Word* HWY_RESTRICT words, const Word* upcoming,
                              Scales<kScaleRows> scales, const ChunkOf<F>* HWY_RESTRICT x,
                              Word* HWY_RESTRICT totals) {
  using R = typename F::Arithmetic;
  constexpr int kRounds = R::kSteps / kRoundSteps;
  constexpr int kSums = kRows * kPanelVectors;
  int rounds = kRounds;
  // Hides the count: GCC would unroll so short a loop regardless, and run out of registers.
  if constexpr (kScaleRows > 1) asm("" : "+r"(rounds));
  HWY_UNROLL(1)
  for (int round = 0; round < rounds; scales.first += kPanel) {
    typename R::Sum sums[kRows][kPanelVectors];
    HWY_UNROLL(24)
    for (int i = 0; i < kSums; ++i) sums[i / kPanelVectors][i % kPanelVectors] = R::zero();

    HWY_UNROLL(1)
    for (const int end = round + kRounds / kScaleRows; round < end; ++round)
      multiply_round<kRows, kPrefetch>(format, words, upcoming, x, round, sums);

    HWY_UNROLL(24)
    for (int i = 0; i < kSums; ++i) {
      const int row = i / kPanelVectors;
      const int v = i % kPanelVectors;
      const Floats scale = hn::Load(df, scales.first + v * kLanes);
      Word* total = totals + row * kPanel + v * kLanes;
      hn::Store(R::finish(sums[row][v], scale, x[row], hn::Load(df, total)), df, total);
    }
  }
}

/// Any number of rows times one brick: full tiles, then ever smaller ones.
template <int kRows, bool kPrefetch, Format F, int kScaleRows>
HWY_NOINLINE void multiply_rows(const F& format, const Word* words, const Word* upcoming,
                                Scales<kScaleRows> scales, const ChunkOf<F>* x, std::int64_t rows,
                                Word* totals) {
  for (; rows >= kRows; rows -= kRows, x += kRows, totals += kRows * kPanel)
    multiply_tile<kRows, kPrefetch>(format, words, upcoming, scales, x, totals);
  if constexpr (kRows > 1) {
    constexpr int kFewer = kRows - (kRows > 3 ? 2 : 1);
    if (rows > 0)
      multiply_rows<kFewer, kPrefetch>(format, words, upcoming, scales, x, rows, totals);
  }
}

/// Writes a brick's words in the format `Decoded`.
template <Format F>
HWY_INLINE void expand_brick(const F& format, const Word* HWY_RESTRICT words, const Word* upcoming,
                             Word* HWY_RESTRICT out) {
  constexpr std::int64_t kStepsPerWord = F::Arithmetic::kSteps / F::kWords;
  for (int word = 0; word < F::kWords; ++word, words += kPanel, out += kStepsPerWord * kPanel) {
    prefetch_row(upcoming, word);
    ANYBIT_UNROLL(8)
    for (int i = 0; i < kPanelVectors * F::kParts; ++i) {
      const int v = i / F::kParts;
      const int part = i % F::kParts;
      auto operands = format.decode(hn::Load(df, words + v * kLanes), part);
      Word* to = out + part * std::ssize(operands) * kPanel + v * kLanes;
      ANYBIT_UNROLL(4)
      for (std::size_t step = 0; step < operands.size(); ++step, to += kPanel)
        hn::Store(hn::BitCast(df, operands[step]), df, to);
    }
  }
}

/// One row times `count` bricks. It makes no calls, so the format stays in registers. It takes one
/// brick at a time: two side by side are two streams of loads, which cost Zen 4 a third of its
/// memory's speed.
template <int kScaleRows, Format F>
HWY_NOINLINE void multiply_run(const F& format, const Word* words, const Word* upcoming,
                               const ChunkOf<F>* x, std::int64_t count, Word* totals) {
  constexpr std::int64_t kStride = brick_words<F>(kScaleRows);
  for (; count > 0; --count, ++x, words += kStride, upcoming += F::kWords * kPanel) {
    const auto scales = take_scales<kScaleRows, F>(words, upcoming);
    multiply_tile<1, true>(format, words, upcoming, scales, x, totals);
  }
}

/// One task, into totals[rows][kPanel].
template <int kScaleRows, Format F>
HWY_NOINLINE void multiply_panel(const F& format, BrickSource source, const Task& task,
                                 const std::byte* prepared, Word* totals) {
  using R = typename F::Arithmetic;
  HWY_ALIGN Word buffer[kPackedTogether<F> * brick_words<F>(kScaleRows)];
  HWY_ALIGN Word expanded[brick_words<Decoded<R>>(0)];
  const std::int64_t rows = task.rows;
  const ChunkOf<F>* x = reinterpret_cast<const ChunkOf<F>*>(prepared) + task.first_chunk;
  std::fill_n(totals, rows * kPanel, Word{});
  for (std::int64_t brick = 0, taken = 1; brick < task.bricks; brick += taken, x += taken * rows) {
    const BrickRun run = source(brick, buffer);
    const Word* upcoming =
        run.upcoming != nullptr ? static_cast<const Word*>(run.upcoming) : run.words;
    if (rows == 1) {
      taken = std::min(run.count, task.bricks - brick);
      multiply_run<kScaleRows>(format, run.words, upcoming, x, taken, totals);
      continue;
    }
    const auto scales = take_scales<kScaleRows, F>(run.words, upcoming);
    if constexpr (F::kWords == R::kSteps) {  // There is nothing to decode.
      for (int word = 0; run.upcoming != nullptr && word < F::kWords; ++word)
        prefetch_row(upcoming, word);
      multiply_rows<R::kTileRows, false>(Decoded<R>(), run.words, nullptr, scales, x, rows, totals);
    } else if (rows > F::kRowsInPlace) {
      expand_brick(format, run.words, upcoming, expanded);
      multiply_rows<R::kTileRows, false>(Decoded<R>(), expanded, nullptr, scales, x, rows, totals);
    } else if constexpr (F::kRowsInPlace > 1) {
      multiply_rows<4, true>(format, run.words, upcoming, scales, x, rows, totals);
    }
  }
}

/// The same, with the number of rows of scales made a constant.
template <Format F, int kScaleRows = F::kMostScaleRows>
HWY_INLINE void multiply_panel(const F& format, int scale_rows, BrickSource source,
                               const Task& task, const std::byte* prepared, Word* totals) {
  if constexpr (kScaleRows > 1) {
    if (scale_rows < kScaleRows)
      return multiply_panel<F, kScaleRows / 2>(format, scale_rows, source, task, prepared, totals);
  }
  multiply_panel<kScaleRows>(format, source, task, prepared, totals);
}

/// The scratch memory that the chunks of an x of this shape take.
inline std::size_t prepared_bytes(const Shape& x, std::size_t chunk_bytes) {
  const std::int64_t chunks =
      std::min(x.rows(), kPreparedRows) * ceil_div(x.columns(), kBrickDepth);
  return static_cast<std::size_t>(chunks) * chunk_bytes;
}

/// Calls `body(row, first, stride)` for each of `rows` rows, on all threads. The row's chunks are
/// number `first`, `first + stride`, and so on: they are laid out as [slab][brick][row].
HWY_NOINLINE inline void prepare_rows(
    std::int64_t rows, std::int64_t depth,
    FunctionRef<void(std::int64_t row, std::int64_t first, std::int64_t stride)> body) {
  const std::int64_t bricks = ceil_div(depth, kBrickDepth);
  parallel_for(rows, 2 * grain_for(2 * depth), [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t row = begin; row < end; ++row) {
      const std::int64_t slab = row / kSlabRows * kSlabRows;
      body(row, slab * bricks + (row - slab), std::min(kSlabRows, rows - slab));
    }
  });
}

/// Turns `count` elements of a row into chunks that are `stride` apart. The last is padded.
template <Route R, class T>
HWY_NOINLINE void prepare_chunks(const T* x, std::int64_t count, typename R::Chunk* out,
                                 std::int64_t stride) {
  for (; count > 0; count -= kBrickDepth, x += kBrickDepth, out += stride) {
    T padded[kBrickDepth];
    if (count < kBrickDepth) std::fill(std::copy_n(x, count, padded), padded + kBrickDepth, T{});
    R::prepare(count < kBrickDepth ? padded : x, *out);
  }
}

/// Runs x[rows, depth] times `panels` panels. `prepare(first_row, rows)` writes the chunks, and
/// `work(task, totals)` does a task, with room for [kSlabRows][kPanel] totals.
HWY_NOINLINE inline void share_out(const Shape& x, std::int64_t panels,
                                   FunctionRef<void(std::int64_t, std::int64_t)> prepare,
                                   FunctionRef<void(const Task&, Word*)> work) {
  const std::int64_t bricks = ceil_div(x.columns(), kBrickDepth);
  for (std::int64_t first = 0; first < x.rows(); first += kPreparedRows) {
    const std::int64_t rows = std::min(kPreparedRows, x.rows() - first);
    prepare(first, rows);
    const auto tasks = [&](std::int64_t begin, std::int64_t end) HWY_ATTR {
      HWY_ALIGN Word totals[kSlabRows * kPanel];
      for (std::int64_t task = begin; task < end; ++task) {
        const std::int64_t slab = task / panels * kSlabRows;
        work({task % panels, first + slab, std::min(kSlabRows, rows - slab), bricks, slab * bricks},
             totals);
      }
    };
    const std::int64_t cost = rows * bricks * kBrickDepth * kPanel / 4;
    parallel_for(ceil_div(rows, kSlabRows) * panels, grain_for(cost), tasks);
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
