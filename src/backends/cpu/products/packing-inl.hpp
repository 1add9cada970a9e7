// From weights as they are stored, row by row, to the bricks that products read. Whatever the
// format, that is a transposition of 32-bit words.
#if defined(ANYBIT_CPU_PRODUCTS_PACKING_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ANYBIT_CPU_PRODUCTS_PACKING_INL
#undef ANYBIT_CPU_PRODUCTS_PACKING_INL
#else
#define ANYBIT_CPU_PRODUCTS_PACKING_INL
#endif

#include <algorithm>

#include "anybit/ops/product.hpp"
#include "backends/cpu/products/formats-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybit::cpu::HWY_NAMESPACE {

/// A vector whose 16-byte blocks come from `from`, `from + stride`, and so on.
template <class D>
HWY_INLINE hn::Vec<D> gather_blocks(D d, const std::uint8_t* from, std::int64_t stride) {
  constexpr auto kBlocks = static_cast<std::int64_t>(hn::MaxLanes(D()) / 16);
  if constexpr (kBlocks == 1) {
    return hn::LoadU(d, from);
  } else {
    const hn::Half<D> half;
    return hn::Combine(d, gather_blocks(half, from + kBlocks / 2 * stride, stride),
                       gather_blocks(half, from, stride));
  }
}

/// Calls `take(word, vector)` for the first kWords words of kLanes rows that are `stride` bytes
/// apart. Each row is a lane of the vector.
template <int kWords, class Take>
HWY_INLINE void transpose_words(const std::uint8_t* rows, std::int64_t stride, const Take& take) {
  const hn::ScalableTag<std::uint64_t> d64;
  for (int word = 0; word < kWords; word += 4, rows += 16) {
    const Ints a = hn::BitCast(di32, gather_blocks(du8, rows, 4 * stride));
    const Ints b = hn::BitCast(di32, gather_blocks(du8, rows + stride, 4 * stride));
    const Ints c = hn::BitCast(di32, gather_blocks(du8, rows + 2 * stride, 4 * stride));
    const Ints d = hn::BitCast(di32, gather_blocks(du8, rows + 3 * stride, 4 * stride));
    const auto take_two = [&](Ints ab, Ints cd, int first) HWY_ATTR {
      const auto left = hn::BitCast(d64, ab);
      const auto right = hn::BitCast(d64, cd);
      take(first, hn::BitCast(df, hn::InterleaveLower(d64, left, right)));
      take(first + 1, hn::BitCast(df, hn::InterleaveUpper(d64, left, right)));
    };
    take_two(hn::InterleaveLower(di32, a, b), hn::InterleaveLower(di32, c, d), word);
    take_two(hn::InterleaveUpper(di32, a, b), hn::InterleaveUpper(di32, c, d), word + 2);
  }
}

/// kLanes such rows into one vector's worth of a brick's columns.
template <Format F>
HWY_INLINE void pack_words(const std::uint8_t* rows, std::int64_t stride, Word* out) {
  transpose_words<F::kWords>(rows, stride, [out](int word, Floats words) HWY_ATTR {
    hn::Store(F::arrange(words), df, out + word * kPanel);
  });
}

/// A matrix whose rows are the columns of the product.
struct StoredRows {
  const std::uint8_t* data;
  std::int64_t rows;
  std::int64_t row_bytes;

  StoredRows(const Tensor& tensor, std::int64_t row_count)
      : data(reinterpret_cast<const std::uint8_t*>(tensor.raw())),
        rows(row_count),
        row_bytes(rows == 0 ? 0 : static_cast<std::int64_t>(tensor.bytes()) / rows) {}

  /// The words of `bricks` bricks from `brick` on, `brick_stride` words apart. What lies past an
  /// edge of the matrix is zero.
  template <Format F>
  HWY_INLINE void pack(std::int64_t panel, std::int64_t brick, Word* out, std::int64_t bricks = 1,
                       std::int64_t brick_stride = 0) const {
    constexpr std::int64_t kBytes = std::int64_t{4} * F::kWords;
    for (std::int64_t v = 0; v < kPanelVectors; ++v) {
      const std::int64_t row = panel * kPanel + v * kLanes;
      if (bricks == kPackedTogether<F> && row + kLanes <= rows &&
          (brick + bricks) * kBytes <= row_bytes) {
        // The usual case, with nothing to check between bricks.
        constexpr std::int64_t kRunBytes = kPackedTogether<F> * kBytes;
        if (!panel_fits_cache()) prefetch_rows<kRunBytes>(row, brick * kBytes + 2 * kRunBytes);
        const std::uint8_t* from = data + row * row_bytes + brick * kBytes;
        const std::int64_t stride = row_bytes;
        for (std::int64_t i = 0; i < kPackedTogether<F>; ++i) {
          pack_words<F>(from + i * kBytes, stride, out + i * brick_stride + v * kLanes);
        }
        continue;
      }
      for (std::int64_t i = 0; i < bricks; ++i) {
        const std::int64_t offset = (brick + i) * kBytes;
        Word* to = out + i * brick_stride + v * kLanes;
        if (row + kLanes <= rows && offset + kBytes <= row_bytes) {
          pack_words<F>(data + row * row_bytes + offset, row_bytes, to);
        } else {
          pack_edge<F>(row, offset, to);
        }
      }
    }
  }

