// The ops that are matrix products. Each is a format and a way to pack one group of its weights.
// Constant weights are packed once, in their own format; others group by group as they are used,
// which gives the same bits and needs no second copy.
#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "core/wired.hpp"

#include "anybit/core/parallel.hpp"
#include "backends/cpu/kernel_table.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/products.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/product-inl.hpp"
#include "backends/cpu/product_packing-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybit::cpu::HWY_NAMESPACE {
namespace {

using Tensors = std::span<const Tensor>;

/// Where an op has its operands. x is input 0.
struct Layout {
  std::int64_t width;  ///< Columns of the output.
  std::optional<std::size_t> bias;
  std::size_t first_weight;
  std::size_t weights;
  /// False where packing widens the weights, which would cost memory.
  bool pack_in_advance = true;
};

/// `make_packer(weight inputs)` gives a function `(panel, group, out)` that packs one group.
template <class Format, class MakePacker>
class ProductKernel final : public Kernel {
 public:
  ProductKernel(const KernelRequest& request, const Format& format, const Layout& layout,
                MakePacker make_packer)
      : format_(format),
        layout_(layout),
        make_packer_(std::move(make_packer)),
        groups_(ceil_div(request.type(0).shape.columns(), kGroup)),
        scratch_bytes_(product_scratch_bytes<typename Format::Route>(request.type(0).shape)) {
    bool constant = layout.pack_in_advance;
    for (std::size_t i = layout.first_weight; i < layout.first_weight + layout.weights; ++i) {
      constant = constant && (!request.inputs[i] || request.constant(i) != nullptr);
    }
    if (constant) pack_all(request.constants);
  }

  std::size_t scratch_bytes() const override { return scratch_bytes_; }

  bool absorbed(std::size_t input) const override {
    return packed_.defined() && input >= layout_.first_weight &&
           input < layout_.first_weight + layout_.weights;
  }

  void run(const KernelArgs& args) const override {
    const auto multiply_by = [&](GroupSource source) {
      multiply_floats(format_, source, args.inputs[0],
                      layout_.bias ? args.inputs[*layout_.bias] : Tensor(), args.outputs[0],
                      args.scratch);
    };
    if (packed_.defined()) {
      const Word* words = packed_.data<Word>();
      return multiply_by([&](std::int64_t panel, std::int64_t group, Word* /*buffer*/) {
        return words + (panel * groups_ + group) * kGroupWords<Format>;
      });
    }
    const auto pack = make_packer_(args.inputs.subspan(layout_.first_weight));
    multiply_by([&](std::int64_t panel, std::int64_t group, Word* buffer) HWY_ATTR {
      pack(panel, group, buffer);
      return buffer;
    });
  }

 private:
  void pack_all(Tensors inputs) {
    const auto pack = make_packer_(inputs.subspan(layout_.first_weight));
    const std::int64_t panels = ceil_div(layout_.width, kPanel);
    const Tensor packed = Tensor::empty(DType::f32, {panels, groups_, kGroupWords<Format>});
    parallel_for(panels, grain_for(groups_ * kGroupWords<Format>),
                 [&](std::int64_t begin, std::int64_t end) HWY_ATTR {
                   for (std::int64_t i = begin * groups_; i < end * groups_; ++i) {
                     pack(i / groups_, i % groups_, packed.data<Word>() + i * kGroupWords<Format>);
                   }
                 });
    packed_ = as_weights(packed);
  }

