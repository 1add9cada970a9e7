// Products of float matrices as they lie in memory, for operands that change too often to pack
// them: those of a LoRA branch, and of attention's gradients. Each output is summed as a packed
// product sums it, brick by brick.
#if defined(ANYBIT_CPU_PRODUCTS_THIN_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ANYBIT_CPU_PRODUCTS_THIN_INL
#undef ANYBIT_CPU_PRODUCTS_THIN_INL
#else
#define ANYBIT_CPU_PRODUCTS_THIN_INL
#endif

#include "anybit/core/parallel.hpp"
#include "backends/cpu/kernel_table.hpp"
#include "backends/cpu/products/layout-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybit::cpu::HWY_NAMESPACE {

/// A matrix of floats, or its transpose.
struct View {
  float* data = nullptr;
  std::int64_t rows = 0, columns = 0, row_stride = 0, column_stride = 1;

  static View of(const Tensor& x) {
    if (!x.defined()) return {};
    return {x.data<float>(), x.shape().rows(), x.shape().columns(), x.shape().columns()};
  }
  View transposed() const { return {data, columns, rows, column_stride, row_stride}; }
  View some_rows(std::int64_t first, std::int64_t count) const {
    return {data != nullptr ? at(first, 0) : nullptr, count, columns, row_stride, column_stride};
  }
  View some_columns(std::int64_t first, std::int64_t count) const {
    return transposed().some_rows(first, count).transposed();
  }
  float* at(std::int64_t i, std::int64_t j) const {
    return data + i * row_stride + j * column_stride;
  }
  HWY_NOINLINE void copy_to(const View& to) const {
    for (std::int64_t first = 0; first < columns; first += kBrickDepth) {
      const std::int64_t count = std::min(kBrickDepth, columns - first);
      for (std::int64_t i = 0; i < rows; ++i) {
        if (column_stride == 1) convert_floats(at(i, first), count, to.at(i, first));
        for (std::int64_t j = first; column_stride != 1 && j < first + count; ++j)
          *to.at(i, j) = *at(i, j);
      }
    }
  }
};

/// A matrix that owns its memory, and may be read a vector past its end. It begins as zeros.
struct Padded : View {
  Padded(std::int64_t row_count, std::int64_t column_count) {
    rows = row_count, columns = column_count;
    // Long rows that lie a power of two apart would evict each other from the cache.
    row_stride = columns + (columns % 256 == 0 ? 16 : 0);
    memory = Tensor::zeros(DType::f32, {rows * row_stride + kLanes});
    data = memory.data<float>();
  }
  explicit Padded(const View& from) : Padded(from.rows, from.columns) { from.copy_to(*this); }

  Tensor memory;
};

/// out = left · right + base, where the base may be missing, or be the output itself. The rows of
/// `right` are read in whole vectors, and only `left` may be transposed.
struct ThinProduct {
  View left, right, out, base = {};

  /// On this thread.
  void run() const {
    for (std::int64_t task = 0; task < tasks(); ++task) run(task);
  }
  void run_on_all_threads() const {
    const std::int64_t cost =
        right.rows * std::min(kTaskRows, out.rows) * std::min(kTaskColumns, out.columns) / 16;
    parallel_for(tasks(), grain_for(cost), [&](std::int64_t begin, std::int64_t end) {
      for (std::int64_t task = begin; task < end; ++task) run(task);
    });
  }

 private:
  /// A task's part of the output stays in the first-level cache while it goes down the depth.
  static constexpr std::int64_t kTaskRows = 16;
  static constexpr std::int64_t kTaskColumns = 192;

  std::int64_t across() const { return ceil_div(out.columns, kTaskColumns); }
  std::int64_t tasks() const { return ceil_div(out.rows, kTaskRows) * across(); }

  /// One brick's depth of the tile at `row` and `column`. Rows past the end repeat the last.
  template <int kRows, int kVectors>
  HWY_INLINE void add_tile(std::int64_t row, std::int64_t column, std::int64_t first) const {
    const std::int64_t rows = std::min<std::int64_t>(kRows, out.rows - row);
    const std::int64_t end = std::min(first + kBrickDepth, right.rows);
    const float* lefts[kRows];
    Floats sums[kRows * kVectors];
    ANYBIT_UNROLL(16)
    for (int i = 0; i < kRows * kVectors; ++i) {
      lefts[i / kVectors] = left.at(row + std::min<std::int64_t>(i / kVectors, rows - 1), 0);
      sums[i] = hn::Zero(df);
    }
    for (std::int64_t k = first; k < end; ++k) {
      const float* line = right.data + k * right.row_stride + column;
      ANYBIT_UNROLL(16)
      for (int i = 0; i < kRows * kVectors; ++i) {
        sums[i] = hn::MulAdd(load_floats(line + i % kVectors * kLanes),
                             splat(lefts[i / kVectors][k * left.column_stride]), sums[i]);
      }
    }
    const bool has_sums = first > 0 || base.data == out.data;
    const bool adds_base = end == right.rows && base.data != nullptr && base.data != out.data;
    const auto store = [&](int i, auto part) HWY_ATTR __attribute__((always_inline)) {
      const std::int64_t own = row + i / kVectors;
      const std::int64_t j = column + i % kVectors * kLanes;
      float* to = out.data + own * out.row_stride + j;
      Floats sum = has_sums ? hn::Add(sums[i], part.load(to)) : sums[i];
      if (adds_base) sum = hn::Add(sum, part.load(base.data + own * base.row_stride + j));
      part.store(sum, to);
    };
    ANYBIT_UNROLL(16)
    for (int i = 0; i < kRows * kVectors; ++i) {
      if (i / kVectors >= rows) continue;
      if (kVectors == 1 && column + kLanes > out.columns) {
        store(i, Tail{out.columns - column});
      } else {
        store(i, FullVector{});
      }
    }
  }

  /// Takes the columns from `column` on that fill whole tiles, and gives where it has ended.
  template <int kRows, int kVectors>
  HWY_NOINLINE std::int64_t add_tiles(std::int64_t top, std::int64_t column, std::int64_t end,
                                      std::int64_t first) const {
    const ThinProduct own = *this;  // A copy cannot be changed by a store.
    if (kVectors > 1) end -= (end - column) % (kVectors * kLanes);
    for (std::int64_t row = top; row < std::min(top + kTaskRows, own.out.rows); row += kRows) {
      for (std::int64_t j = column; j < end; j += kVectors * kLanes)
        own.add_tile<kRows, kVectors>(row, j, first);
    }
    return end;
  }

  HWY_NOINLINE void run(std::int64_t task) const {
    const std::int64_t top = task / across() * kTaskRows;
    const std::int64_t start = task % across() * kTaskColumns;
    const std::int64_t end = std::min(start + kTaskColumns, out.columns);
    for (std::int64_t first = 0; first == 0 || first < right.rows; first += kBrickDepth) {
      std::int64_t column = start;
      if constexpr (kHas32Registers) column = add_tiles<4, 4>(top, column, end, first);
      add_tiles<8, 1>(top, add_tiles<4, 2>(top, column, end, first), end, first);
    }
  }
};

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
