// What all matrices share: packing them span by span, and handing the spans to the loop.
#include <algorithm>

#include "backends/cpu/kernel_table.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/products/matrix.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/products/matrix-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybit::cpu::HWY_NAMESPACE {

std::int64_t Matrix::panel_bytes(DType dtype) const {
  const std::int64_t whole_spans = bricks_ / kSpanBricks;
  const std::int64_t rest = bricks_ % kSpanBricks == 0 ? 0 : scales_.bytes(dtype, whole_spans);
  return whole_spans * scales_.bytes(dtype, 0) + rest + bricks_ * brick_bytes();
}

Tensor Matrix::pack(const StoredMatrix& stored) const {
  const std::int64_t panels = ceil_div(width_, kPanel);
  const DType dtype = scales_.narrowest_dtype_for(stored);
  Tensor packed = Tensor::empty(dtype, {panels * panel_bytes(dtype) / size_of(dtype)});
  with_packer(stored, [&](Packer packer) {
    const auto pack_panel = [&](std::int64_t panel) {
      std::byte* out = packed.raw() + panel * panel_bytes(dtype);
      for (std::int64_t brick = 0; brick < bricks_; brick += together_) {
        const std::int64_t count = std::min(together_, bricks_ - brick);
        scales_.pack(stored, dtype, panel, brick / kSpanBricks, out);
        out += scales_.bytes(dtype, brick / kSpanBricks);
        packer(panel, brick, count, reinterpret_cast<Word*>(out));
        out += count * brick_bytes();
      }
    };
    parallel_for(panels, grain_for(bricks_ * brick_bytes() / 4),
                 [&](std::int64_t begin, std::int64_t end) {
                   for (std::int64_t panel = begin; panel < end; ++panel) pack_panel(panel);
                 });
  });
  return packed;
}

void Matrix::multiply(const Tensor& packed, const Tensor& grid, const Task& task,
                      const std::byte* prepared, Word* totals) const {
  /// How far ahead of the arithmetic the weights are fetched.
  constexpr std::int64_t kAhead = std::max<std::int64_t>(4096, 128 * kPanel);
  const DType dtype = packed.dtype();
  const std::byte* panel = packed.raw() + task.panel * panel_bytes(dtype);
  const std::int64_t whole = scales_.bytes(dtype, 0);
  const std::int64_t stride = whole + kSpanBricks * brick_bytes();
  const std::byte* end = packed.raw() + packed.bytes();
  HWY_ALIGN float widened[SpanScales::kMostFloats];
  const auto source = [&](std::int64_t brick) HWY_ATTR {
    const std::int64_t span = brick / kSpanBricks;
    const std::int64_t skipped = brick % kSpanBricks;
    const std::byte* scales = panel + span * stride;
    const std::byte* words =
        scales + (span < bricks_ / kSpanBricks ? whole : scales_.bytes(dtype, span));
    const bool followed = end - scales >= kAhead + stride;
    for (const std::byte* line = scales; followed && line < words; line += 64)
      prefetch_here(line + kAhead);
    words += skipped * brick_bytes();
    return BrickRun{reinterpret_cast<const Word*>(words), followed ? words + kAhead : nullptr,
                    kSpanBricks - skipped, scales_.widen(scales, dtype, span, widened), grid.raw()};
  };
  multiply_bricks(source, task, prepared, totals);
}

void Matrix::multiply(const StoredMatrix& stored, const Task& task, const std::byte* prepared,
                      Word* totals) const {
  const DType dtype = scales_.dtype_for(stored);
  const StoredRows rows(stored.codes, width_);
  HWY_ALIGN float narrow[SpanScales::kMostFloats];
  HWY_ALIGN float widened[SpanScales::kMostFloats];
  HWY_ALIGN Word words[kBrickDepth * kPanel];
  auto* scales = reinterpret_cast<std::byte*>(narrow);
  with_packer(stored, [&](Packer packer) {
    const auto source = [&](std::int64_t brick) HWY_ATTR {
      const std::int64_t span = brick / kSpanBricks;
      const std::int64_t count = std::min(together_ - (brick & (together_ - 1)), bricks_ - brick);
      packer(task.panel, brick, count, words);
      scales_.pack(stored, dtype, task.panel, span, scales);
      return BrickRun{words,
                      keeps_words_ ? rows.upcoming(task.panel, brick, column_bytes_) : nullptr,
                      count, scales_.widen(scales, dtype, span, widened), stored.nested_code.raw()};
    };
    multiply_bricks(source, task, prepared, totals);
  });
}

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
