// The loops of a matrix product, for any format.
//
// A task is one panel times a slab of rows. It walks down the panel group by group, and keeps its
// running totals in the first-level cache. One row decodes the weights in registers; more rows
// decode each group once and then run register tiles over it. Both do the same arithmetic on each
// output, so a row gets the same bits alone as in a batch, on any number of threads.
#if defined(ANYBIT_CPU_PRODUCT_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ANYBIT_CPU_PRODUCT_INL
#undef ANYBIT_CPU_PRODUCT_INL
#else
#define ANYBIT_CPU_PRODUCT_INL
#endif

#include <algorithm>

#include "anybit/core/parallel.hpp"
#include "backends/cpu/kernel_table.hpp"
#include "backends/cpu/product_formats-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybit::cpu::HWY_NAMESPACE {

struct Group {
  const Word* words;
  /// As many bytes of weights that will be needed soon, or null. They are prefetched bit by bit
  /// during the arithmetic, since a burst of prefetches stalls like a burst of loads.
  const void* upcoming;
  /// How many groups lie side by side from `words` on, if the panel has that many left.
  std::int64_t adjacent = 1;
};

/// Gives the words of (panel, group): either those packed in advance, or in `buffer`, which has
/// room for kPackedTogether. A panel's groups are asked for in order, with the same buffer, but
/// those that were given as adjacent may be skipped.
using GroupSource = FunctionRef<Group(std::int64_t panel, std::int64_t group, Word* buffer)>;
/// Takes a task's totals, [rows][kPanel], which belong at `row` and `column` of the output.
using RowSink =
    FunctionRef<void(std::int64_t row, std::int64_t rows, std::int64_t column, Word* totals)>;

/// Rows per task: 32 KiB of totals.
inline constexpr std::int64_t kSlabRows = 8192 / kPanel;
/// Rows of x that are prepared at a time, which bounds the scratch memory.
inline constexpr std::int64_t kBatchRows = 512;

template <class Route>
std::size_t product_scratch_bytes(const Shape& x) {
  const std::int64_t row_groups = std::min(x.rows(), kBatchRows) * ceil_div(x.columns(), kGroup);
  return static_cast<std::size_t>(row_groups) * sizeof(typename Route::Row);
}

template <class Format>
HWY_INLINE const float* scales_of(const Word* group) {
  return Format::kScaled ? group + Format::kWords * kPanel : nullptr;
}

/// The share of the prefetching that goes with one word of each column.
HWY_INLINE void prefetch_for(const Word* upcoming, std::int64_t word) {
  HWY_UNROLL(4)
  for (std::int64_t i = 0; i < kPanel; i += 16) prefetch_here(upcoming + word * kPanel + i);
}

/// totals[kRows][kPanel] += x[kRows] · one group. `scales` is null for a format that has none.
template <int kRows, bool kPrefetch, class Format>
HWY_INLINE void multiply_tile(const Format& format, const Word* HWY_RESTRICT words,
                              const Word* upcoming, const float* HWY_RESTRICT scales,
                              const typename Format::Route::Row* HWY_RESTRICT x,
                              Word* HWY_RESTRICT totals) {
  using Route = typename Format::Route;
  constexpr int kStepsPerPart = Route::kSteps / Format::kWords / Format::kParts;
  constexpr int kPartsUnrolled = 8 / kStepsPerPart;
  constexpr int kSums = kRows * kPanelVectors;
  typename Route::Sum sums[kRows][kPanelVectors];
  HWY_UNROLL(24)
  for (int i = 0; i < kSums; ++i) sums[i / kPanelVectors][i % kPanelVectors] = Route::zero();

  HWY_UNROLL(1)
  for (int first = 0; first < Route::kSteps / 8; ++first) {
    HWY_UNROLL(8)
    for (int part = 0; part < kPartsUnrolled; ++part) {
      const int word = first * (kPartsUnrolled / Format::kParts) + part / Format::kParts;
      if (kPrefetch && part % Format::kParts == 0) prefetch_for(upcoming, word);
      HWY_UNROLL(4)
      for (int v = 0; v < kPanelVectors; ++v) {
        auto operands =
            format.decode(hn::Load(df, words + word * kPanel + v * kLanes), part % Format::kParts);
        if constexpr (kRows > 1) keep_in_register(operands[0]);
        HWY_UNROLL(24)
        for (int i = 0; i < kStepsPerPart * kRows; ++i) {
          const int step = i / kRows;
          const int row = i % kRows;
          sums[row][v] = Route::step(operands[static_cast<std::size_t>(step)], x[row],
                                     first * 8 + part * kStepsPerPart + step, sums[row][v]);
        }
      }
    }
  }

  HWY_UNROLL(24)
  for (int i = 0; i < kSums; ++i) {
    const int row = i / kPanelVectors;
    const int v = i % kPanelVectors;
    const Floats scale = scales != nullptr ? hn::Load(df, scales + v * kLanes) : splat(1);
    Word* total = totals + row * kPanel + v * kLanes;
    hn::Store(Route::finish(sums[row][v], scale, x[row], hn::Load(df, total)), df, total);
  }
}

