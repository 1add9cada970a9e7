// Products on 8-bit weights. Without VNNI or Arm's dot product, codes are widened to 16 bits before
// they are multiplied: the older byte multiply-add of x86 saturates, and would be wrong.
#include <algorithm>
#include <cstring>

#include "anybit/core/parallel.hpp"
#include "backends/cpu/kernel_table.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/int8_products.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/product_kernel-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybit::cpu::HWY_NAMESPACE {
namespace {

template <class Route>
std::unique_ptr<Kernel> matmul_8bit_forward(const KernelRequest& request) {
  static_assert(ops::kInt8Block == kGroup);
  using Format = Int8Format<Route, true>;
  const std::int64_t width = request.type(2).shape[0];
  return product(request, Format(), {width, 1, 2, 2}, [width](Tensors in) {
    return [rows = StoredRows(in[0], width), absmax = ops::Int8Scales(in[1])](
               std::int64_t panel, std::int64_t group, Word* out) HWY_ATTR {
      pack_scales<Format>(
          panel, rows.rows, [&](std::int64_t row) { return absmax.at(row, group * kGroup); }, out);
      rows.template pack<Format>(panel, group, out);
    };
  });
}

std::unique_ptr<Kernel> matmul_8bit(const ops::Matmul8Bit& op, const KernelRequest& request) {
  if (!op.backward) {
    return op.precision == Precision::fast ? matmul_8bit_forward<IntegerRoute>(request)
                                           : matmul_8bit_forward<FloatRoute>(request);
  }
  const std::int64_t depth = request.type(2).shape[0];
  const std::int64_t width = request.type(2).shape[1];
  return product(
      request, DenseFormat<float>(), {width, 1, 2, 2, /*pack_in_advance=*/false}, [=](Tensors in) {
        return [=, codes = in[0].data<std::int8_t>(), absmax = ops::Int8Scales(in[1])](
                   std::int64_t panel, std::int64_t group, Word* out) HWY_ATTR {
          const auto read = [&](std::int64_t k, std::int64_t column, std::int64_t count,
                                float* to) HWY_ATTR {
            hwy::Prefetch(codes + std::min(k + kGroup, depth - 1) * width + column);
            scale_ints(codes + k * width + column, count, absmax.at(k, column) / 127, to);
          };
          pack_columns(panel, group, depth, width, read, out);
        };
      });
}

#if ANYBIT_VNNI || ANYBIT_NEON
struct ByteFormat : Decoded<ByteRoute> {
  static HWY_INLINE Floats arrange(Floats words) {
    return hn::BitCast(df, hn::Xor(hn::BitCast(du8, words), hn::Set(du8, kByteOffset)));
  }
};
#endif

/// Codes times codes. The totals that `sink` gets are as yet unscaled.
template <class Format>
void multiply_codes(const Tensor& a, const Tensor& b, RowSink sink, std::byte* scratch) {
  using Route = typename Format::Route;
  const std::int64_t depth = a.shape().columns();
  const StoredRows rows(b, b.shape()[0]);
  const auto source = [&](std::int64_t panel, std::int64_t group, Word* buffer) HWY_ATTR {
    rows.pack<Format>(panel, group, buffer);
    return Group{buffer, rows.upcoming<Format>(panel, group)};
  };
  const auto prepare = [&](std::int64_t first, std::int64_t count, typename Route::Row* to) {
    prepare_rows<Route>(a.data<std::int8_t>() + first * depth, count, depth, to);
  };
  multiply(Format(), source, a.shape(), rows.rows, prepare, sink, scratch);
}

std::int32_t dot(const std::int8_t* a, const std::int8_t* b, std::int64_t depth) {
  using Split = Int8Format<WholeRoute, false>;
  const hn::ScalableTag<std::int8_t> d;
  PairSums even;
  PairSums odd;
  std::int64_t k = 0;
  for (; k + 4 * kLanes <= depth; k += 4 * kLanes) {
    __builtin_prefetch(b + k + 2048);
    auto x = Split::decode(hn::BitCast(df, hn::LoadU(d, a + k)), 0);
    auto w = Split::decode(hn::BitCast(df, hn::LoadU(d, b + k)), 0);
    even.add(w[0], x[0]);
    odd.add(w[1], x[1]);
  }
  std::int32_t sum = hn::GetLane(hn::SumOfLanes(di32, hn::Add(even.total(), odd.total())));
  for (; k < depth; ++k) sum += a[k] * b[k];
  return sum;
}

/// With totals that are exact 32-bit integers. Their order of summing does not matter, so a single
/// row can read the weights as the one stream that they are.
void multiply_whole(const Tensor& a, const Tensor& b, RowSink sink, std::byte* scratch) {
  if (a.shape().rows() != 1) {
#if ANYBIT_VNNI
    return multiply_codes<ByteFormat>(a, b, sink, scratch);
#else
#if ANYBIT_NEON
    if (has_byte_products()) return multiply_codes<ByteFormat>(a, b, sink, scratch);
#endif
    return multiply_codes<Int8Format<WholeRoute, false>>(a, b, sink, scratch);
#endif
  }
  const std::int64_t width = b.shape()[0];
  const std::int64_t depth = b.shape()[1];
  const auto panels = [&](std::int64_t begin, std::int64_t end) HWY_ATTR {
    for (std::int64_t column = begin * kPanel; column < end * kPanel; column += kPanel) {
      HWY_ALIGN Word totals[kPanel] = {};
      for (std::int64_t i = 0; i < std::min(kPanel, width - column); ++i) {
        const std::int32_t sum =
            dot(a.data<std::int8_t>(), b.data<std::int8_t>() + (column + i) * depth, depth);
        std::memcpy(totals + i, &sum, sizeof(sum));
      }
      sink(0, 1, column, totals);
    }
  };
  parallel_for(ceil_div(width, kPanel), grain_for(depth * kPanel / 8), panels);
}

void run_whole(const KernelArgs& args) {
  const Tensor& out = args.outputs[0];
  const std::int64_t width = out.shape().columns();
  const auto sink = [&](std::int64_t row, std::int64_t rows, std::int64_t column,
                        const Word* totals) {
    const auto bytes = static_cast<std::size_t>(std::min(kPanel, width - column)) * sizeof(Word);
    for (std::int64_t i = 0; i < rows; ++i) {
      std::memcpy(out.data<std::int32_t>() + (row + i) * width + column, totals + i * kPanel,
                  bytes);
    }
  };
  multiply_whole(args.inputs[0], args.inputs[1], sink, args.scratch);
}

/// totals += x[:, outlier columns] · b[:, outlier columns]ᵀ, for the inputs of Int8MixedMatmul.
void add_outliers(Tensors in, std::int64_t row, std::int64_t rows, std::int64_t column,
                  Word* totals) {
  const std::int64_t depth = in[2].shape()[1];
  const std::int64_t count = std::min(kPanel, in[2].shape()[0] - column);
  const std::int8_t* b = in[2].data<std::int8_t>() + column * depth;
  for (std::int64_t outlier = 0; outlier < in[6].size(); ++outlier) {
    const std::int64_t k = ops::index_at(in[6], outlier);
    if (k < 0) continue;
    HWY_ALIGN float weights[kPanel] = {};
    for (std::int64_t i = 0; i < count; ++i) weights[i] = b[i * depth + k];
    visit_floating(in[5].dtype(), [&]<class T>(T) HWY_ATTR {
      for (std::int64_t r = 0; r < rows; ++r) {
        const Floats x = splat(static_cast<float>(in[5].data<T>()[(row + r) * depth + k]));
        for (std::int64_t i = 0; i < kPanel; i += kLanes) {
          Word* total = totals + r * kPanel + i;
          store_floats(hn::MulAdd(x, load_floats(weights + i), load_floats(total)), total);
        }
      }
    });
  }
}

/// Int8ScaledMatmul, or with its two further inputs Int8MixedMatmul.
void run_scaled(const KernelArgs& args) {
  const Tensors in = args.inputs;
  const bool whole = in[0].shape().columns() < (1 << 17);  // Longer sums are kept in floats.
  const auto sink = [&](std::int64_t row, std::int64_t rows, std::int64_t column,
                        Word* totals) HWY_ATTR {
    const float* a_absmax = in[4].data<float>() + row;
    for (std::int64_t i = 0; i < rows * kPanel; i += kLanes) {
      const Floats total = load_floats(totals + i);
      store_floats(hn::Mul(whole ? hn::ConvertTo(df, bits_of(total)) : total,
                           splat(a_absmax[i / kPanel] / 127)),
                   totals + i);
    }
    if (in.size() > 5) add_outliers(in, row, rows, column, totals);
    HWY_ALIGN float scales[kPanel] = {};
    for (std::int64_t i = 0; i < std::min(kPanel, in[3].size() - column); ++i)
      scales[i] = in[3].data<float>()[column + i] / 127;
    for (std::int64_t i = 0; i < rows * kPanel; i += kLanes) {
      store_floats(hn::Mul(load_floats(totals + i), load_floats(scales + i % kPanel)), totals + i);
    }
    store_totals(totals, row, rows, column, in[1], args.outputs[0]);
  };
  if (whole) return multiply_whole(in[0], in[2], sink, args.scratch);
  multiply_codes<Int8Format<IntegerRoute, false>>(in[0], in[2], sink, args.scratch);
}

class CodesKernel final : public Kernel {
 public:
  CodesKernel(const KernelRequest& request, void (*function)(const KernelArgs&))
      : function_(function),
        scratch_bytes_(product_scratch_bytes<IntegerRoute>(request.type(0).shape)) {}
  std::size_t scratch_bytes() const override { return scratch_bytes_; }
  void run(const KernelArgs& args) const override { function_(args); }

 private:
  void (*function_)(const KernelArgs&);
  std::size_t scratch_bytes_;
};

template <class Op, void (*kFunction)(const KernelArgs&)>
std::unique_ptr<Kernel> on_codes(const Op& /*op*/, const KernelRequest& request) {
  return std::make_unique<CodesKernel>(request, kFunction);
}

}  // namespace

void add_int8_products(KernelTable& table) {
  table.add(matmul_8bit);
  table.add(on_codes<ops::Int8Matmul, run_whole>);
  table.add(on_codes<ops::Int8ScaledMatmul, run_scaled>);
  table.add(on_codes<ops::Int8MixedMatmul, run_scaled>);
}

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace anybit::cpu {
ANYBIT_CPU_FAMILY(add_int8_products)
}
#endif
