// A plug-in that replays a series trusts its key. This one computes nothing, and holds anybit to
// that.
#include <cstring>

#include "anybit/runtime/plugin_backend.hpp"
#include "core/text.hpp"
#include "llm/tiny_model.hpp"

namespace anybit {
namespace {

using Message = anybit_plugin_message;
using Bytes = std::vector<std::byte>;

struct Log {
  std::string declined_op;
  std::map<std::pair<std::uint64_t, std::uint64_t>, std::string> nodes_by_key;
  int series = 0;
  int single_nodes = 0;
} seen;

std::string text_of(const anybit_plugin_node& node) {
  std::vector tensors(node.inputs, node.inputs + node.input_count);
  tensors.insert(tensors.end(), node.outputs, node.outputs + node.output_count);
  tensors.push_back(node.scratch);
  std::string text = node.op;
  for (const anybit_plugin_tensor& x : tensors)
    text += concat(" ", x.buffer, "+", x.offset, ":", anybit_plugin_elements(&x));
  return text + "\n";
}

int log_series(void* /*context*/, const anybit_plugin_series* series, Message* /*message*/) {
  std::string nodes;
  void* kernel = nullptr;
  for (std::size_t i = 0; i < series->count; ++i)
    nodes += text_of(*series->node_at(series->host, i, &kernel));
  EXPECT_EQ(series->node_at(series->host, series->count, &kernel), nullptr);
  const auto first = seen.nodes_by_key.try_emplace({series->key[0], series->key[1]}, nodes).first;
  EXPECT_EQ(nodes, first->second);
  ++seen.series;
  return ANYBIT_PLUGIN_OK;
}

Registry with_logging_plugin(const std::string& declined_op = {}) {
  anybit_plugin table{.abi = ANYBIT_PLUGIN_ABI,
                      .capabilities = ANYBIT_PLUGIN_TENSOR,
                      .size = sizeof(anybit_plugin),
                      .name = "logging",
                      .runtime = "logging"};
  table.supports = [](void*, const anybit_plugin_node* node, Message*) -> int {
    return node->op != seen.declined_op;
  };
  table.run = [](void*, void*, const anybit_plugin_node*, Message*) {
    return ++seen.single_nodes, +ANYBIT_PLUGIN_OK;
  };
  table.run_series = log_series;
  table.allocate = [](void*, std::size_t bytes) -> void* { return new Bytes(bytes); };
  table.free_buffer = [](void*, void* buffer) { delete static_cast<Bytes*>(buffer); };
  table.upload = [](void*, const void*, void*, std::size_t, std::size_t, Message*) { return 0; };
  table.download = [](void*, void*, std::size_t, void* to, std::size_t bytes, Message*) {
    return std::memset(to, 0, bytes), 0;
  };
  table.copy = [](void*, void*, std::size_t, void*, std::size_t, std::size_t, Message*) {
    return 0;
  };
  seen = {declined_op};
  Registry registry = registry_for("reference");
  registry.add(make_plugin_backend(table, make_reference_backend()), 1000);
  return registry;
}

std::shared_ptr<const llm::Model> load_on(const Registry& registry) {
  auto model = llm::TinyModel().load({.registry = &registry});
  seen.single_nodes = 0;  // Those that were folded.
  return model;
}

TEST(Series, IsAWholeBatchAndKeepsItsKeyWhileItsNodesStayTheSame) {
  const auto model = load_on(with_logging_plugin());
  std::array sessions{llm::Session(model), llm::Session(model)};
  // Their caches grow, and move, several times.
  constexpr int kRounds = 150;
  for (int round = 0; round < kRounds; ++round) {
    for (llm::Session& session : sessions) {
      const Tokens tokens = llm::TinyModel::prompt(round % 3 == 0 ? 5 : 1);
      if (round % 2 == 0) session.feed(tokens);
      if (round % 2 == 1) session.feed_all(tokens);
    }
  }
  EXPECT_EQ(seen.series, 2 * kRounds);
  EXPECT_EQ(seen.single_nodes, 0);
  EXPECT_LT(seen.nodes_by_key.size(), kRounds / 2);
}

TEST(Series, EndsWhereANodeFallsBack) {
  llm::Session(load_on(with_logging_plugin("rope"))).feed(llm::TinyModel::prompt(3));
  // Up to the first layer's ropes, from there to the second's, and the rest.
  EXPECT_EQ(seen.series, 3);
  for (const auto& [key, nodes] : seen.nodes_by_key) EXPECT_EQ(nodes.find("rope "), nodes.npos);
}

}  // namespace
}  // namespace anybit
