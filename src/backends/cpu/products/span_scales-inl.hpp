// The scales that come before a span's bricks. Generation is bound by bytes, so they stay as narrow
// as they were stored, and become floats only for the span at hand. They are up to four tables,
// each with kPanel columns:
//
//   scales          a row for each group; of nibbles, for every two
//   offsets         the same, if any are stored
//   nested_scales   one row of f16, for two-level scales; or of f32, for those in fp8
//   nested_offset   the same for two-level offsets
//
// A table of scales in f32 is used where it lies.
#if defined(ANYBIT_CPU_PRODUCTS_SPAN_SCALES_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ANYBIT_CPU_PRODUCTS_SPAN_SCALES_INL
#undef ANYBIT_CPU_PRODUCTS_SPAN_SCALES_INL
#else
#define ANYBIT_CPU_PRODUCTS_SPAN_SCALES_INL
#endif

#include "backends/cpu/products/packing-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybit::cpu::HWY_NAMESPACE {

class SpanScales {
 public:
  /// The most floats that a span's scales and offsets take, packed or widened.
  static constexpr std::int64_t kMostFloats = 2 * (kSpanDepth / 16) * kPanel;

  /// For a product without scales.
  SpanScales() = default;
  /// A decoded weight of `unit` stands for its stored scale.
  SpanScales(const ops::QuantizedMatmul& op, float unit);

  /// As in `Scales`: the most weights that never lie in two groups, or in two spans.
  static int shift_of(const ops::QuantizedMatmul& op) {
    const std::int64_t flattened = op.format.family == Family::lookup ? op.depth() : 0;
    return std::countr_zero(static_cast<std::uint64_t>(kSpanDepth | op.format.group | flattened));
  }

  /// What the scales are packed as. The other members take it as `dtype`.
  DType dtype_for(const StoredMatrix& in) const;
  /// The same, or 16 bits if they hold each f32 exactly, as they do the absmax of 16-bit weights.
  DType narrowest_dtype_for(const StoredMatrix& in) const;

  std::int64_t bytes(DType dtype, std::int64_t span) const {
    return (scale_bytes(dtype, rows(span)) + rows(span) * offset_bytes(dtype) +
            upper_level_bytes_) *
           kPanel;
  }
  /// Past an edge of the matrix they are zero.
  void pack(const StoredMatrix& in, DType dtype, std::int64_t panel, std::int64_t span,
            std::byte* out) const;
  /// `buffer` has room for kMostFloats.
  Scales widen(const std::byte* packed, DType dtype, std::int64_t span, float* buffer) const;

 private:
  std::int64_t rows(std::int64_t span) const {
    const std::int64_t depth =
        std::clamp<std::int64_t>(padded_depth_ - span * kSpanDepth, 0, kSpanDepth);
    return (depth + (1 << shift_) - 1) >> shift_;
  }
  /// Of one column.
  std::int64_t scale_bytes(DType dtype, std::int64_t rows) const {
    return format_.scale_storage == ScaleStorage::nibbles ? rows / 2 : rows * size_of(dtype);
  }
  std::int64_t offset_bytes(DType dtype) const {
    if (format_.offset_storage == OffsetStorage::plain) return size_of(dtype);
    return format_.offset_storage == OffsetStorage::zero_points ||
                   format_.offset_storage == OffsetStorage::two_level
               ? 1
               : 0;
  }
  void pack_floats(const StoredMatrix& in, std::int64_t panel, std::int64_t span, float factor,
                   float* out) const;
  void pack_nibbles(const Tensor& stored, std::int64_t panel, std::int64_t span,
                    std::byte* out) const;
  template <class T, class Read>
  void pack_table(std::int64_t panel, std::int64_t span, T* out, const Read& read) const;
  void widen_scales(const std::byte* packed, DType dtype, std::int64_t rows, float* out) const;
  void widen_offsets(const std::byte* packed, DType dtype, std::int64_t rows, const float* scales,
                     float* out) const;

  WeightFormat format_;
  std::int64_t width_ = 0;
  std::int64_t depth_ = 0;
  std::int64_t padded_depth_ = 0;
  std::int64_t upper_level_bytes_ = 0;
  int shift_ = Scales().shift;
  float factor_ = 1;
};

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
