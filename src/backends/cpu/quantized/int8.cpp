// Quantizing to and from evenly spaced codes. Rows are shared out among the threads; what needs
// whole columns is shared out in strips of columns, so that no two threads write to one place.
#include <algorithm>
#include <cmath>

#include "anybit/core/parallel.hpp"
#include "backends/cpu/kernel_table.hpp"
#include "ops/code_planes.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/quantized/int8.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/vectors-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybit::cpu::HWY_NAMESPACE {
namespace {

/// Columns per strip: a few cache lines of each row.
constexpr std::int64_t kStrip = 128;

/// NaN, which nothing reaches, stands for no threshold.
float limit_for(float threshold) { return threshold > 0 ? threshold : NAN; }

HWY_INLINE Floats without_outliers(Floats x, float limit) {
  return hn::IfThenZeroElse(hn::Ge(hn::Abs(x), splat(limit)), x);
}

HWY_INLINE Ints to_codes(Floats x, Floats factor) {
  const Floats scaled = hn::Mul(x, factor);
  return hn::NearestInt(hn::IfThenZeroElse(hn::IsNaN(scaled), scaled));
}

/// Returns the absmax.
template <class T>
float quantize_row(const T* x, std::int64_t count, float limit, std::int8_t* HWY_RESTRICT codes) {
  Ints largest = hn::Zero(di32);
  for_each_vector(0, count, [&](std::int64_t i, auto part) HWY_ATTR {
    largest = hn::Max(largest, magnitude_bits(without_outliers(part.load(x + i), limit)));
  });
  const float absmax = largest_magnitude(largest);
  const Floats factor = splat(ops::int8_factor(absmax));
  for_each_vector(0, count, [&](std::int64_t i, auto part) HWY_ATTR {
    part.store_bytes(to_codes(without_outliers(part.load(x + i), limit), factor), codes + i);
  });
  return absmax;
}

/// Calls `body(row, i, part, values)` for each vector of a strip, where i counts from `first`.
template <class Body>
HWY_INLINE void scan_strip(const Tensor& x, std::int64_t first, std::int64_t count,
                           const Body& body) {
  HWY_ALIGN float buffer[kStrip];
  const std::int64_t rows = x.shape().rows();
  for (std::int64_t row = 0; row < rows; ++row) {
    const float* values = as_floats(x, row * x.shape().columns() + first, count, buffer);
    for_each_vector(0, count, [&](std::int64_t i, auto part) HWY_ATTR {
      body(row, i, part, part.load(values + i));
    });
  }
}

void for_each_strip(const Shape& x, FunctionRef<void(std::int64_t, std::int64_t)> body) {
  parallel_for(x.columns(), kStrip * grain_for(kStrip * x.rows()),
               [&](std::int64_t begin, std::int64_t end) {
                 for (; begin < end; begin += kStrip) body(begin, std::min(kStrip, end - begin));
               });
}

/// Fills `columns`, and returns how many hold an outlier.
std::int64_t find_outlier_columns(const Tensor& x, float threshold,
                                  std::span<std::int64_t> columns) {
  std::fill(columns.begin(), columns.end(), -1);
  if (threshold == 0) return 0;
  for_each_strip(x.shape(), [&](std::int64_t first, std::int64_t count) HWY_ATTR {
    HWY_ALIGN float found[kStrip] = {};
    scan_strip(x, first, count, [&](std::int64_t, std::int64_t i, auto, Floats v) HWY_ATTR {
      store_floats(
          hn::IfThenElse(hn::Ge(hn::Abs(v), splat(threshold)), splat(1), load_floats(found + i)),
          found + i);
    });
    for (std::int64_t i = 0; i < count; ++i) {
      if (found[i] != 0) columns[static_cast<std::size_t>(first + i)] = first + i;
    }
  });
  const auto end = std::remove(columns.begin(), columns.end(), -1);
  std::fill(end, columns.end(), -1);
  return end - columns.begin();
}

void vectorwise_quant(const ops::Int8VectorwiseQuant& op, In<ops::Int8VectorwiseQuant> in,
                      Out<ops::Int8VectorwiseQuant> out) {
  const Tensor& x = in.x;
  const std::int64_t width = x.shape().columns();
  const std::span<std::int64_t> columns = out.outlier_columns.span<std::int64_t>();
  const auto outliers =
      columns.first(static_cast<std::size_t>(find_outlier_columns(x, op.threshold, columns)));
  parallel_for(x.shape().rows(), grain_for(width), [&](std::int64_t begin, std::int64_t end) {
    visit_floating(x.dtype(), [&]<class T>(T) {
      for (std::int64_t row = begin; row < end; ++row) {
        std::int8_t* codes = out.codes.data<std::int8_t>() + row * width;
        out.absmax.data<float>()[row] =
            quantize_row(x.data<T>() + row * width, width, limit_for(op.threshold), codes);
        for (const std::int64_t column : outliers) codes[column] = 0;
      }
    });
  });
}

void double_quant(const ops::Int8DoubleQuant& op, In<ops::Int8DoubleQuant> in,
                  Out<ops::Int8DoubleQuant> out) {
  vectorwise_quant({op.threshold}, {in.x}, {out.codes, out.absmax, out.outlier_columns});
  const Tensor& x = in.x;
  const std::int64_t width = x.shape().columns();
  const float limit = limit_for(op.threshold);
  for_each_strip(x.shape(), [&](std::int64_t first, std::int64_t count) HWY_ATTR {
    HWY_ALIGN float absmax[kStrip] = {};
    scan_strip(x, first, count, [&](std::int64_t, std::int64_t i, auto, Floats v) HWY_ATTR {
      const Ints largest =
          hn::Max(bits_of(load_floats(absmax + i)), magnitude_bits(without_outliers(v, limit)));
      store_floats(hn::BitCast(df, largest), absmax + i);
    });
    std::copy_n(absmax, count, out.column_absmax.data<float>() + first);
    HWY_ALIGN float factors[kStrip];
    std::transform(absmax, absmax + kStrip, factors, ops::int8_factor);
    std::int8_t* codes = out.column_codes.data<std::int8_t>() + first;
    scan_strip(x, first, count,
               [&](std::int64_t row, std::int64_t i, auto part, Floats v) HWY_ATTR {
                 part.store_bytes(to_codes(without_outliers(v, limit), load_floats(factors + i)),
                                  codes + row * width + i);
               });
  });
}

void quantize_block_int8(const ops::QuantizeBlockInt8& /*op*/, In<ops::QuantizeBlockInt8> in,
                         Out<ops::QuantizeBlockInt8> out) {
  const Tensor& x = in.x;
  const std::int64_t width = x.shape()[1];
  parallel_for(x.shape()[0], grain_for(width), [&](std::int64_t begin, std::int64_t end) {
    visit_floating(x.dtype(), [&]<class T>(T) {
      float* absmax = out.absmax.data<float>() + begin * out.absmax.shape()[1];
      for (std::int64_t row = begin * width; row < end * width; row += width) {
        for (std::int64_t i = 0; i < width; i += ops::kInt8Block) {
          *absmax++ = quantize_row(x.data<T>() + row + i, std::min(ops::kInt8Block, width - i), NAN,
                                   out.codes.data<std::int8_t>() + row + i);
        }
      }
    });
  });
}

/// One group of 64 values, which is also one run of codes.
HWY_INLINE void quantize_int5_group(const float* x, BFloat16& scale, std::uint8_t* planes) {
  constexpr std::int64_t kGroup = ops::QuantizeInt5::format.group;
  static_assert(kGroup == CodePlanes::kRun);
  // With its sign as the lowest bit, a float orders by its magnitude, and a negative one wins ties.
  auto furthest = hn::Zero(du32);
  for (std::int64_t i = 0; i < kGroup; i += kLanes) {
    const auto bits = hn::BitCast(du32, load_floats(x + i));
    furthest = hn::Max(furthest, hn::Or(hn::ShiftLeft<1>(bits), hn::ShiftRight<31>(bits)));
  }
  const std::uint32_t turned = hn::GetLane(hn::MaxOfLanes(du32, furthest));
  scale = BFloat16((turned < 2 ? 0 : std::bit_cast<float>(std::rotr(turned, 1))) / -16);
  std::uint8_t codes[kGroup];
  for (std::int64_t i = 0; i < kGroup; i += kLanes) {
    Floats level = hn::Div(load_floats(x + i), splat(static_cast<float>(scale)));
    level = hn::Min(hn::Max(hn::IfThenZeroElse(hn::IsNaN(level), level), splat(-16)), splat(15));
    FullVector().store_bytes(hn::Add(hn::NearestInt(level), splat_int(16)), codes + i);
  }
  ops::write_planes<5>(codes, kGroup, planes);
}

void quantize_int5(const ops::QuantizeInt5& /*op*/, In<ops::QuantizeInt5> in,
                   Out<ops::QuantizeInt5> out) {
  constexpr std::int64_t kGroup = ops::QuantizeInt5::format.group;
  const std::int64_t width = in.x.shape()[1];
  const std::int64_t groups = ceil_div(width, kGroup);
  parallel_for(
      in.x.shape()[0], grain_for(width), [&](std::int64_t begin, std::int64_t end) HWY_ATTR {
        std::vector<float> row(static_cast<std::size_t>(groups * kGroup));
        for (; begin < end; ++begin) {
          read_floats(in.x, begin * width, width, row.data());
          for (std::int64_t i = 0, group = begin * groups; i < groups; ++i, ++group) {
            quantize_int5_group(row.data() + i * kGroup, out.scales.data<BFloat16>()[group],
                                out.codes.data<std::uint8_t>() + group * CodePlanes(5).run_bytes());
          }
        }
      });
}

void vectorwise_dequant(const ops::Int8VectorwiseDequant& op, In<ops::Int8VectorwiseDequant> in,
                        const Tensor& out) {
  const Tensor& codes = in.codes;
  const std::int64_t width = codes.shape().columns();
  parallel_for(codes.shape().rows(), grain_for(width), [&](std::int64_t begin, std::int64_t end) {
    visit_floating(op.dtype, [&]<class T>(T) {
      for (std::int64_t row = begin; row < end; ++row) {
        scale_ints(codes.data<std::int8_t>() + row * width, width,
                   in.absmax.data<float>()[row] / 127, out.data<T>() + row * width);
      }
    });
  });
}

void mm_dequant(const ops::Int8MmDequant& /*op*/, In<ops::Int8MmDequant> in, const Tensor& out) {
  const std::int64_t width = in.products.shape().columns();
  parallel_for(in.products.shape().rows(), grain_for(width),
               [&](std::int64_t begin, std::int64_t end) HWY_ATTR {
                 HWY_ALIGN float buffer[kStrip] = {};
                 HWY_ALIGN float values[kStrip];
                 for (std::int64_t row = begin; row < end; ++row) {
                   for (std::int64_t first = 0; first < width; first += kStrip) {
                     const std::int64_t count = std::min(kStrip, width - first);
                     const float* bias =
                         in.bias.defined() ? as_floats(in.bias, first, count, buffer) : buffer;
                     const float* absmax = in.b_absmax.data<float>() + first;
                     scale_ints(in.products.data<std::int32_t>() + row * width + first, count,
                                in.a_absmax.data<float>()[row] / (127 * 127), values);
                     for_each_vector(0, count, [&](std::int64_t i, auto part) HWY_ATTR {
                       part.store(hn::MulAdd(part.load(values + i), part.load(absmax + i),
                                             part.load(bias + i)),
                                  values + i);
                     });
                     write_floats(values, count, out, row * width + first);
                   }
                 }
               });
}

}  // namespace

void add_int8(KernelTable& table) {
  table.add(vectorwise_quant);
  table.add(double_quant);
  table.add(quantize_block_int8);
  table.add(quantize_int5);
  table.add(vectorwise_dequant);
  table.add(mm_dequant);
}

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace anybit::cpu {
ANYBIT_CPU_FAMILY(add_int8)
}
#endif
