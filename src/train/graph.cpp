#include "train/graph.hpp"

#include <algorithm>

#include "core/allocator.hpp"
#include "llm/architectures/architectures.hpp"
#include "runtime/gradients/backward_pass.hpp"

namespace anybit::train {
namespace {

using ir::ValueId;

constexpr std::size_t kMiB = std::size_t{1} << 20;
constexpr const char* kOnlyPlainLora =
    "training goes on only from plain LoRA of one rank and scale, on the linear layers";

/// A module's name up to the number of its layer.
std::string_view layer_of(std::string_view module) {
  return module.substr(0, module.find('.', module.find_first_of("0123456789")));
}

}  // namespace

TrainingGraph::TrainingGraph(llm::ModelBuilder& b, const TrainerOptions& options,
                             const std::filesystem::path& start)
    : rank(options.rank), alpha(options.alpha), config(b.whole_config()) {
  if (b.info().tower.is_for_speech())
    throw Unsupported("the model turns speech into text, and only models for text can be trained");
  b.info().tower = {};  // A text gives the same bits without it.
  const auto adapter = start.empty() ? nullptr : std::make_unique<io::Adapter>(start, config);
  b.training = {[&](ValueId y, ValueId x, const llm::LinearLayer& layer) {
                  return adapt(b, y, x, layer, adapter.get());
                },
                [&](ValueId x, FunctionRef<ValueId(ValueId)> logits_of) {
                  if (adapter) adapter->check_all_used(kOnlyPlainLora);
                  finish(b, x, logits_of, options.recompute);
                }};
  llm::build_architecture(b);
  b.training.reset();
  // The graph scales by a float. Whoever loads the adapter must come to that very number.
  alpha = static_cast<float>(alpha / static_cast<double>(rank)) * static_cast<double>(rank);
  if (adapter) adapter->check_all_used(kOnlyPlainLora, /*of_tower=*/true);
  if (b.info().task != llm::Task::generation) {
    throw Unsupported(concat("the model is for ", to_string(b.info().task),
                             ", and only models that generate text can be trained"));
  }
}

ValueId TrainingGraph::adapt(llm::ModelBuilder& b, ValueId y, ValueId x,
                             const llm::LinearLayer& layer, io::Adapter* start) {
  const Shape shape{layer.outputs, b.width_of(x)};
  const std::optional<io::Lora> given =
      start != nullptr ? start->lora(layer.name, shape) : std::nullopt;
  if (start != nullptr ? !given : layer.stays_as_stored || layer.is_frozen) return y;
  if (given) {
    if (matrices.empty())
      rank = given->a.shape()[0], alpha = given->scale * static_cast<double>(rank);
    if (given->a.shape()[0] != rank || given->scale * static_cast<double>(rank) != alpha ||
        given->bias.defined() || given->magnitude.defined())
      throw Unsupported(concat("the adapter differs at ", layer.name, "; ", kOnlyPlainLora));
  }
  if (matrices.empty() || layer_of(matrices.back().module) != layer_of(layer.name))
    layers_.push_back(b.graph().nodes().size() - 1);
  const auto matrix = [&](const char* name, const Shape& own, const Tensor& first) {
    matrices.push_back({layer.name, own, b.graph().inputs().size(), first});
    return b.input(layer.name + name, {DType::f32, own});
  };
  const ValueId down = matrix(".lora_A", {rank, shape[1]}, given ? given->a : Tensor());
  const ValueId up = matrix(".lora_B", {shape[0], rank}, given ? given->b : Tensor());
  return b.add(ops::AddLora{.single = true},
               {y, x, {}, down, b.scaled(up, alpha / static_cast<double>(rank))});
}

void TrainingGraph::finish(llm::ModelBuilder& b, ValueId x, FunctionRef<ValueId(ValueId)> logits_of,
                           std::optional<bool> recompute) {
  ir::Graph& graph = b.graph();
  const std::size_t layers_end = graph.nodes().size();
  // A backward product needs the whole stack in memory.
  for (std::size_t i = 0; i < layers_end; ++i) {
    if (auto* routed = std::get_if<ops::RoutedMatmul>(&graph.node_at(i).op))
      routed->read_expert = {};
  }
  std::vector<ValueId> parameters;
  parameters.reserve(matrices.size());
  for (const Matrix& matrix : matrices) parameters.push_back(graph.inputs()[matrix.input]);
  BackwardPass pass(graph, parameters);
  recomputes =
      recompute.value_or(pass.bytes_of_activations() > std::min(3072 * kMiB, room_on(nullptr) / 2));
  if (recomputes) pass.recompute_by_layer(layers_, 128 * kMiB);

  // Each chunk decodes the head's weights again, so they are as large as the memory allows.
  const std::int64_t rows = b.info().batch_tokens;
  const auto logits = static_cast<std::int64_t>((recomputes ? 32 : 128) * kMiB / sizeof(float));
  chunk_rows =
      std::min(rows, std::clamp<std::int64_t>(logits / b.info().vocab_size / 128, 1, 4) * 128);
  for (std::int64_t done = 0; done < rows; done += chunk_rows) {
    chunks.push_back(graph.inputs().size());
    const ValueId chosen = b.input("chunk's rows", {DType::i32, {chunk_rows}});
    const ValueId labels = b.input("chunk's labels", {DType::i64, {chunk_rows}});
    const ValueId weights = b.input("chunk's weights", {DType::f32, {chunk_rows, 1}});
    const std::size_t first = graph.nodes().size();
    const ValueId own = b.add(ops::Embedding{}, {x, chosen});
    const ValueId result = logits_of(own);
    const std::size_t end = graph.nodes().size();
    b.output("logits", result);
    b.add(ops::CrossEntropy{}, {result, labels});
    pass.give(result, result);  // They have become their gradient.
    pass.go_back(first + 1, end);
    // The head goes row by row, so the weights can wait until the rows are short again.
    const ValueId grad = b.add(ops::Reshape{{1, b.width_of(x)}}, {pass.take(own)});
    pass.give(own, b.add(ops::MixExperts{}, {grad, weights}));
    pass.go_back(first, first + 1);
  }
  pass.go_back(0, layers_end);
  for (Matrix& matrix : matrices) {
    const ValueId grad = pass.take(graph.inputs()[matrix.input]);
    matrix.has_gradient = static_cast<bool>(grad);
    if (grad) b.output("gradient", grad);
  }
}

}  // namespace anybit::train
