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

void scatter(Reduction reduction, In<ops::ScatterReduce> in, const Tensor& out, std::int64_t first,
             std::int64_t last) {
  const std::int64_t width = out.shape().product(1, out.shape().rank());
  visit_dtype(out.dtype(), [&]<class T>(T /*type*/) {
    if constexpr (atomics::Word<T>) {
      for (std::int64_t i = first; i < last; ++i) {
        T* row = out.data<T>() + ops::index_at(in.index, i) * width;
        const T* values = in.values.data<T>() + i * width;
        for (std::int64_t j = 0; j < width; ++j) combine(reduction, row + j, values[j]);
      }
    }
  });
}

void run(const ops::ScatterReduce& op, In<ops::ScatterReduce> in, const Tensor& out) {
  std::copy_n(in.x.raw(), in.x.bytes(), out.raw());
  scatter(op.reduction, in, out, 0, in.index.size());
}

}  // namespace anybit::reference
