// Products on 4-bit weights, straight from the stored bytes.
#include <algorithm>

#include "anybit/core/parallel.hpp"
#include "backends/cpu/kernel_table.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/four_bit_products.cpp"
#include <hwy/foreach_target.h>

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

void add_four_bit_products(KernelTable& table) { table.add(matmul_4bit); }

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace anybit::cpu {
ANYBIT_CPU_FAMILY(add_four_bit_products)
}
#endif
