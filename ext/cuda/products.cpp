// Products on tensor cores: one launch takes the rows to f16, and one multiplies them by each
// bundle of layers.
#include "cuda/packing.hpp"
#include "cuda/tuner.hpp"

namespace anybit::ext::cuda {
namespace {

/// The bits depend on this, so it depends on nothing but the depth.
std::int32_t slices_for(std::int32_t bricks) {
  return narrow(
      std::bit_floor(static_cast<std::uint32_t>(std::clamp(bricks / 4, 1, kProductWarps))));
}

/// For a node whose weights are packed. Its other layers, if it has any, stay in float32.
class PackedLinear final : public Kernel {
 public:
  PackedLinear(Card& card, Node n)
      : card_(card), linear_(card, n), bundles_(bundles_of(linear_, n)) {
    const auto& layers = linear_.layers();
    is_packed_.resize(layers.size());
    for (const Bundle& bundle : bundles_) {
      for (std::size_t i = bundle.first_layer; i < bundle.first_layer + bundle.layers; ++i) {
        is_packed_[i] = true;
        absorbed |= std::uint64_t{0b111111} << (layers[i].bias + 1);
      }
    }
    const auto reserve = [&](std::int64_t bytes) {
      const auto start = static_cast<std::int64_t>(scratch_bytes);
      scratch_bytes += static_cast<std::size_t>(ceil_div(bytes, 64) * 64);
      return start;
    };
    if (!is_all_packed()) reserve(static_cast<std::int64_t>(linear_.scratch_bytes));
    const std::int64_t count = rows(n.in("x"));
    values_at_ = reserve(count * stride() * 2);
    units_at_ = reserve(count * gpu::kFloatBytes);
    slots_at_ = reserve(given(linear_.experts(n)) ? rows(n.out()) * 4 : 0);
    groups_at_ = reserve((linear_.stack().count + 1) * std::int64_t{sizeof(Group)});
    const bool keeps_gate = linear_.is_gated() && !bundles_.front().paired;
    gate_at_ = reserve(keeps_gate ? size(n.out()) * gpu::kFloatBytes : 0);
  }

  void run(Node n) override {
    if (rows(n.out()) == 0) return;
    const gpu::Normed input = linear_.input(n);
    Product product{.x = {address_of<std::uint16_t>(n.scratch(), values_at_),
                          address_of<float>(n.scratch(), units_at_), stride()},
                    .routes = routes_of(n),
                    .slices = slices_for(bundles_.front().matrix.bricks_in_tile)};
    card_.launch("round_rows",
                 {rows(input.x) + (product.routes.slots != nullptr ? 1 : 0), kRowThreads},
                 input.parameters(), product.x, product.routes);
    if (!is_all_packed()) linear_.spread(n);

    // Not in the output, or a product could not run again to be timed.
    Tensor gate = n.out();
    gate.buffer = n.scratch().buffer;
    gate.offset = n.scratch().offset + static_cast<std::size_t>(gate_at_);
    for (std::size_t layer = is_packed_.size(); layer-- > 0;) {
      if (!is_packed_[layer]) linear_.multiply(n, layer, gate);
      const auto bundle = std::ranges::find(bundles_, layer, &Bundle::first_layer);
      if (bundle != bundles_.end()) multiply(n, *bundle, gate, product);
    }
  }

 private:
  bool is_all_packed() const { return std::ranges::count(is_packed_, false) == 0; }
  std::int32_t stride() const { return bundles_.front().matrix.bricks_in_tile * kBrickInputs; }

  Routes routes_of(Node n) const {
    const auto [first, count, sharing] = linear_.stack();
    Routes routes{.experts = address_of<std::int32_t>(linear_.experts(n)),
                  .slot_count = narrow(rows(n.out())),
                  .group_count = 1,
                  .first = narrow(first),
                  .count = narrow(count),
                  .sharing = narrow(sharing)};
    if (routes.experts == nullptr) return routes;
    routes.slots = address_of<std::int32_t>(n.scratch(), slots_at_);
    routes.groups = address_of<Group>(n.scratch(), groups_at_);
    routes.group_count = std::min(routes.count + 1, routes.slot_count);
    return routes;
  }

  void multiply(Node n, const Bundle& bundle, const Tensor& gate, Product product) const {
    product.weights = bundle.at(n.packed());
    product.paired = bundle.paired ? 1 : 0;
    product.outputs.fill({.first_tile = INT32_MAX});
    for (std::size_t i = 0; i < bundle.layers; ++i) {
      const gpu::Ending end =
          linear_.ending(n, bundle.first_layer + i, bundle.paired ? gpu::kAbsent : gate);
      product.outputs.at(i) = {address_of<float>(end.out),
                               address_of<float>(end.gate),
                               address_of<float>(end.residual),
                               address_of<std::uint8_t>(end.bias),
                               end.bias.dtype,
                               static_cast<std::int32_t>(end.function),
                               bundle.paired && i == 1 ? INT32_MAX : bundle.first_tiles.at(i),
                               narrow(columns(end.out))};
    }
    launch_product(card_, bundle.decoder, product);
  }

  Card& card_;
  gpu::Linear linear_;
  std::vector<Bundle> bundles_;
  /// By layer.
  std::vector<bool> is_packed_;
  /// In the scratch memory.
  std::int64_t values_at_, units_at_, slots_at_, groups_at_, gate_at_;
};

}  // namespace

void add_own_products(gpu::Launchers& table) {
  check_asked_tiling();
  for (const char* op : {"quantized_matmul", "routed_matmul", "fused_linear"}) {
    gpu::Launcher& launcher = table.at(op);
    launcher.packed_bytes = [](gpu::Driver& driver, Node n) {
      const std::vector<Bundle> bundles = bundles_of(gpu::Linear(driver, n), n);
      return static_cast<std::size_t>(bundles.empty() ? 0 : bundles.back().end);
    };
    launcher.pack = [](gpu::Driver& driver, Node n) {
      pack(static_cast<Card&>(driver), gpu::Linear(driver, n), n);
    };
    launcher.prepare = [](gpu::Driver& driver, Node n) -> std::unique_ptr<Kernel> {
      if (n.packed().buffer == nullptr) return std::make_unique<gpu::Linear>(driver, n);
      return std::make_unique<PackedLinear>(static_cast<Card&>(driver), n);
    };
  }
}

}  // namespace anybit::ext::cuda