/// Any number of rows times one group: whole tiles, then ever smaller ones.
template <int kRows, bool kPrefetch, class Format>
HWY_NOINLINE void multiply_rows(const Format& format, const Word* words, const Word* upcoming,
                                const float* scales, const typename Format::Route::Row* x,
                                std::int64_t rows, Word* totals) {
  for (; rows >= kRows; rows -= kRows, x += kRows, totals += kRows * kPanel) {
    multiply_tile<kRows, kPrefetch>(format, words, upcoming, scales, x, totals);
  }
  if constexpr (kRows > 1) {
    if (rows > 0)
      multiply_rows<kRows - (kRows > 3 ? 2 : 1), kPrefetch>(format, words, upcoming, scales, x,
                                                            rows, totals);
  }
}

template <class Format>
HWY_INLINE void expand_group(const Format& format, const Word* HWY_RESTRICT words,
                             const Word* upcoming, Word* HWY_RESTRICT out) {
  constexpr std::int64_t kStepsPerWord = Format::Route::kSteps / Format::kWords;
  for (int word = 0; word < Format::kWords;
       ++word, words += kPanel, out += kStepsPerWord * kPanel) {
    prefetch_for(upcoming, word);
    HWY_UNROLL(8)
    for (int i = 0; i < kPanelVectors * Format::kParts; ++i) {
      const int v = i / Format::kParts;
      const int part = i % Format::kParts;
      auto operands = format.decode(hn::Load(df, words + v * kLanes), part);
      Word* to = out + part * std::ssize(operands) * kPanel + v * kLanes;
      HWY_UNROLL(4)
      for (std::size_t step = 0; step < operands.size(); ++step, to += kPanel) {
        hn::Store(hn::BitCast(df, operands[step]), df, to);
      }
    }
  }
}

/// One row times `count` adjacent groups. It makes no calls, so the format stays in registers.
/// It takes one group at a time: two side by side are two streams of loads, which cost Zen 4 a
/// third of its memory's speed.
template <class Format>
HWY_NOINLINE void multiply_run(const Format& format, const Word* words, const Word* upcoming,
                               const typename Format::Route::Row* x, std::int64_t count,
                               Word* totals) {
  for (; count > 0; --count, ++x, words += kGroupWords<Format>, upcoming += kGroupWords<Format>) {
    if (Format::kScaled) prefetch_for(upcoming, Format::kWords);
    multiply_tile<1, true>(format, words, upcoming, scales_of<Format>(words), x, totals);
  }
}

/// One task. `x` is the slab, as [group][row].
template <class Format>
HWY_NOINLINE void multiply_panel(const Format& format, GroupSource source, std::int64_t panel,
                                 std::int64_t groups, const typename Format::Route::Row* x,
                                 std::int64_t rows, Word* totals) {
  using Route = typename Format::Route;
  HWY_ALIGN Word packed[kPackedTogether<Format> * kGroupWords<Format>];
  HWY_ALIGN Word expanded[kGroupWords<Decoded<Route>>];
  std::fill_n(totals, rows * kPanel, Word{});
  for (std::int64_t group = 0, taken = 1; group < groups; group += taken, x += taken * rows) {
    const auto [words, wanted, adjacent] = source(panel, group, packed);
    const Word* upcoming = wanted != nullptr ? static_cast<const Word*>(wanted) : words;
    if (rows == 1) {
      taken = std::min(adjacent, groups - group);
      multiply_run(format, words, upcoming, x, taken, totals);
      continue;
    }
    const float* scales = scales_of<Format>(words);
    if (Format::kScaled) prefetch_for(upcoming, Format::kWords);
    if constexpr (Format::kWords == Route::kSteps) {
      for (int word = 0; wanted != nullptr && word < Format::kWords; ++word)
        prefetch_for(upcoming, word);
      multiply_rows<Route::kTileRows, false>(Decoded<Route>(), words, nullptr, scales, x, rows,
                                             totals);
    } else if (rows > Format::kRowsInPlace) {
      expand_group(format, words, upcoming, expanded);
      multiply_rows<Route::kTileRows, false>(Decoded<Route>(), expanded, nullptr, scales, x, rows,
                                             totals);
    } else if constexpr (Format::kRowsInPlace > 1) {
      multiply_rows<4, true>(format, words, upcoming, scales, x, rows, totals);
    }
  }
}