  /// A panel reads many rows at once, more streams than the hardware follows. But its rows are
  /// adjacent, so the next panel can be fetched as one stream, if the cache can hold it.
  template <Format F>
  const void* upcoming(std::int64_t panel, std::int64_t brick) const {
    const std::int64_t offset = ((panel + 1) * row_bytes + brick * 4 * F::kWords) * kPanel;
    return panel_fits_cache() &&
                   offset + 4 * kPackedTogether<F> * brick_words<F>(F::kMostScaleRows) <=
                       rows * row_bytes
               ? data + offset
               : nullptr;
  }

 private:
  bool panel_fits_cache() const { return kPanel * row_bytes <= (std::int64_t{192} << 10); }

  template <std::int64_t kBytes>
  HWY_INLINE void prefetch_rows(std::int64_t row, std::int64_t offset) const {
    if (offset + kBytes > row_bytes) return;
    ANYBIT_UNROLL(16)
    for (std::int64_t i = 0; i < kLanes * kBytes; i += 64)
      hwy::Prefetch(data + (row + i / kBytes) * row_bytes + offset + i % kBytes);
  }

  template <Format F>
  HWY_NOINLINE void pack_edge(std::int64_t row, std::int64_t offset, Word* out) const {
    constexpr std::int64_t kBytes = std::int64_t{4} * F::kWords;
    std::uint8_t padded[kLanes * kBytes] = {};
    for (std::int64_t i = 0; i < std::min(kLanes, rows - row); ++i) {
      std::copy_n(data + (row + i) * row_bytes + offset, std::min(kBytes, row_bytes - offset),
                  padded + i * kBytes);
    }
    pack_words<F>(padded, kBytes, out);
  }
};

/// Fills in the scales of bricks.
class ScalePacker {
 public:
  /// How many rows of scales a brick has: one for each group that it holds, or holds a part of.
  static int rows_for(const WeightFormat& format) {
    return static_cast<int>(format.group == 0 ? 1 : ceil_div(kBrickDepth, format.group));
  }

  /// A decoded weight of `unit` stands for its stored scale.
  ScalePacker(const ops::QuantizedMatmul& op, const StoredMatrix& in, float unit)
      : scales_(in),
        group_of_(op.format, op.depth()),
        width_(op.width()),
        depth_(op.depth()),
        rows_(rows_for(op.format)),
        factor_(1 / unit),
        in_sequence_(in.scales.dtype() == DType::f32 && op.format.group * rows_ == kBrickDepth
                         ? in.scales.data<float>()
                         : nullptr) {}

  /// For `count` bricks from `brick` on, which lie one after the other in `out`.
  template <Format F>
  HWY_INLINE void pack(std::int64_t panel, std::int64_t brick, std::int64_t count,
                       Word* out) const {
    const std::int64_t first = panel * kPanel;
    const std::int64_t step = brick_words<F>(rows_);
    Word* to = out + F::kWords * kPanel;
    prefetch_next_panel(panel, brick, count);
    if (in_sequence_ == nullptr || count != 4 || first + kPanel > width_ ||
        (brick + count) * kBrickDepth > depth_) {
      for (std::int64_t i = 0; i < count; ++i) pack_one_by_one(first, brick + i, to + i * step);
      return;
    }
    // The usual case. A stored row has the scales of these bricks side by side, like words.
    const std::int64_t stride = group_of_(1, 0);
    const float* from = in_sequence_ + group_of_(first, brick * kBrickDepth);
    const Floats factor = splat(factor_);
    const int shift = rows_ / 2;  // Divides by 1, 2 or 4.
    for (int four = 0; four < 4 * rows_; four += 4) {
      const auto place = [&](int i) {
        return to + (i >> shift) * step + (i & (rows_ - 1)) * kPanel;
      };
      Word* const places[] = {place(four), place(four + 1), place(four + 2), place(four + 3)};
      for (std::int64_t lane = 0; lane < kPanel; lane += kLanes) {
        transpose_words<4>(reinterpret_cast<const std::uint8_t*>(from + lane * stride + four),
                           stride * std::int64_t{sizeof(float)},
                           [&](int i, Floats scales) HWY_ATTR {
                             hn::Store(hn::Mul(scales, factor), df, places[i] + lane);
                           });
      }
    }
  }

 private:
  /// As much of its scales as these bricks are of this panel, as one stream.
  HWY_INLINE void prefetch_next_panel(std::int64_t panel, std::int64_t brick,
                                      std::int64_t count) const {
    const std::int64_t first = group_of_((panel + 1) * kPanel, brick * kBrickDepth * kPanel);
    const std::int64_t end = std::min(first + count * rows_ * kPanel, group_of_.count(width_));
    for (std::int64_t i = first; i < end; i += 16) hwy::Prefetch(scales_.address(i));
  }

  /// Past an edge of the matrix they are zero.
  HWY_NOINLINE void pack_one_by_one(std::int64_t first, std::int64_t brick, Word* out) const {
    for (int row = 0; row < rows_; ++row, out += kPanel) {
      const std::int64_t k = brick * kBrickDepth + row * (kBrickDepth / rows_);
      const std::int64_t count = k < depth_ ? std::min(kPanel, width_ - first) : 0;
      for (std::int64_t i = 0; i < count; ++i) out[i] = scales_[group_of_(first + i, k)] * factor_;
      std::fill(out + count, out + kPanel, 0.0F);
    }
  }

  BlockScales scales_;
  GroupIndex group_of_;
  std::int64_t width_;
  std::int64_t depth_;
  int rows_;
  float factor_;
  /// The stored scales, if they are f32 and each becomes exactly one scale of a brick.
  const float* in_sequence_;
};

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
