// For each op, how its kernels are launched.
#pragma once

#include <algorithm>

#include "gpu/driver.hpp"

namespace anybit::ext::gpu {

struct Launcher {
  /// For an op whose kernel keeps nothing between runs.
  void (*run)(Driver& gpu, Node node) = nullptr;
  /// Gives null, or why the node is declined. If it is null itself, all are taken.
  const char* (*objection)(Features features, Node node) = nullptr;
  std::int64_t (*scratch_bytes)(Node node) = nullptr;
  /// In place of `run`, for one that keeps something, such as what it has made of its weights.
  std::unique_ptr<Kernel> (*prepare)(Driver& gpu, Node node) = nullptr;
  /// As in anybit/plugin.h.
  std::size_t (*packed_bytes)(Driver& gpu, Node node) = nullptr;
  void (*pack)(Driver& gpu, Node node) = nullptr;
};

void add_float_ops(Launchers& table);
void add_attention_ops(Launchers& table);
void add_products(Launchers& table);
void add_quantized_ops(Launchers& table);
void add_recurrent_ops(Launchers& table);

inline constexpr Tensor kAbsent{.dtype = ANYBIT_PLUGIN_ABSENT};
/// Stored bytes must not depend on the device that made them.
inline constexpr const char* kInexact = "the device does not round as IEEE 754 does";
inline constexpr std::int64_t kFloatBytes = sizeof(float);
inline constexpr std::int64_t kTeams = kWorkGroup / kTeam;
/// As ROWS in kernels/products.cl.
inline constexpr std::int64_t kProductRows = 8;

/// As in kernels/elementwise.cl. The first five are in the order of anybit's `Activation`.
enum class Function : std::uint8_t {
  unchanged,
  relu,
  silu,
  gelu,
  gelu_tanh,
  sigmoid,
  signed_root,
  soft_cap,
  clamp,
  add,
  mul,
  clamped_swiglu
};

/// The groups for a thread per item.
inline std::int64_t groups_for(std::int64_t items) { return ceil_div(items, kWorkGroup); }

/// The enumerator whose name is at this place in `names`.
template <class Enum>
Enum choice(std::string_view name, std::initializer_list<std::string_view> names) {
  const auto* found = std::ranges::find(names, name);
  if (found == names.end()) throw std::runtime_error("unknown choice " + std::string(name));
  return static_cast<Enum>(found - names.begin());
}

/// The parameters of NORMED in kernels/normalization.cl. Without a weight, x stays as it is.
struct Normed {
  Tensor x;
  Tensor weight = kAbsent;
  Tensor bias = kAbsent;
  bool centre = false;
  double eps = 0;

  auto parameters() const {
    return std::tuple<const Tensor&, const Tensor&, const Tensor&, std::int64_t, bool, double>(
        x, weight, bias, columns(x), centre, eps);
  }
};

}  // namespace anybit::ext::gpu