/// Converts `rows` rows of x into the route's form, as [slab][group][row].
template <class Route, class T>
HWY_NOINLINE void prepare_rows(const T* x, std::int64_t rows, std::int64_t depth,
                               typename Route::Row* out) {
  const std::int64_t groups = ceil_div(depth, kGroup);
  parallel_for(rows, 2 * grain_for(2 * depth), [&](std::int64_t begin, std::int64_t end) HWY_ATTR {
    for (std::int64_t row = begin; row < end; ++row) {
      const std::int64_t slab_start = row / kSlabRows * kSlabRows;
      const std::int64_t slab_rows = std::min(kSlabRows, rows - slab_start);
      auto* to = out + slab_start * groups + (row - slab_start);
      for (std::int64_t k = 0; k < depth; k += kGroup, to += slab_rows) {
        const T* from = x + row * depth + k;
        T padded[kGroup];
        if (k + kGroup > depth) {
          std::fill(std::copy_n(from, depth - k, padded), padded + kGroup, T{});
          from = padded;
        }
        Route::prepare(from, *to);
      }
    }
  });
}

/// The usual end of a task: out = totals + bias. The bias may be undefined.
HWY_NOINLINE inline void store_totals(const Word* totals, std::int64_t row, std::int64_t rows,
                                      std::int64_t column, const Tensor& bias, const Tensor& out) {
  const std::int64_t width = out.shape().columns();
  const std::int64_t count = std::min(kPanel, width - column);
  HWY_ALIGN float offsets[kPanel] = {};
  if (bias.defined()) read_floats(bias, column, count, offsets);
  visit_floating(out.dtype(), [&]<class T>(T) HWY_ATTR {
    for (T* to = out.data<T>() + row * width + column; rows > 0;
         --rows, totals += kPanel, to += width) {
      for_each_vector(0, count, [&](std::int64_t i, auto part) HWY_ATTR {
        part.store(hn::Add(hn::Load(df, totals + i), hn::Load(df, offsets + i)), to + i);
      });
    }
  });
}

/// x[rows, depth] times `width` columns of weights. `prepare(first_row, rows, out)` converts x.
template <class Format>
void multiply(const Format& format, GroupSource source, const Shape& x, std::int64_t width,
              FunctionRef<void(std::int64_t, std::int64_t, typename Format::Route::Row*)> prepare,
              RowSink sink, std::byte* scratch) {
  auto* prepared = reinterpret_cast<typename Format::Route::Row*>(scratch);
  const std::int64_t groups = ceil_div(x.columns(), kGroup);
  const std::int64_t panels = ceil_div(width, kPanel);
  for (std::int64_t batch = 0; batch < x.rows(); batch += kBatchRows) {
    const std::int64_t rows = std::min(kBatchRows, x.rows() - batch);
    prepare(batch, rows, prepared);
    const auto tasks = [&](std::int64_t begin, std::int64_t end) HWY_ATTR {
      HWY_ALIGN Word totals[kSlabRows * kPanel];
      for (std::int64_t task = begin; task < end; ++task) {
        const std::int64_t panel = task % panels;
        const std::int64_t first = task / panels * kSlabRows;
        const std::int64_t count = std::min(kSlabRows, rows - first);
        multiply_panel(format, source, panel, groups, prepared + first * groups, count, totals);
        sink(batch + first, count, panel * kPanel, totals);
      }
    };
    parallel_for(ceil_div(rows, kSlabRows) * panels, grain_for(rows * groups * kGroup * kPanel / 4),
                 tasks);
  }
}

/// The usual product: floating-point x, and out = totals + bias. The bias may be undefined.
template <class Format>
void multiply_floats(const Format& format, GroupSource source, const Tensor& x, const Tensor& bias,
                     const Tensor& out, std::byte* scratch) {
  using Route = typename Format::Route;
  const std::int64_t depth = x.shape().columns();
  const std::int64_t width = out.shape().columns();
  const auto prepare = [&](std::int64_t first, std::int64_t rows, typename Route::Row* to) {
    visit_floating(x.dtype(), [&]<class T>(T) {
      prepare_rows<Route>(x.data<T>() + first * depth, rows, depth, to);
    });
  };
  const auto sink = [&](std::int64_t row, std::int64_t rows, std::int64_t column,
                        const Word* totals) { store_totals(totals, row, rows, column, bias, out); };
  multiply(format, source, x.shape(), width, prepare, sink, scratch);
}

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
