// Packing a span's scales, and widening them again. span_scales-inl.hpp has the layout.
#include <algorithm>

#include "backends/cpu/kernel_table.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/products/span_scales.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/products/span_scales-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybit::cpu::HWY_NAMESPACE {
namespace {

static_assert(kSpanDepth == kTwoLevelSpan);

template <class T>
bool holds_exactly(const Tensor& floats) {
  bool exact = true;
  for_each_vector(0, floats.size(), [&](std::int64_t i, auto part) HWY_ATTR {
    if (!exact) return;
    const Floats value = part.load(floats.data<float>() + i);
    T narrow[kLanes];
    store_floats(value, narrow);
    exact = hn::AllTrue(df, hn::Eq(load_floats(narrow), value));
  });
  return exact;
}

/// out[i] = value(i, i % kPanel), for the vectors of a table.
template <class Value>
HWY_INLINE void fill_table(std::int64_t rows, float* HWY_RESTRICT out, const Value& value) {
  HWY_UNROLL(1)
  for (std::int64_t first = 0; first < rows * kPanel; first += kPanel) {
    ANYBIT_UNROLL(4)
    for (std::int64_t lane = 0; lane < kPanel; lane += kLanes)
      hn::Store(value(first + lane, lane), df, out + first + lane);
  }
}

/// A table of numbers, times a row of T and `factor`.
template <class T = Float16, class Number>
HWY_INLINE void fill_two_levels(std::int64_t rows, const std::byte* upper_level, float factor,
                                float* out, const Number& number) {
  Floats upper[kPanelVectors];
  ANYBIT_UNROLL(4)
  for (std::int64_t v = 0; v < kPanelVectors; ++v)
    upper[v] =
        hn::Mul(load_floats(reinterpret_cast<const T*>(upper_level) + v * kLanes), splat(factor));
  fill_table(rows, out, [&](std::int64_t i, std::int64_t lane) HWY_ATTR {
    if constexpr (std::is_same_v<decltype(number(i)), Ints>) {
      return hn::Mul(hn::ConvertTo(df, number(i)), upper[lane / kLanes]);
    } else {
      return hn::Mul(number(i), upper[lane / kLanes]);
    }
  });
}

/// The same for nibbles, whose bytes give two rows each.
HWY_INLINE void fill_from_nibbles(std::int64_t rows, const std::byte* table, float factor,
                                  float* HWY_RESTRICT out) {
  const auto* bytes = reinterpret_cast<const std::uint8_t*>(table);
  const auto* upper_level = reinterpret_cast<const Float16*>(table + rows / 2 * kPanel);
  ANYBIT_UNROLL(4)
  for (std::int64_t lane = 0; lane < kPanel; lane += kLanes) {
    const Floats once = hn::Mul(load_floats(upper_level + lane), splat(factor));
    const Floats twice = hn::Add(once, once);
    HWY_UNROLL(1)
    for (std::int64_t i = 0; i < rows / 2 * kPanel; i += kPanel) {
      const Ints both = load_widened(bytes + i + lane);
      const Floats low = hn::ConvertTo(df, hn::And(both, splat_int(15)));
      const Floats high = hn::ConvertTo(df, hn::ShiftRight<4>(both));
      hn::Store(hn::MulAdd(low, twice, once), df, out + 2 * i + lane);
      hn::Store(hn::MulAdd(high, twice, once), df, out + 2 * i + kPanel + lane);
    }
  }
}

template <class T>
HWY_INLINE Ints bytes_at(const std::byte* table, std::int64_t i) {
  return load_widened(reinterpret_cast<const T*>(table) + i);
}

HWY_INLINE void fill_from_floats(std::int64_t rows, const std::byte* table, DType dtype,
                                 float factor, float* out) {
  const auto fill = [&]<class T>(const T* from) HWY_ATTR {
    const Floats factors = splat(factor);
    fill_table(rows, out, [&](std::int64_t i, std::int64_t /*lane*/) HWY_ATTR {
      return hn::Mul(load_floats(from + i), factors);
    });
  };
  // A visitor would cost a call for each span.
  if (dtype == DType::f16) return fill(reinterpret_cast<const Float16*>(table));
  if (dtype == DType::bf16) return fill(reinterpret_cast<const BFloat16*>(table));
  fill(reinterpret_cast<const float*>(table));
}

/// A table of `ScaleStorage::nested`, whose columns begin at group `first` and every `stride`
/// after. The two levels are looked up one by one, and joined as vectors.
HWY_INLINE void fill_from_nested(std::int64_t rows, const StoredMatrix& in, std::int64_t first,
                                 std::int64_t stride, float factor, float* HWY_RESTRICT out) {
  const auto* codes = reinterpret_cast<const std::uint8_t*>(in.scales.raw());
  const auto* codebook = in.nested_code.data<float>();
  const auto* blocks = in.nested_scales.data<float>();
  const Floats offset = splat(*in.nested_offset.data<float>());
  for (const std::int64_t end = first + rows; first < end; first += 4, out += 4 * kPanel) {
    HWY_ALIGN float upper[4 * kPanel];
    for (std::int64_t column = 0; column < kPanel; ++column) {
      ANYBIT_UNROLL(4)
      for (std::int64_t row = 0; row < 4; ++row) {
        const auto group = static_cast<std::uint64_t>(first + column * stride + row);
        std::memcpy(out + row * kPanel + column, codebook + codes[group], sizeof(float));
        std::memcpy(upper + row * kPanel + column, blocks + group / kNestedBlock, sizeof(float));
      }
    }
    for (std::int64_t i = 0; i < 4 * kPanel; i += kLanes) {
      const Floats centred = hn::Mul(hn::Load(df, out + i), hn::Load(df, upper + i));
      hn::Store(hn::Mul(hn::Add(centred, offset), splat(factor)), df, out + i);
    }
  }
}

}  // namespace

