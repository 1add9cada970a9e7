// A product as tasks for the threads, and what comes before and after them. layout-inl.hpp explains
// the words.
//
//   share_out      cuts the product into tasks, each one panel times one *slab* of rows of x
//   prepare_rows   turns x into the route's chunks, once for all panels
//   store_totals   writes what a task has summed
#if defined(ANYBIT_CPU_PRODUCTS_TASKS_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ANYBIT_CPU_PRODUCTS_TASKS_INL
#undef ANYBIT_CPU_PRODUCTS_TASKS_INL
#else
#define ANYBIT_CPU_PRODUCTS_TASKS_INL
#endif

#include <algorithm>

#include "anybit/core/parallel.hpp"
#include "backends/cpu/kernel_table.hpp"
#include "backends/cpu/products/layout-inl.hpp"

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
