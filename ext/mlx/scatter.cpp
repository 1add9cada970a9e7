// scatter_reduce: on the GPU a Metal kernel with atomics.metal, and on the CPU anybit's own
// atomics. The Metal part has never run: see docs/backends.md.
#include <anybit/core/atomics.hpp>
#include <cmath>

#include "arrays.hpp"
#include "embedded.hpp"

namespace anybit::ext::mlx {
namespace {

template <class T>
auto atomic_for(std::string_view reduction) -> T (*)(T*, T, atomics::Order) {
  if constexpr (std::is_integral_v<T>) {
    if (reduction == "and") return atomics::bit_and<T>;
    if (reduction == "or") return atomics::bit_or<T>;
    if (reduction == "xor") return atomics::bit_xor<T>;
  }
  if (reduction == "sum") return atomics::add<T>;
  return reduction == "min" ? atomics::min<T> : atomics::max<T>;
}

template <class T>
void on_cpu(Node n, mx::array targets) {
  write(n.out(), view(n.in("x")));
  if (targets.size() == 0) return;
  flush();
  targets.eval();
  const auto combine = atomic_for<T>(n.text("reduction"));
  T* out = reinterpret_cast<T*>(bytes_of(n.out().buffer, n.out().offset));
  const T* values = reinterpret_cast<T*>(bytes_of(n.in("values").buffer, n.in("values").offset));
  for (std::size_t i = 0; i < targets.size(); ++i)
    combine(out + targets.data<int>()[i], values[i], atomics::Order::relaxed);
}

/// A kernel's output starts as one value, given as a float. So it starts as the reduction's neutral
/// element, and x is scattered into it too.
void on_gpu(Node n, const mx::array& targets) {
  std::string name(n.text("reduction"));
  const bool is_float = n.out().dtype == ANYBIT_PLUGIN_F32;
  const int count = narrow(size(n.out()));
  mx::array values =
      mx::concatenate({mx::flatten(view(n.in("x"))), mx::flatten(view(n.in("values")))});
  // The largest i32 is no float, but min(a, b) = ~max(~a, ~b).
  const bool inverted = name == "min" && !is_float;
  if (inverted) name = "max";
  float neutral = name == "and" ? -1 : -0.0F;
  if (name == "min") neutral = INFINITY;
  if (name == "max") neutral = is_float ? -INFINITY : -0x1p31F;
  if (name == "sum") name = "add";
  if (name == "and" || name == "or" || name == "xor") name = "bit_" + name;

  const std::string source = "uint i = thread_position_in_grid.x; anybit::atomics::" + name +
                             "(out + targets[i], values[i], anybit::atomics::Order::relaxed);";
  const auto kernel = mx::fast::metal_kernel("anybit_scatter_" + name, {"targets", "values"},
                                             {"out"}, source, std::string(embedded()));
  const mx::array result =
      kernel({mx::concatenate({mx::arange(count), targets}), inverted ? ~values : values},
             {{count}}, {values.dtype()}, {values.shape(0), 1, 1},
             {std::min(values.shape(0), 256), 1, 1}, {}, neutral, false, {})[0];
  write(n.out(), inverted ? ~result : result);
}

}  // namespace

void scatter_reduce(Node n) {
  const int width = narrow(product(n.out(), 1, n.out().rank));
  const mx::array targets = mx::flatten(
      mx::expand_dims(mx::astype(view(n.in("index")), mx::int32), 1) * width + mx::arange(width));
  if (mx::default_device() == mx::Device::gpu) return on_gpu(n, targets);
  if (n.out().dtype == ANYBIT_PLUGIN_F32) return on_cpu<float>(n, targets);
  if (n.out().dtype == ANYBIT_PLUGIN_I32) return on_cpu<std::int32_t>(n, targets);
  on_cpu<std::int64_t>(n, targets);
}

}  // namespace anybit::ext::mlx
