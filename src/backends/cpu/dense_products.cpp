// Products on weights that are not quantized.
#include <algorithm>
#include <array>
#include <numeric>

#include "anybit/core/parallel.hpp"
#include "backends/cpu/kernel_table.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/dense_products.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/product_kernel-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybit::cpu::HWY_NAMESPACE {
namespace {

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

}  // namespace

void add_dense_products(KernelTable& table) {
  table.add(linear);
  table.add(matmul);
}

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace anybit::cpu {
ANYBIT_CPU_FAMILY(add_dense_products)
}
#endif