SpanScales::SpanScales(const ops::QuantizedMatmul& op, float unit)
    : format_(op.format),
      width_(op.width()),
      depth_(op.depth()),
      padded_depth_(ceil_div(depth_, kBrickDepth) * kBrickDepth),
      upper_level_bytes_((format_.has_two_level_scales() ? 2 : 0) +
                         (format_.scale_storage == ScaleStorage::fp8 ? 4 : 0) +
                         (format_.has_two_level_offsets() ? 2 : 0)),
      shift_(shift_of(op)),
      factor_(1 / unit) {}

DType SpanScales::dtype_for(const StoredMatrix& in) const {
  const bool as_stored = in.scales.defined() && format_.scale_storage != ScaleStorage::nested;
  return as_stored ? in.scales.dtype() : DType::f32;
}

DType SpanScales::narrowest_dtype_for(const StoredMatrix& in) const {
  if (in.scales.defined() && in.scales.dtype() == DType::f32 && !in.offsets.defined()) {
    if (holds_exactly<BFloat16>(in.scales)) return DType::bf16;
    if (holds_exactly<Float16>(in.scales)) return DType::f16;
  }
  return dtype_for(in);
}

template <class T, class Read>
HWY_INLINE void SpanScales::pack_table(std::int64_t panel, std::int64_t span, T* out,
                                       const Read& read) const {
  const GroupIndex group_of(format_, depth_);
  const std::int64_t columns = std::min(kPanel, width_ - panel * kPanel);
  const std::int64_t all = rows(span);
  const std::int64_t inside = std::min(all, ((depth_ - span * kSpanDepth - 1) >> shift_) + 1);
  if (columns < kPanel || inside < all) std::fill_n(out, all * kPanel, T{});
  for (std::int64_t column = 0; column < columns; ++column) {
    for (std::int64_t row = 0; row < inside; ++row) {
      out[row * kPanel + column] =
          read(group_of(panel * kPanel + column, span * kSpanDepth + (row << shift_)));
    }
  }
}

