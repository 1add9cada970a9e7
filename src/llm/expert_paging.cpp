#include "llm/expert_paging.hpp"

#include "core/allocator.hpp"
#include "core/text.hpp"

namespace anybit::llm {

namespace {

/// What a pass needs at this node. A few values of its size live at once, but for the logits.
std::size_t bytes_of_work(const ir::Graph& graph, const ir::Node& node) {
  if (!std::holds_alternative<ops::RoutedMatmul>(node.op) &&
      !std::holds_alternative<ops::QuantizedMatmul>(node.op))
    return 0;
  return graph.type(node.outputs.front()).bytes() *
         (node.outputs.front() == graph.outputs().front() ? 1 : 6);
}

}  // namespace

void page_experts(std::span<ir::Graph* const> graphs, std::size_t weight_bytes,
                  const Device* device, const Note& note) {
  constexpr std::size_t kMatrix = ops::RoutedMatmul::at.matrix.codes;
  struct Stack {
    ir::Node& node;
    std::size_t bytes = 0;
  };
  std::vector<Stack> stacks;
  std::size_t pageable = 0;
  std::size_t largest = 0;
  std::size_t work = 0;
  for (ir::Graph* graph : graphs) {
    for (std::size_t i = 0; i < graph->nodes().size(); ++i) {
      work = std::max(work, bytes_of_work(*graph, graph->nodes()[i]));
      const auto* product = std::get_if<ops::RoutedMatmul>(&graph->nodes()[i].op);
      if (product == nullptr || !product->read_expert) continue;
      Stack& stack = stacks.emplace_back(Stack{graph->node_at(i)});
      for (const ir::ValueId input : std::span(stack.node.inputs).subspan(kMatrix))
        stack.bytes += input ? graph->type(input).bytes() : 0;
      pageable += stack.bytes;
      largest = std::max(largest, stack.bytes);
    }
  }

  // The work and an eighth of the host's memory are left for all else. A stack that is packed whole
  // is there three times for a moment. Experts that fit a device and the host together are divided
  // by the planner. If they do not, the device takes only the other weights.
  const std::size_t host = room_on(nullptr) / 8 * 7;
  const std::size_t spare = device != nullptr ? room_on(device) : 0;
  const std::size_t room = host - std::min(host, work) + std::min(spare, weight_bytes - pageable);
  const bool fits = device != nullptr ? weight_bytes <= room_on(nullptr) + spare
                                      : weight_bytes + 2 * largest <= room;
  const std::size_t missing = weight_bytes - std::min(weight_bytes, room);
  std::size_t in_file = 0;
  for (const auto& [node, bytes] : stacks) {
    auto& product = std::get<ops::RoutedMatmul>(node.op);
    if (fits) {
      product.read_expert = {};  // That lets go of the file.
      continue;
    }
    const double share = 1 - static_cast<double>(missing) / static_cast<double>(pageable);
    product.resident = std::max<std::int64_t>(
        1, static_cast<std::int64_t>(share * static_cast<double>(product.count)));
    node.inputs.resize(kMatrix);
    in_file += bytes / static_cast<std::size_t>(product.count) *
               static_cast<std::size_t>(product.count - product.resident);
  }
  if (in_file == 0 || !note) return;
  note(concat("the experts do not fit the memory limit, so the least used ",
              in_file / 1'000'000 + 1,
              " MB of them are read from the model's file when they are needed, which is slower"));
}

}  // namespace anybit::llm
