// Recurrent layers, row by row. Columns and heads do not depend on each other, so a task takes some
// of those through all the rows, while their part of the state is in the CPU's cache.
#include <algorithm>

#include "anybit/core/parallel.hpp"
#include "backends/cpu/kernel_table.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/floats/recurrent.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/floats/recurrent_step-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybit::cpu::HWY_NAMESPACE {
namespace {

/// The state that a row reads, which is null for zeros, and the one that it writes.
struct Cells {
  Cells(const Tensor& cells, const Tensor& from, const Tensor& to, std::int64_t row) {
    const std::int64_t size = cells.shape().product(1, cells.shape().rank());
    const std::int32_t source = from.data<std::int32_t>()[row];
    old = source < 0 ? nullptr : cells.data<float>() + source * size;
    next = cells.data<float>() + to.data<std::int32_t>()[row] * size;
  }

  const float* old;
  float* next;
};

void causal_conv(const ops::CausalConv& /*op*/, In<ops::CausalConv> in, const Tensor& out) {
  const std::int64_t rows = in.x.shape()[0];
  const std::int64_t width = in.x.shape()[1];
  const std::int64_t last_tap = in.weight.shape()[0] - 1;
  const float* weight = in.weight.data<float>();
  const auto filter = [&](std::int64_t begin, std::int64_t end) HWY_ATTR {
    for (std::int64_t t = 0; t < rows; ++t) {
      const Cells cell(in.cells, in.from, in.to, t);
      for_each_vector(begin, end, [&](std::int64_t i, auto part) HWY_ATTR {
        Floats sum = hn::Zero(df);
        for (std::int64_t tap = 0; tap <= last_tap; ++tap) {
          const Floats x = tap == last_tap       ? part.load(in.x.data<float>() + t * width + i)
                           : cell.old == nullptr ? hn::Zero(df)
                                                 : part.load(cell.old + tap * width + i);
          sum = hn::MulAdd(x, part.load(weight + tap * width + i), sum);
          if (tap > 0) part.store(x, cell.next + (tap - 1) * width + i);
        }
        part.store(sum, out.data<float>() + t * width + i);
      });
    }
  };
  parallel_for(width, rows < 8 ? kGrain : 512, filter);
}

/// Takes each head through all rows.
template <class Op>
void run_heads(const Op& op, In<Op> in, const Tensor& out) {
  const Shape& shape = in.cells.shape();
  const std::int64_t rows = out.shape()[0];
  const std::int64_t head_floats = shape[2] * shape[3];
  const auto run_head = [&](std::int64_t h) {
    for (std::int64_t t = 0; t < rows; ++t) {
      const Cells cell(in.cells, in.from, in.to, t);
      Step step = step_of(op, in, shape, t, h);
      step.next = cell.next + h * head_floats;
      if (cell.old == nullptr) std::fill_n(step.next, head_floats, 0.0F);
      step.old = cell.old == nullptr ? step.next : cell.old + h * head_floats;
      step.out = out.data<float>() + (t * shape[1] + h) * shape[3];
      run_step<std::is_same_v<Op, ops::DeltaRule>>(step);
    }
  };
  parallel_for(shape[1], grain_for(rows * head_floats), [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t head = begin; head < end; ++head) run_head(head);
  });
}

}  // namespace

void add_recurrent(KernelTable& table) {
  table.add(causal_conv);
  table.add(run_heads<ops::DeltaRule>);
  table.add(run_heads<ops::SelectiveScan>);
}

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace anybit::cpu {
ANYBIT_CPU_FAMILY(add_recurrent)
}
#endif
