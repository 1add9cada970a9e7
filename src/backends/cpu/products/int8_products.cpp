// LLM.int8's products, of 8-bit codes with 8-bit codes. Without VNNI or Arm's dot product, codes
// are widened to 16 bits before they are multiplied: the older byte multiply-add of x86 saturates,
// and would be wrong.
#include <algorithm>
#include <cstring>
#include <numeric>

#include "anybit/core/parallel.hpp"
#include "backends/cpu/kernel_table.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/products/int8_products.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/products/byte_routes-inl.hpp"
#include "backends/cpu/products/loop-inl.hpp"
#include "backends/cpu/products/packing-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybit::cpu::HWY_NAMESPACE {
namespace {

/// Takes the totals of a task, which are as yet unscaled.
using Sink = FunctionRef<void(const Task& task, Word* totals)>;

#if ANYBIT_BYTE_PRODUCTS
/// ByteRoute for codes on both sides, as CodesRoute is in 16 bits.
struct ByteCodesRoute : ByteRoute {
  static constexpr int kTileRows = kHas32Registers ? 6 : 3;

  static HWY_INLINE void prepare(const std::int8_t* x, const Grouping& /*grouping*/, Chunk& chunk) {
    std::memcpy(chunk.values, x, kBrickDepth);
    chunk.groups[0].start = times(-kByteOffset, std::accumulate(x, x + kBrickDepth, 0));
  }
  static HWY_INLINE Floats finish(Sum sum, Floats /*scale*/, const Chunk& /*x*/, int /*group*/,
                                  Floats total) {
    return hn::BitCast(df, hn::Add(sum, bits_of(total)));
  }
};
static_assert(sizeof(ByteRoute::Chunk) <= sizeof(IntegerRoute::Chunk));
#endif

/// What a kernel is given besides its tensors.
struct Means {
  std::byte* scratch;
  Extensions extensions;
};

template <Format F>
void multiply_codes(const Tensor& a, const Tensor& b, Sink sink, std::byte* scratch) {
  const std::int64_t depth = a.shape().columns();
  const StoredRows weights(b, b.shape()[0]);
  const auto prepare = [&](const Slabs& slabs) {
    prepare_rows(slabs, depth, [&](std::int64_t row, std::int64_t first, std::int64_t stride) {
      prepare_chunks<typename F::Arithmetic>(a.data<std::int8_t>() + row * depth, depth, {},
                                             reinterpret_cast<ChunkOf<F>*>(scratch) + first,
                                             stride);
    });
  };
  share_out(a.shape(), ceil_div(weights.rows, kPanel), prepare,
            [&](const Task& task, Word* totals) {
              HWY_ALIGN Word buffer[kBrickWords<F>];
              const auto source = [&](std::int64_t brick) HWY_ATTR {
                weights.pack<F>(task.panel, brick, buffer);
                return BrickRun{buffer, weights.upcoming(task.panel, brick, F::kWords)};
              };
              multiply_panel(F(), source, task, scratch, totals);
              sink(task, totals);
            });
}

std::int32_t dot(const std::int8_t* a, const std::int8_t* b, std::int64_t depth) {
  using Split = Int8Format<CodesRoute, false>;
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
void multiply_exactly(const Tensor& a, const Tensor& b, Sink sink, Means means) {
  if (a.shape().rows() != 1) {
#if ANYBIT_BYTE_PRODUCTS
    using Bytewise = ByteCodes<ByteCodesRoute, kByteOffset != 0, false>;
    if (means.extensions.dot_products) return multiply_codes<Bytewise>(a, b, sink, means.scratch);
#endif
    if constexpr (!ANYBIT_VNNI)
      return multiply_codes<Int8Format<CodesRoute, false>>(a, b, sink, means.scratch);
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
      sink({.panel = column / kPanel, .rows = 1}, totals);
    }
  };
  parallel_for(ceil_div(width, kPanel), grain_for(depth * kPanel / 8), panels);
}

void int8_matmul(In<ops::Int8Matmul> in, const Tensor& out, Means means) {
  const std::int64_t width = out.shape().columns();
  const auto sink = [&](const Task& task, const Word* totals) {
    const std::int64_t column = task.panel * kPanel;
    const auto bytes = static_cast<std::size_t>(std::min(kPanel, width - column)) * sizeof(Word);
    for (std::int64_t i = 0; i < task.rows; ++i) {
      std::memcpy(out.data<std::int32_t>() + (task.first_row + i) * width + column,
                  totals + i * kPanel, bytes);
    }
  };
  multiply_exactly(in.a, in.b, sink, means);
}

/// totals += x[:, outlier columns] · b[:, outlier columns]ᵀ
void add_outliers(In<ops::Int8MixedMatmul> in, const Task& task, Word* totals) {
  const std::int64_t depth = in.b.shape()[1];
  const std::int64_t column = task.panel * kPanel;
  const std::int64_t count = std::min(kPanel, in.b.shape()[0] - column);
  const std::int8_t* b = in.b.data<std::int8_t>() + column * depth;
  for (std::int64_t outlier = 0; outlier < in.outlier_columns.size(); ++outlier) {
    const std::int64_t k = ops::index_at(in.outlier_columns, outlier);
    if (k < 0) continue;
    HWY_ALIGN float weights[kPanel] = {};
    for (std::int64_t i = 0; i < count; ++i) weights[i] = b[i * depth + k];
    visit_floating(in.x.dtype(), [&]<class T>(T) HWY_ATTR {
      for (std::int64_t r = 0; r < task.rows; ++r) {
        const Floats x =
            splat(static_cast<float>(in.x.data<T>()[(task.first_row + r) * depth + k]));
        for (std::int64_t i = 0; i < kPanel; i += kLanes) {
          Word* total = totals + r * kPanel + i;
          store_floats(hn::MulAdd(x, load_floats(weights + i), load_floats(total)), total);
        }
      }
    });
  }
}

/// Without x, there are no outliers.
void int8_mixed_matmul(In<ops::Int8MixedMatmul> in, const Tensor& out, Means means) {
  const bool in_integers = in.a.shape().columns() < (1 << 17);  // Longer sums are kept in floats.
  const auto sink = [&](const Task& task, Word* totals) HWY_ATTR {
    const float* a_absmax = in.a_absmax.data<float>() + task.first_row;
    for (std::int64_t i = 0; i < task.rows * kPanel; i += kLanes) {
      const Floats total = load_floats(totals + i);
      store_floats(hn::Mul(in_integers ? hn::ConvertTo(df, bits_of(total)) : total,
                           splat(a_absmax[i / kPanel] / 127)),
                   totals + i);
    }
    if (in.x.defined()) add_outliers(in, task, totals);
    HWY_ALIGN float scales[kPanel] = {};
    const std::int64_t column = task.panel * kPanel;
    for (std::int64_t i = 0; i < std::min(kPanel, in.b_absmax.size() - column); ++i)
      scales[i] = in.b_absmax.data<float>()[column + i] / 127;
    for (std::int64_t i = 0; i < task.rows * kPanel; i += kLanes) {
      store_floats(hn::Mul(load_floats(totals + i), load_floats(scales + i % kPanel)), totals + i);
    }
    add_bias(task, in.bias, totals);
    store_totals(task, totals, Tensor(), out);
  };
  if (in_integers) return multiply_exactly(in.a, in.b, sink, means);
  multiply_codes<Int8Format<IntegerRoute, false>>(in.a, in.b, sink, means.scratch);
}

void int8_scaled_matmul(In<ops::Int8ScaledMatmul> in, const Tensor& out, Means means) {
  int8_mixed_matmul({in.a, in.bias, in.b, in.b_absmax, in.a_absmax, Tensor(), Tensor()}, out,
                    means);
}

template <class Op, auto kFunction>
class CodesKernel final : public Kernel {
 public:
  static std::unique_ptr<Kernel> make(const Op& /*op*/, const KernelRequest& request,
                                      Extensions extensions) {
    return std::make_unique<CodesKernel>(request.type(Op::at.a).shape, extensions);
  }
  CodesKernel(const Shape& a, Extensions extensions)
      : scratch_bytes_(prepared_bytes(a, sizeof(IntegerRoute::Chunk))), extensions_(extensions) {}
  std::size_t scratch_bytes() const override { return scratch_bytes_; }
  void run(const KernelArgs& args) const override {
    kFunction(ops::named_inputs<Op>(args.inputs), args.outputs.front(),
              {args.scratch, extensions_});
  }

 private:
  std::size_t scratch_bytes_;
  Extensions extensions_;
};

}  // namespace

void add_int8_products(KernelTable& table) {
  table.add(CodesKernel<ops::Int8Matmul, int8_matmul>::make);
  table.add(CodesKernel<ops::Int8ScaledMatmul, int8_scaled_matmul>::make);
  table.add(CodesKernel<ops::Int8MixedMatmul, int8_mixed_matmul>::make);
}

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace anybit::cpu {
ANYBIT_CPU_FAMILY(add_int8_products)
}
#endif
