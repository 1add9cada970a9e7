#include <algorithm>

#include "anybit/core/atomics.hpp"
#include "backends/reference/kernels.hpp"

namespace anybit::reference {
namespace {

template <class T>
void combine(Reduction reduction, T* place, T value) {
  constexpr atomics::Order kOrder = atomics::Order::relaxed;
  if (reduction == Reduction::sum) atomics::add(place, value, kOrder);
  if (reduction == Reduction::min) atomics::min(place, value, kOrder);
  if (reduction == Reduction::max) atomics::max(place, value, kOrder);
  if constexpr (std::is_integral_v<T>) {
    if (reduction == Reduction::bit_and) atomics::bit_and(place, value, kOrder);
    if (reduction == Reduction::bit_or) atomics::bit_or(place, value, kOrder);
    if (reduction == Reduction::bit_xor) atomics::bit_xor(place, value, kOrder);
  }
}

}  // namespace

void scatter(Reduction reduction, Tensors in, const Tensor& out, std::int64_t first,
             std::int64_t last) {
  const std::int64_t width = out.shape().product(1, out.shape().rank());
  visit_dtype(out.dtype(), [&]<class T>(T /*type*/) {
    if constexpr (atomics::Word<T>) {
      for (std::int64_t i = first; i < last; ++i) {
        T* row = out.data<T>() + ops::index_at(in[1], i) * width;
        const T* values = in[2].data<T>() + i * width;
        for (std::int64_t j = 0; j < width; ++j) combine(reduction, row + j, values[j]);
      }
    }
  });
}

void run(const ops::ScatterReduce& op, Tensors in, Tensors out) {
  std::copy_n(in[0].raw(), in[0].bytes(), out[0].raw());
  scatter(op.reduction, in, out[0], 0, in[1].size());
}

}  // namespace anybit::reference