void SpanScales::pack_floats(const StoredMatrix& in, std::int64_t panel, std::int64_t span,
                             float factor, float* out) const {
  const BlockScales scales(format_, in);
  const GroupIndex group_of(format_, depth_);
  const std::int64_t count = rows(span);
  // As much of the next panel's scales as this span is of this one, as one stream.
  const std::int64_t next = group_of((panel + 1) * kPanel, span * kSpanDepth * kPanel);
  const std::int64_t end = std::min(next + count * kPanel, group_of.count(width_));
  for (std::int64_t i = next; i < end; i += 16) hwy::Prefetch(scales.address(i));

  const bool nested = format_.scale_storage == ScaleStorage::nested;
  if ((in.scales.dtype() != DType::f32 && !nested) || format_.group != 1 << shift_ ||
      count % 4 != 0 || (panel + 1) * kPanel > width_ ||
      span * kSpanDepth + (count << shift_) > depth_) {
    return pack_table(panel, span, out, [&](std::int64_t group) { return scales[group] * factor; });
  }
  // The usual case. A stored row has these scales side by side, like words.
  const std::int64_t group = group_of(panel * kPanel, span * kSpanDepth);
  if (nested) return fill_from_nested(count, in, group, group_of(1, 0), factor, out);
  const std::int64_t stride = group_of(1, 0) * std::int64_t{sizeof(float)};
  const std::uint8_t* first = scales.address(group);
  for (std::int64_t row = 0; row < count; row += 4) {
    for (std::int64_t lane = 0; lane < kPanel; lane += kLanes) {
      transpose_words<4>(first + lane * stride + row * std::int64_t{sizeof(float)}, stride,
                         [&](int i, Floats four) HWY_ATTR {
                           hn::Store(hn::Mul(four, splat(factor)), df,
                                     out + (row + i) * kPanel + lane);
                         });
    }
  }
}

void SpanScales::pack_nibbles(const Tensor& stored, std::int64_t panel, std::int64_t span,
                              std::byte* out) const {
  const std::int64_t count = rows(span) / 2;
  for (std::int64_t column = 0, row = panel * kPanel; column < kPanel; ++column, ++row) {
    const std::int64_t first = (row * (depth_ / kSpanDepth) + span) * count;
    for (std::int64_t i = 0; i < count; ++i)
      out[i * kPanel + column] = row < width_ ? stored.raw()[first + i] : std::byte{};
  }
}

void SpanScales::pack(const StoredMatrix& in, DType dtype, std::int64_t panel, std::int64_t span,
                      std::byte* out) const {
  if (!in.scales.defined()) return;
  const std::int64_t count = rows(span) * kPanel;
  const auto copy_table = [&](const Tensor& stored, std::byte* to) HWY_ATTR {
    const auto copy = [&]<class T>(T) {
      const auto* from = reinterpret_cast<const T*>(stored.raw());
      pack_table(panel, span, reinterpret_cast<T*>(to),
                 [from](std::int64_t group) { return from[group]; });
    };
    if (is_floating(stored.dtype())) return visit_floating(stored.dtype(), copy);
    copy(std::uint8_t{});
  };
  if (dtype == DType::f32) {
    pack_floats(in, panel, span, factor_, reinterpret_cast<float*>(out));
  } else if (format_.scale_storage == ScaleStorage::nibbles) {
    pack_nibbles(in.scales, panel, span, out);
  } else if (dtype == in.scales.dtype()) {
    copy_table(in.scales, out);
  } else {
    HWY_ALIGN float wide[kMostFloats];
    pack_floats(in, panel, span, 1, wide);
    visit_floating(dtype,
                   [&]<class T>(T) { convert_floats(wide, count, reinterpret_cast<T*>(out)); });
  }
  out += scale_bytes(dtype, rows(span)) * kPanel;
  if (in.offsets.defined()) copy_table(in.offsets, out);
  out += count * offset_bytes(dtype);

  if (format_.scale_storage == ScaleStorage::fp8) {
    auto* factors = reinterpret_cast<float*>(out);
    for (std::int64_t row = panel * kPanel; row < (panel + 1) * kPanel; ++row)
      *factors++ = row < width_ ? in.nested_scales.data<float>()[row] : 0;
  }
  if (!format_.has_two_level_scales()) return;
  auto* upper = reinterpret_cast<Float16*>(out);
  for (const Tensor* stored : {&in.nested_scales, &in.nested_offset}) {
    for (std::int64_t row = panel * kPanel; stored->defined() && row < (panel + 1) * kPanel; ++row)
      *upper++ =
          row < width_ ? stored->data<Float16>()[row * (depth_ / kSpanDepth) + span] : Float16{};
  }
}

