// Products on 4-bit weights, straight from the stored bytes.
#include <algorithm>

#include "anybit/core/parallel.hpp"
#include "backends/cpu/kernel_table.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/four_bit_products.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/nibble_formats-inl.hpp"
#include "backends/cpu/product_kernel-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybit::cpu::HWY_NAMESPACE {
namespace {

/// The codes stay 4 bits wide until they are in a register.
template <class Format>
std::unique_ptr<Kernel> matmul_nibbles(const ops::Matmul4Bit& op, const KernelRequest& request) {
  const std::int64_t width = op.shape[0];
  const std::int64_t depth = op.shape[1];
  const int block_shift = std::countr_zero(static_cast<std::uint64_t>(op.blocksize));
  return product(request, Format(op.type), {width, 1, 2, 5}, [=](Tensors in) {
    const bool by_group = in[1].dtype() == DType::f32 && (1 << block_shift) == kGroup;
    const float* plain = by_group ? in[1].data<float>() : nullptr;
    return [=, rows = StoredRows(in[0], width), absmax = BlockScales(in.subspan(1))](
               std::int64_t panel, std::int64_t group, Word* out) HWY_ATTR {
      const std::int64_t groups = std::min(kPackedTogether<Format>, depth / kGroup - group);
      rows.template pack<Format>(panel, group, out, groups);
      // The next panel's scales, as one stream.
      const std::int64_t ahead = ((panel + 1) * depth + group * kGroup) * kPanel;
      const std::int64_t end = std::min(ahead + groups * kGroup * kPanel, width * depth);
      for (std::int64_t i = ahead; i < end; i += 16 * kGroup)
        hwy::Prefetch(absmax.address(i >> block_shift));

      if (plain != nullptr && groups == 4 && (panel + 1) * kPanel <= width) {
        return pack_four_scales<Format>(plain + panel * kPanel * (depth / kGroup) + group,
                                        depth / kGroup, out);
      }
      for (std::int64_t g = group; g < group + groups; ++g, out += kGroupWords<Format>) {
        const auto scale = [&](std::int64_t row) {
          return absmax[(row * depth + g * kGroup) >> block_shift];
        };
        pack_scales<Format>(panel, width, scale, out);
      }
    };
  });
}

std::unique_ptr<Kernel> matmul_integers(const ops::Matmul4Bit& op, const KernelRequest& request) {
#if ANYBIT_NEON
  if (has_byte_products()) return matmul_nibbles<SplitNibbles>(op, request);
#endif
  return matmul_nibbles<FastNibbles>(op, request);
}

/// Whether 16-bit integers hold this row at least as well as bf16 arithmetic would. They do unless
/// a group is ruled by outliers: a value within 2^-6 of its group's largest keeps all its 8 bits.
bool suits_integers(const BFloat16* x, std::int64_t depth) {
  for (const BFloat16* end = x + depth; x != end; x += kGroup) {
    const float absmax = absmax_of(x, kGroup);
    if (absmax != 0 && !(absmax > 0x1p-100F && std::isfinite(absmax))) return false;
    std::size_t kept = 0;
    for (std::int64_t i = 0; i < kGroup; i += kLanes) {
      kept += hn::CountTrue(df, hn::Ge(hn::Abs(load_floats(x + i)), splat(absmax / 64)));
    }
    if (kept < kGroup / 2) return false;
  }
  return true;
}

/// One bf16 row times NF4, `exact`. Decoding the weights is then most of the work, and integers
/// halve it. Their rounded codebook is closer than one in bf16; FP4's smallest entry would not be.
class SingleBf16Row final : public Kernel {
 public:
  SingleBf16Row(const ops::Matmul4Bit& op, const KernelRequest& request)
      : integers_(matmul_integers(op, request)),
        floats_(matmul_nibbles<ExactNibbles>(op, request)) {}

  std::size_t scratch_bytes() const override {
    return std::max(integers_->scratch_bytes(), floats_->scratch_bytes());
  }

  void run(const KernelArgs& args) const override {
    const Tensor& x = args.inputs[0];
    (suits_integers(x.data<BFloat16>(), x.size()) ? integers_ : floats_)->run(args);
  }

 private:
  std::unique_ptr<Kernel> integers_;
  std::unique_ptr<Kernel> floats_;
};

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
  if (op.precision == Precision::fast) return matmul_integers(op, request);
  const TensorType& x = request.type(0);
#if ANYBIT_VNNI
  if (op.bf16_codebook && has_bf16_products()) return matmul_nibbles<Bf16Nibbles>(op, request);
#endif
  // Not for constant weights, which would be packed twice.
  if (x.dtype == DType::bf16 && x.shape.rows() == 1 && op.type == Quant4::nf4 &&
      request.constant(2) == nullptr) {
    return std::make_unique<SingleBf16Row>(op, request);
  }
  return matmul_nibbles<ExactNibbles>(op, request);
}

}  // namespace

void add_four_bit_products(KernelTable& table) { table.add(matmul_4bit); }

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace anybit::cpu {
ANYBIT_CPU_FAMILY(add_four_bit_products)
}
#endif
