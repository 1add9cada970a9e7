// Weights may take seven eighths of a device's free memory, and the rest is for states and work.
// They get less if the work needs more than a sixteenth.
//
// A token reads all of a model's dense weights but few of its experts. So the dense ones go first,
// in the graph's order, and after the first that does not fit none follows: values then cross over
// only once. The experts get what is left, a layer at a time.
#include <map>
#include <set>

#include "core/allocator.hpp"
#include "core/text.hpp"
#include "runtime/planner/rewrites.hpp"

namespace anybit {
namespace {

constexpr const char* kTooLarge = "a tensor is larger than its largest buffer";
constexpr const char* kFull = "its memory is full";

/// The nodes of one layer's experts: their products, and all from there to `mix_experts`.
using Mixture = std::vector<PlacedNode*>;

bool is_routed(const PlacedNode& placed) {
  return std::holds_alternative<ops::RoutedMatmul>(placed.node.op) && !placed.folded;
}

/// By the value that names their experts.
std::map<std::size_t, Mixture> find_mixtures(const ir::Graph& graph, std::span<PlacedNode> nodes) {
  std::map<std::size_t, Mixture> mixtures;
  // By value, for those that have a row for each slot.
  std::map<std::size_t, Mixture*> made_by;
  for (PlacedNode& placed : nodes) {
    const ir::Node& node = placed.node;
    Mixture* own = nullptr;
    for (const ir::ValueId input : node.inputs)
      own = made_by.contains(input.index) ? made_by[input.index] : own;
    if (is_routed(placed)) own = &mixtures[node.inputs[ops::RoutedMatmul::at.experts].index];
    const bool has_slots = graph.type(node.outputs.front()).shape.rank() == 3;
    if (own == nullptr || !(has_slots || std::holds_alternative<ops::MixExperts>(node.op)))
      continue;
    own->push_back(&placed);
    if (has_slots) made_by[node.outputs.front().index] = own;
  }
  return mixtures;
}

class Budget {
 public:
  Budget(const ir::Graph& graph, const Registry& registry, std::span<const PlacedNode> nodes)
      : graph_(graph) {
    for (const auto& [backend, priority, use] : registry.entries()) {
      if (backend->device() == nullptr) on_host_.add(backend, priority, use);
    }
    for (const PlacedNode& placed : nodes) {
      for (const ir::ValueId output : placed.node.outputs) {
        if (placed.folded) folded_.insert(output.index);
        // A few such values live at once, but only the logits are far larger than the others.
        if (!placed.folded) work_bytes_ = std::max(work_bytes_, graph.type(output).bytes() / 2 * 3);
      }
    }
  }

  void place_dense(PlacedNode& placed) {
    if (placed.backend->device() == nullptr) return;
    Account& account = account_of(placed);
    const Need need = need_of(placed);
    if (need.shares_state) return;  // A state is too large to go back and forth.
    if (placed.folded) {            // It runs once, and leaves nothing there.
      if (need.too_large || need.stored > account.for_work) move_to_host(placed, need);
      return;
    }
    account.full |= !need.too_large && need.bytes > account.for_weights;
    need.too_large || account.full ? move_to_host(placed, need) : admit(placed, need);
  }

  /// Experts leave room for so many bytes of state.
  void place_experts(const Mixture& mixture, std::size_t state_bytes) {
    Need all;
    bool fits = true;
    for (const PlacedNode* placed : mixture) {
      if (!is_routed(*placed) || placed->backend->device() == nullptr) continue;
      const Need need = need_of(*placed);
      const Account& account = account_of(*placed);
      all.bytes += need.bytes;
      all.too_large |= need.too_large;
      fits &= !all.too_large && !account.full && all.bytes + state_bytes <= account.for_weights;
    }
    for (PlacedNode* placed : mixture) {
      if (placed->backend->device() == nullptr || (fits && !is_routed(*placed))) continue;
      fits ? admit(*placed, need_of(*placed))
           : move_to_host(*placed, {need_of(*placed).stored, 0, all.too_large});
    }
  }

  std::size_t refused() const { return refused_; }

 private:
  struct Account {
    std::size_t for_weights, for_work;
    bool full = false;
    /// The weights and states that are there, by value.
    std::set<std::size_t> held;
  };
  struct Need {
    /// Of the weights that are not there yet: as they are, and as the device would hold them.
    std::size_t stored = 0, bytes = 0;
    bool too_large = false, shares_state = false;
    std::vector<std::size_t> values;
  };

  Account& account_of(const PlacedNode& placed) {
    const Device* device = placed.backend->device();
    const std::size_t room = room_on(device);
    const std::size_t rest = std::min(std::max(room / 8, work_bytes_ + room / 16), room);
    return accounts_.try_emplace(device, Account{room - rest, rest}).first->second;
  }

  Need need_of(const PlacedNode& placed) {
    const ir::Node& node = placed.node;
    const std::set<std::size_t>& held = account_of(placed).held;
    const std::size_t largest = placed.backend->device()->largest_buffer();
    const std::size_t packed =
        placed.folded ? 0 : placed.backend->packed_bytes(node, graph_.input_types(node));
    Need need{.too_large = packed > largest};
    const auto add_weight = [&](ir::ValueId value) {
      need.stored += graph_.type(value).bytes();
      need.too_large |= graph_.type(value).bytes() > largest;
      if (packed == 0) need.values.push_back(value.index);
    };
    for (std::size_t i = 0; i < node.inputs.size(); ++i) {
      const ir::ValueId input = node.inputs[i];
      if (!input) continue;
      if (ops::updates(node.op, i)) {
        need.shares_state |= held.contains(input.index);
        need.values.push_back(input.index);
      } else if (is_constant(input) && !held.contains(input.index)) {
        add_weight(input);
      }
    }
    for (const ir::ValueId output : node.outputs) {
      if (placed.folded) add_weight(output);
    }
    need.bytes = packed != 0 ? packed : need.stored;
    return need;
  }

  bool is_constant(ir::ValueId value) const {
    return graph_.info(value).origin == ir::Graph::Origin::constant ||
           folded_.contains(value.index);
  }

  void admit(const PlacedNode& placed, const Need& need) {
    Account& account = account_of(placed);
    account.for_weights -= need.bytes;
    account.held.insert(need.values.begin(), need.values.end());
  }

  void move_to_host(PlacedNode& placed, const Need& need) {
    refused_ += placed.folded ? 0 : need.stored;
    placed.declined.push_back(
        concat(placed.backend->name(), ": ", need.too_large ? kTooLarge : kFull));
    placed.backend = on_host_.select(placed.node, graph_.input_types(placed.node));
  }

  const ir::Graph& graph_;
  Registry on_host_;
  std::set<std::size_t> folded_;
  std::map<const Device*, Account> accounts_;
  std::size_t work_bytes_ = 0, refused_ = 0;
};

}  // namespace

std::size_t fit_to_devices(const ir::Graph& graph, const Registry& registry,
                           std::span<PlacedNode> nodes, std::size_t state_bytes) {
  Budget budget(graph, registry, nodes);
  for (PlacedNode& placed : nodes) {
    if (!is_routed(placed)) budget.place_dense(placed);
  }
  for (const auto& [chosen, mixture] : find_mixtures(graph, nodes))
    budget.place_experts(mixture, state_bytes);
  return budget.refused();
}

}  // namespace anybit
