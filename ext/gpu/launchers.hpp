// For each op, how its kernels are launched.
#pragma once

#include <map>

#include "gpu/driver.hpp"

namespace anybit::ext::gpu {

struct Launcher {
  void (*run)(Driver& gpu, Node node);
  /// Gives null, or why the node is declined. If it is null itself, all are taken.
  const char* (*objection)(Features features, Node node) = nullptr;
  std::size_t scratch_bytes = 0;
};

using Launchers = std::map<std::string_view, Launcher>;

void add_float_ops(Launchers& table);
void add_quantized_ops(Launchers& table);

inline constexpr Tensor kAbsent{.dtype = ANYBIT_PLUGIN_ABSENT};
/// As ROWS in kernels/products.cl.
inline constexpr std::int64_t kProductRows = 8;

/// The groups for a thread per item.
inline std::int64_t groups_for(std::int64_t items) { return ceil_div(items, kWorkGroup); }

/// The groups for `along_rows` and kernels like it.
inline std::int64_t groups_along_rows(const Tensor& out) {
  return ceil_div(rows(out), kProductRows) * groups_for(columns(out) * kTeam);
}

/// out = x · Wᵀ + bias, or with `backward` x · W + bias. `weights` are the format's own parameters.
template <class... Weights>
void launch_product(Driver& gpu, const std::string& format, bool backward, const Tensor& x,
                    const Tensor& bias, const Tensor& out, const Weights&... weights) {
  if (backward) {
    const std::int64_t groups = ceil_div(rows(out), kProductRows) * ceil_div(columns(out), kTeam);
    gpu.launch(format + "_down_columns", groups, x, bias, out, rows(out), columns(x), columns(out),
               weights...);
  } else {
    gpu.launch(format + "_along_rows", groups_along_rows(out), x, bias, out, rows(out),
               columns(out), columns(x), weights...);
  }
}

}  // namespace anybit::ext::gpu
