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
#include "backends/cpu/simd/transpose-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybit::cpu::HWY_NAMESPACE {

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

  /// The words of `bricks` bricks from `brick` on. What lies past an edge of the matrix is zero.
  template <Format F>
  HWY_INLINE void pack(std::int64_t panel, std::int64_t brick, Word* out,
                       std::int64_t bricks = 1) const {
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
          pack_words<F>(from + i * kBytes, stride, out + i * kBrickWords<F> + v * kLanes);
        }
        continue;
      }
      for (std::int64_t i = 0; i < bricks; ++i) {
        const std::int64_t offset = (brick + i) * kBytes;
        Word* to = out + i * kBrickWords<F> + v * kLanes;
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
  const void* upcoming(std::int64_t panel, std::int64_t brick, std::int64_t bytes) const {
    const std::int64_t offset = ((panel + 1) * row_bytes + brick * bytes) * kPanel;
    const bool inside = offset + kSpanBricks * bytes * kPanel <= rows * row_bytes;
    return panel_fits_cache() && inside ? data + offset : nullptr;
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

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