  Format format_;
  Layout layout_;
  MakePacker make_packer_;
  std::int64_t groups_;
  std::size_t scratch_bytes_;
  Tensor packed_;
};

template <class Format, class MakePacker>
std::unique_ptr<Kernel> product(const KernelRequest& request, const Format& format,
                                const Layout& layout, MakePacker make_packer) {
  return std::make_unique<ProductKernel<Format, MakePacker>>(request, format, layout,
                                                             std::move(make_packer));
}

std::unique_ptr<Kernel> linear(const ops::Linear& /*op*/, const KernelRequest& request) {
  const std::int64_t width = request.type(1).shape[0];
  return visit_floating(request.type(1).dtype, [&]<class T>(T) {
    return product(request, DenseFormat<T>(), {width, 2, 1, 1}, [width](Tensors in) {
      return [rows = StoredRows(in[0], width)](std::int64_t panel, std::int64_t group, Word* out)
                 HWY_ATTR { rows.template pack<DenseFormat<T>>(panel, group, out); };
    });
  });
}

/// Always in the same pieces, whose sums are added in order, whatever the number of threads.
class DotKernel final : public Kernel {
 public:
  void run(const KernelArgs& args) const override {
    std::array<double, 64> sums{};
    const std::int64_t size = args.inputs[0].size();
    const std::int64_t piece = std::max(4 * kGrain, ceil_div(size, std::ssize(sums)));
    visit_floating(args.inputs[0].dtype(), [&]<class T>(T) {
      const T* a = args.inputs[0].data<T>();
      const T* b = args.inputs[1].data<T>();
      parallel_for(ceil_div(size, piece), 1, [&](std::int64_t begin, std::int64_t end) HWY_ATTR {
        const auto term = [&](std::int64_t i, auto part)
                              HWY_ATTR { return hn::Mul(part.load(a + i), part.load(b + i)); };
        for (std::int64_t i = begin; i < end; ++i) {
          sums[static_cast<std::size_t>(i)] =
              sum_over(i * piece, std::min((i + 1) * piece, size), term);
        }
      });
      *args.outputs[0].data<T>() =
          static_cast<T>(static_cast<float>(std::accumulate(sums.begin(), sums.end(), 0.0)));
    });
  }
};

std::unique_ptr<Kernel> matmul(const ops::Matmul& /*op*/, const KernelRequest& request) {
  const Shape& b = request.type(1).shape;
  if (b.rank() == 1) return std::make_unique<DotKernel>();
  const Layout layout{b[1], std::nullopt, 1, 1, /*pack_in_advance=*/false};
  return product(request, DenseFormat<float>(), layout, [](Tensors in) {
    return [&matrix = in[0]](std::int64_t panel, std::int64_t group, Word* out) {
      const std::int64_t depth = matrix.shape()[0];
      const std::int64_t width = matrix.shape()[1];
      visit_floating(matrix.dtype(), [&]<class T>(T) HWY_ATTR {
        const T* data = matrix.data<T>();
        const auto read = [&](std::int64_t k, std::int64_t column, std::int64_t count,
                              float* to) HWY_ATTR {
          const T* ahead = data + std::min(k + kGroup, depth - 1) * width + column;
          for (std::int64_t i = 0; i < count; i += 16) hwy::Prefetch(ahead + i);
          convert_floats(data + k * width + column, count, to);
        };
        pack_columns(panel, group, depth, width, read, out);
      });
    };
  });
}

std::unique_ptr<Kernel> matmul_block_int8(const ops::MatmulBlockInt8& /*op*/,
                                          const KernelRequest& request) {
  static_assert(ops::kInt8Block == kGroup);
  const std::int64_t width = request.type(2).shape[0];
  return product(request, Int8Format(), {width, 1, 2, 2}, [width](Tensors in) {
    return [rows = StoredRows(in[0], width), absmax = in[1].data<float>(),
            groups = in[1].shape()[1]](std::int64_t panel, std::int64_t group, Word* out) HWY_ATTR {
      const auto scale = [&](std::int64_t row) { return absmax[row * groups + group]; };
      pack_scales<Int8Format>(panel, rows.rows, scale, out);
      rows.pack<Int8Format>(panel, group, out);
    };
  });
}

/// The codes stay 4 bits wide until they are in a register.
template <class Format>
std::unique_ptr<Kernel> matmul_nibbles(const ops::Matmul4Bit& op, const KernelRequest& request) {
  const std::int64_t width = op.shape[0];
  const std::int64_t depth = op.shape[1];
  const int block_shift = std::countr_zero(static_cast<std::uint64_t>(op.blocksize));
  return product(request, Format(op.type), {width, 1, 2, 5}, [=](Tensors in) {
    return [=, rows = StoredRows(in[0], width), absmax = BlockScales(in.subspan(1))](
               std::int64_t panel, std::int64_t group, Word* out) HWY_ATTR {
      const auto scale = [&](std::int64_t row) {
        return absmax[(row * depth + group * kGroup) >> block_shift];
      };
      pack_scales<Format>(panel, width, scale, out);
      rows.template pack<Format>(panel, group, out);
    };
  });
}

/// For shapes in which a group would span two scales: each group is dequantized to f32 first.
std::unique_ptr<Kernel> matmul_4bit_irregular(const ops::Matmul4Bit& op,
                                              const KernelRequest& request) {
  const Layout layout{op.shape[0], 1, 2, 5, /*pack_in_advance=*/false};
  return product(request, DenseFormat<float>(), layout, [op](Tensors in) {
    return [width = op.shape[0], depth = op.shape[1],
            reader = NibbleReader(op.type, op.blocksize, in)](
               std::int64_t panel, std::int64_t group, Word* out) HWY_ATTR {
      const std::int64_t count = std::min(kGroup, depth - group * kGroup);
      for (std::int64_t lane = 0; lane < kPanel; lane += kLanes) {
        const std::int64_t row = panel * kPanel + lane;
        float rows[kLanes][kGroup];
        if (count < kGroup || row + kLanes > width) std::memset(rows, 0, sizeof(rows));
        for (std::int64_t i = 0; i < std::min(kLanes, width - row); ++i) {
          reader.read((row + i) * depth + group * kGroup, count, rows[i]);
        }
        transpose_words<DenseFormat<float>>(reinterpret_cast<const std::uint8_t*>(rows),
                                            sizeof(rows[0]), out + lane);
      }
    };
  });
}

/// x · W: the stored rows run along the output, so they are dequantized straight into a group.
std::unique_ptr<Kernel> matmul_4bit_backward(const ops::Matmul4Bit& op,
                                             const KernelRequest& request) {
  const Layout layout{op.shape[1], 1, 2, 5, /*pack_in_advance=*/false};
  return product(request, DenseFormat<float>(), layout, [op](Tensors in) {
    return [depth = op.shape[0], width = op.shape[1],
            reader = NibbleReader(op.type, op.blocksize, in)](
               std::int64_t panel, std::int64_t group, Word* out) HWY_ATTR {
      const auto read = [&](std::int64_t k, std::int64_t column, std::int64_t count, float* to)
                            HWY_ATTR {
                              reader.prefetch((k + kGroup) * width + column);
                              reader.read(k * width + column, count, to);
                            };
      pack_columns(panel, group, depth, width, read, out);
    };
  });
}

std::unique_ptr<Kernel> matmul_4bit(const ops::Matmul4Bit& op, const KernelRequest& request) {
  if (op.backward) return matmul_4bit_backward(op, request);
  if (op.blocksize < kGroup || op.shape[1] % kGroup != 0) return matmul_4bit_irregular(op, request);
  if (op.precision == Precision::fast) return matmul_nibbles<FastNibbles>(op, request);
  return matmul_nibbles<ExactNibbles>(op, request);
}

}  // namespace

void add_products(KernelTable& table) {
  table.add(linear);
  table.add(matmul);
  table.add(matmul_block_int8);
  table.add(matmul_4bit);
}

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace anybit::cpu {
ANYBIT_CPU_FAMILY(add_products)
}
#endif
