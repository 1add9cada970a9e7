// From weights as they are stored, row by row, to the groups that products read. Whatever the
// format, that is a transposition of 32-bit words.
#if defined(ANYBIT_CPU_PRODUCT_PACKING_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ANYBIT_CPU_PRODUCT_PACKING_INL
#undef ANYBIT_CPU_PRODUCT_PACKING_INL
#else
#define ANYBIT_CPU_PRODUCT_PACKING_INL
#endif

#include <algorithm>

#include "backends/cpu/product_formats-inl.hpp"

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

/// One group of kLanes rows, `stride` bytes apart, into one vector's worth of columns.
template <class Format, std::int64_t kOutStride = kPanel>
HWY_INLINE void transpose_words(const std::uint8_t* rows, std::int64_t stride, Word* out) {
  const hn::ScalableTag<std::uint64_t> d64;
  for (int word = 0; word < Format::kWords; word += 4, rows += 16, out += 4 * kOutStride) {
    const Ints a = hn::BitCast(di32, gather_blocks(du8, rows, 4 * stride));
    const Ints b = hn::BitCast(di32, gather_blocks(du8, rows + stride, 4 * stride));
    const Ints c = hn::BitCast(di32, gather_blocks(du8, rows + 2 * stride, 4 * stride));
    const Ints d = hn::BitCast(di32, gather_blocks(du8, rows + 3 * stride, 4 * stride));
    const auto store_two = [&](Ints ab, Ints cd, Word* to) HWY_ATTR {
      const auto left = hn::BitCast(d64, ab);
      const auto right = hn::BitCast(d64, cd);
      hn::Store(Format::arrange(hn::BitCast(df, hn::InterleaveLower(d64, left, right))), df, to);
      hn::Store(Format::arrange(hn::BitCast(df, hn::InterleaveUpper(d64, left, right))), df,
                to + kOutStride);
    };
    store_two(hn::InterleaveLower(di32, a, b), hn::InterleaveLower(di32, c, d), out);
    store_two(hn::InterleaveUpper(di32, a, b), hn::InterleaveUpper(di32, c, d),
              out + 2 * kOutStride);
  }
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

  /// The words of `groups` groups from `group` on. What lies past an edge of the matrix is zero.
  template <class Format>
  HWY_INLINE void pack(std::int64_t panel, std::int64_t group, Word* out,
                       std::int64_t groups = 1) const {
    constexpr std::int64_t kBytes = std::int64_t{4} * Format::kWords;
    for (std::int64_t v = 0; v < kPanelVectors; ++v) {
      const std::int64_t row = panel * kPanel + v * kLanes;
      if (groups == kPackedTogether<Format> && row + kLanes <= rows &&
          (group + groups) * kBytes <= row_bytes) {
        // The usual case, with nothing to check between groups.
        constexpr std::int64_t kRunBytes = kPackedTogether<Format> * kBytes;
        if (!panel_fits_cache()) prefetch_rows<kRunBytes>(row, group * kBytes + 2 * kRunBytes);
        const std::uint8_t* from = data + row * row_bytes + group * kBytes;
        const std::int64_t stride = row_bytes;
        for (std::int64_t i = 0; i < kPackedTogether<Format>; ++i) {
          transpose_words<Format>(from + i * kBytes, stride,
                                  out + i * kGroupWords<Format> + v * kLanes);
        }
        continue;
      }
      for (std::int64_t i = 0; i < groups; ++i) {
        const std::int64_t offset = (group + i) * kBytes;
        Word* to = out + i * kGroupWords<Format> + v * kLanes;
        if (row + kLanes <= rows && offset + kBytes <= row_bytes) {
          transpose_words<Format>(data + row * row_bytes + offset, row_bytes, to);
        } else {
          pack_edge<Format>(row, offset, to);
        }
      }
    }
  }

  /// A panel reads many rows at once, more streams than the hardware follows. But its rows are
  /// adjacent, so the next panel can be fetched as one stream, if the cache can hold it.
  template <class Format>
  const void* upcoming(std::int64_t panel, std::int64_t group) const {
    const std::int64_t offset = ((panel + 1) * row_bytes + group * 4 * Format::kWords) * kPanel;
    return panel_fits_cache() &&
                   offset + 4 * kPackedTogether<Format> * kGroupWords<Format> <= rows * row_bytes
               ? data + offset
               : nullptr;
  }

 private:
  bool panel_fits_cache() const { return kPanel * row_bytes <= (std::int64_t{192} << 10); }

  template <std::int64_t kBytes>
  HWY_INLINE void prefetch_rows(std::int64_t row, std::int64_t offset) const {
    if (offset + kBytes > row_bytes) return;
    HWY_UNROLL(16)
    for (std::int64_t i = 0; i < kLanes * kBytes; i += 64)
      hwy::Prefetch(data + (row + i / kBytes) * row_bytes + offset + i % kBytes);
  }

  template <class Format>
  HWY_NOINLINE void pack_edge(std::int64_t row, std::int64_t offset, Word* out) const {
    constexpr std::int64_t kBytes = std::int64_t{4} * Format::kWords;
    std::uint8_t padded[kLanes * kBytes] = {};
    for (std::int64_t i = 0; i < std::min(kLanes, rows - row); ++i) {
      std::copy_n(data + (row + i) * row_bytes + offset, std::min(kBytes, row_bytes - offset),
                  padded + i * kBytes);
    }
    transpose_words<Format>(padded, kBytes, out);
  }
};

/// The scales of one group, from `absmax(row)`. Past the last of `rows` they are zero.
template <class Format, class Absmax>
HWY_INLINE void pack_scales(std::int64_t panel, std::int64_t rows, const Absmax& absmax,
                            Word* group) {
  float* scales = group + Format::kWords * kPanel;
  const std::int64_t count = std::min(kPanel, rows - panel * kPanel);
  for (std::int64_t i = 0; i < count; ++i)
    scales[i] = absmax(panel * kPanel + i) * (1 / Format::kUnit);
  std::fill(scales + count, scales + kPanel, 0.0F);
}

/// The scales of four groups of a whole panel, where a row has one absmax for each group. They are
/// words like any others.
template <class Format>
HWY_INLINE void pack_four_scales(const float* absmax, std::int64_t stride, Word* groups) {
  struct Scales : FormatBase<FloatRoute, 4, false> {
    static HWY_INLINE Floats arrange(Floats words) {
      return hn::Mul(words, splat(1 / Format::kUnit));
    }
  };
  for (std::int64_t lane = 0; lane < kPanel; lane += kLanes) {
    transpose_words<Scales, kGroupWords<Format>>(
        reinterpret_cast<const std::uint8_t*>(absmax + lane * stride),
        stride * std::int64_t{sizeof(float)}, groups + Format::kWords * kPanel + lane);
  }
}

/// One f32 group of a matrix whose rows run along the product's *columns*, so that nothing needs
/// transposing. `read(k, column, count, out)` gives a piece of row k.
template <class Read>
HWY_INLINE void pack_columns(std::int64_t panel, std::int64_t group, std::int64_t depth,
                             std::int64_t width, const Read& read, Word* out) {
  const std::int64_t rows = std::min(kGroup, depth - group * kGroup);
  const std::int64_t count = std::min(kPanel, width - panel * kPanel);
  if (rows < kGroup || count < kPanel) std::fill_n(out, kGroup * kPanel, 0.0F);
  for (std::int64_t i = 0; i < rows; ++i)
    read(group * kGroup + i, panel * kPanel, count, out + i * kPanel);
}

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
