// Layers with a state.
#include "cuda/kernels/parameters.hpp"
#include "gpu/launchers.hpp"

namespace anybit::ext::gpu {
namespace {

/// The parameters of CELLS in kernels/recurrent.cl.
auto cells_of(Node n) {
  const Tensor& cells = n.in("cells");
  return std::tuple<const Tensor&, const Tensor&, const Tensor&, std::int64_t, std::int64_t>(
      cells, n.in("from"), n.in("to"), rows(n.out()), product(cells, 1, cells.rank));
}

void causal_conv(Driver& gpu, Node n) {
  const Tensor& weight = n.in("weight");
  const bool held = gpu.features().holds_states && rows(weight) == cuda::kHeldTaps;
  gpu.launch(held ? "causal_conv_held" : "causal_conv", groups_for(columns(weight)), n.in("x"),
             weight, cells_of(n), n.out(), rows(weight), columns(weight));
}

void delta_rule(Driver& gpu, Node n) {
  const std::int64_t* cell = n.in("cells").shape + 1;
  const bool held = gpu.features().holds_states && cell[1] <= cuda::kHeldKeys;
  gpu.launch(held ? "delta_rule_held" : "delta_rule", cell[0] * ceil_div(cell[2], kTeam),
             n.in("qkv"), n.in("a"), n.in("b"), n.in("log_rates"), n.in("bias"), cells_of(n),
             n.out(), n.integer("key_heads"), cell[0], cell[1], cell[2]);
}

void selective_scan(Driver& gpu, Node n) {
  const std::int64_t* cell = n.in("cells").shape + 1;
  gpu.launch("selective_scan", cell[0] * ceil_div(cell[2], kTeam), n.in("xbc"), n.in("steps"),
             n.in("log_rates"), n.in("bias"), n.in("skips"), cells_of(n), n.out(),
             n.integer("groups"), cell[0], cell[1], cell[2]);
}

}  // namespace

void add_recurrent_ops(Launchers& table) {
  table.insert({{"causal_conv", {causal_conv}},
                {"delta_rule", {delta_rule}},
                {"selective_scan", {selective_scan}}});
}

}  // namespace anybit::ext::gpu