HWY_INLINE void SpanScales::widen_scales(const std::byte* packed, DType dtype, std::int64_t rows,
                                         float* out) const {
  const std::byte* upper = packed + rows * kPanel * (1 + offset_bytes(dtype));
  const float factor = factor_;
  if (is_floating(dtype)) {
    fill_from_floats(rows, packed, dtype, factor, out);
  } else if (format_.scale_storage == ScaleStorage::powers) {
    fill_table(rows, out, [&](std::int64_t i, std::int64_t /*lane*/) HWY_ATTR {
      const Ints bits = hn::ShiftLeft<23>(bytes_at<std::uint8_t>(packed, i));
      return hn::Mul(hn::BitCast(df, bits), splat(factor));
    });
  } else if (format_.scale_storage == ScaleStorage::nibbles) {
    fill_from_nibbles(rows, packed, factor, out);
  } else if (format_.scale_storage == ScaleStorage::fp8) {
    // As in `Fp8Format`, the bits make an f16 that is too small by a power of two.
    fill_two_levels<float>(
        rows, upper, factor / Fp8Format::kUnit, out, [&](std::int64_t i) HWY_ATTR {
          const Narrow<std::int16_t> d;
          const auto* codes = reinterpret_cast<const std::int8_t*>(packed) + i;
          const auto shifted =
              hn::ShiftLeft<7>(hn::PromoteTo(d, hn::LoadU(Narrow<std::int8_t>(), codes)));
          return from_f16(
              hn::BitCast(Narrow<std::uint16_t>(), hn::AndNot(hn::Set(d, 0x4000), shifted)));
        });
  } else {
    const Ints mask = splat_int(format_.offset_storage == OffsetStorage::shared ? 15 : -1);
    fill_two_levels(rows, upper, factor, out, [&](std::int64_t i) HWY_ATTR {
      return hn::And(bytes_at<std::int8_t>(packed, i), mask);
    });
  }
}

HWY_INLINE void SpanScales::widen_offsets(const std::byte* packed, DType dtype, std::int64_t rows,
                                          const float* scales, float* out) const {
  const std::byte* table = packed + rows * kPanel * size_of(dtype);
  const std::byte* upper = table + (rows * offset_bytes(dtype) + 2) * kPanel;
  switch (format_.offset_storage) {
    case OffsetStorage::none:
    case OffsetStorage::middle:
      return;
    case OffsetStorage::zero_points:
      return fill_table(rows, out, [&](std::int64_t i, std::int64_t /*lane*/) HWY_ATTR {
        const Floats zero_point = hn::ConvertTo(df, bytes_at<std::uint8_t>(table, i));
        return hn::Mul(hn::Load(df, scales + i), hn::Neg(zero_point));
      });
    case OffsetStorage::plain:
      return fill_from_floats(rows, table, dtype, 1, out);
    case OffsetStorage::two_level:
      return fill_two_levels(rows, upper, -1, out, [&](std::int64_t i) HWY_ATTR {
        return bytes_at<std::uint8_t>(table, i);
      });
    case OffsetStorage::shared:
      return fill_two_levels(rows, upper, -1, out, [&](std::int64_t i) HWY_ATTR {
        return hn::ShiftRight<4>(bytes_at<std::uint8_t>(packed, i));
      });
  }
}

Scales SpanScales::widen(const std::byte* packed, DType dtype, std::int64_t span,
                         float* buffer) const {
  if (format_.family == Family::floats) return {};
  const float* scales = dtype == DType::f32 ? reinterpret_cast<const float*>(packed) : buffer;
  if (dtype != DType::f32) widen_scales(packed, dtype, rows(span), buffer);
  // The middle is a bias, which the route takes off.
  if (format_.family != Family::affine || format_.offset_storage == OffsetStorage::middle)
    return {scales, nullptr, shift_};
  float* offsets = buffer + kMostFloats / 2;
  widen_offsets(packed, dtype, rows(span), scales, offsets);
  return {scales, offsets, shift_};
}

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
