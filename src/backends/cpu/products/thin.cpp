// The products of a LoRA branch in training. One side of each is only the rank, so they would not
// fill a brick, and their operands change too often to pack them.
#include <algorithm>

#include "anybit/core/parallel.hpp"
#include "backends/cpu/kernel_table.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/products/thin.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/vectors-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybit::cpu::HWY_NAMESPACE {
namespace {

/// A matrix of floats, or its transpose.
struct View {
  float* data;
  std::int64_t rows, columns, row_stride, column_stride;

  static View of(const Tensor& x) {
    return {x.data<float>(), x.shape().rows(), x.shape().columns(), x.shape().columns(), 1};
  }
  View transposed() const { return {data, columns, rows, column_stride, row_stride}; }
  float& at(std::int64_t i, std::int64_t j) const {
    return data[i * row_stride + j * column_stride];
  }
};

void copy_elements(const View& from, const View& to) {
  for (std::int64_t i = 0; i < from.rows; ++i) {
    for (std::int64_t j = 0; j < from.columns; ++j) to.at(i, j) = from.at(i, j);
  }
}

/// out += scale · left · right
struct Product {
  View left, right, out;
  float scale;
};

/// A task's part of the output stays in the first-level cache while it goes down the depth.
constexpr std::int64_t kTaskRows = 16;
constexpr std::int64_t kTaskColumns = 96;
constexpr std::int64_t kStepDepth = 32;

/// The tile at `row` and `column`, for the depth from `first` on. Rows past the end repeat the
/// last.
template <int kRows, int kVectors>
HWY_INLINE void add_tile(const Product& p, std::int64_t row, std::int64_t column,
                         std::int64_t first) {
  const std::int64_t rows = std::min<std::int64_t>(kRows, p.out.rows - row);
  const float* left[kRows];
  Floats sums[kRows * kVectors];
  ANYBIT_UNROLL(8)
  for (int i = 0; i < kRows * kVectors; ++i) {
    left[i / kVectors] = &p.left.at(row + std::min<std::int64_t>(i / kVectors, rows - 1), 0);
    sums[i] = hn::Zero(df);
  }
  for (std::int64_t k = first; k < std::min(first + kStepDepth, p.right.rows); ++k) {
    const float* right = p.right.data + k * p.right.row_stride + column;
    ANYBIT_UNROLL(8)
    for (int i = 0; i < kRows * kVectors; ++i) {
      sums[i] = hn::MulAdd(splat(left[i / kVectors][k * p.left.column_stride]),
                           load_floats(right + i % kVectors * kLanes), sums[i]);
    }
  }
  ANYBIT_UNROLL(8)
  for (int i = 0; i < kRows * kVectors; ++i) {
    const std::int64_t j = column + i % kVectors * kLanes;
    if (i / kVectors >= rows || j >= p.out.columns) continue;
    float* out = p.out.data + (row + i / kVectors) * p.out.row_stride + j;
    const Floats term = hn::Mul(sums[i], splat(p.scale));
    if (const Tail tail{p.out.columns - j}; tail.count < kLanes) {
      tail.store(hn::Add(tail.load(out), term), out);
    } else {
      store_floats(hn::Add(load_floats(out), term), out);
    }
  }
}

template <int kRows, int kVectors>
HWY_NOINLINE void add_task(const Product& given, std::int64_t top, std::int64_t start) {
  const Product p = given;  // A copy cannot be changed by a store.
  const std::int64_t end = std::min(start + kTaskColumns, p.out.columns);
  for (std::int64_t first = 0; first < p.right.rows; first += kStepDepth) {
    for (std::int64_t row = top; row < std::min(top + kTaskRows, p.out.rows); row += kRows) {
      for (std::int64_t column = start; column < end; column += kVectors * kLanes)
        add_tile<kRows, kVectors>(p, row, column, first);
    }
  }
}

void add_product(Product p) {
  if (p.out.rows == 0 || p.out.columns == 0 || p.right.rows == 0) return;
  const bool is_slim = p.out.columns <= kLanes;
  const std::int64_t width = is_slim ? kLanes : ceil_div(p.out.columns, 2 * kLanes) * 2 * kLanes;
  Tensor padded;  // The rows of the right are read in whole tiles.
  if (p.right.column_stride != 1 || width != p.out.columns) {
    padded = Tensor::zeros(DType::f32, {p.right.rows, width});
    copy_elements(p.right, View::of(padded));
    p.right = View::of(padded);
  }
  // Threads share out the columns, as they do in the large product that wrote this output.
  const std::int64_t down = ceil_div(p.out.rows, kTaskRows);
  const auto task = is_slim ? add_task<8, 1> : add_task<4, 2>;
  parallel_for(down * ceil_div(p.out.columns, kTaskColumns),
               grain_for(p.right.rows * kTaskRows * 8), [&](std::int64_t begin, std::int64_t end) {
                 for (std::int64_t i = begin; i < end; ++i)
                   task(p, i % down * kTaskRows, i / down * kTaskColumns);
               });
}

View zeroed(const Tensor& x) {
  std::ranges::fill(x.span<float>(), 0.0F);
  return View::of(x);
}

void lora_branch(const ops::LoraBranch& op, In<ops::LoraBranch> in, const Tensor& out) {
  add_product({View::of(in.x), View::of(in.a).transposed(), zeroed(out), 1});
  add_product({View::of(out), View::of(in.b).transposed(), View::of(in.y), op.scale});
}

void lora_branch_backward(const ops::LoraBranchBackward& op, In<ops::LoraBranchBackward> in,
                          Out<ops::LoraBranchBackward> out) {
  const Tensor for_narrow = Tensor::empty(in.narrow.type());
  const Tensor for_b_transposed = Tensor::empty(DType::f32, {in.b.shape()[1], in.b.shape()[0]});
  const View grad = View::of(in.grad);
  add_product({grad, View::of(in.b), zeroed(for_narrow), op.scale});
  add_product({View::of(in.narrow).transposed(), grad, zeroed(for_b_transposed), op.scale});
  copy_elements(View::of(for_b_transposed).transposed(), View::of(out.for_b));
  add_product({View::of(for_narrow).transposed(), View::of(in.x), zeroed(out.for_a), 1});
  if (in.for_x.defined())
    add_product({View::of(for_narrow), View::of(in.a), View::of(in.for_x), 1});
}

}  // namespace

void add_thin_products(KernelTable& table) {
  table.add(lora_branch);
  table.add(lora_branch_backward);
}

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace anybit::cpu {
ANYBIT_CPU_FAMILY(add_thin_products)
}
#endif
