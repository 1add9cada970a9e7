#include "quantize/gguf_layout.hpp"

#include <cmath>

#include "anybit/ops/attributes.hpp"
#include "core/elements.hpp"
#include "llm/architectures/architectures.hpp"

namespace anybit::quantizer {
namespace {

template <class... Parts>
[[noreturn]] void refuse(const Source& source, const Parts&... why) {
  throw Unsupported(
      concat(source.checkpoint().path().string(), " cannot be written to GGUF: ", why...));
}

/// What a graph computes from a batch: each op, with its attributes and its constants.
using Settings = std::vector<std::pair<std::string, std::vector<double>>>;

Settings settings_of(const ir::Graph& graph) {
  std::set<std::size_t> from_batch;
  for (const ir::ValueId input : graph.inputs()) {
    if (llm::find_input(graph.info(input).name)) from_batch.insert(input.index);
  }
  Settings all;
  for (const ir::Node& node : graph.nodes()) {
    if (std::ranges::none_of(node.inputs,
                             [&](ir::ValueId input) { return from_batch.contains(input.index); }))
      continue;
    for (const ir::ValueId output : node.outputs) from_batch.insert(output.index);
    all.push_back({concat("the op ", node.name()), {}});
    const auto add_attribute = [&]<class Field>(const char* name, const Field& field) {
      std::vector<double>& values = all.emplace_back(concat(node.name(), "'s ", name), 0).second;
      if constexpr (std::is_arithmetic_v<Field>) values = {static_cast<double>(field)};
      if constexpr (std::is_same_v<Field, std::optional<float>>) values = {field.value_or(0)};
    };
    std::visit([&](const auto& op) { ops::for_each_attribute(op, add_attribute); }, node.op);
    for (std::size_t i = 0; i < node.inputs.size(); ++i) {
      if (!node.inputs[i]) continue;
      const Tensor& constant = graph.info(node.inputs[i]).constant;
      std::vector<double>& values =
          all.emplace_back(concat(node.name(), "'s ", ops::input_names(node.op)[i]), 0).second;
      for (std::int64_t k = 0; constant.defined() && k < constant.size(); ++k)
        values.push_back(load(constant, k));
    }
  }
  return all;
}

void expect_same_model(const Source& source, const ir::Graph& read) {
  const Settings wanted = settings_of(source.graph());
  const Settings got = settings_of(read);
  const auto is_near = [](double a, double b) {
    return std::fabs(a - b) <= 1e-5 * std::fabs(a) + 1e-20;
  };
  const auto [own, other] = std::ranges::mismatch(wanted, got, [&](const auto& a, const auto& b) {
    return a.first == b.first && std::ranges::equal(a.second, b.second, is_near);
  });
  if (own == wanted.end() && other == got.end()) return;
  const auto& [name, values] = own != wanted.end() ? *own : *other;
  refuse(source, "it has no key for a setting of the config, so ", name,
         values.size() == 1 ? concat(", which is ", values[0], ",") : "", " would differ");
}

/// Gemma 3 and Qwen3.5 add 1 to a norm's weights, and GGUF stores the sum.
double added_to(const ir::Graph& graph, const std::string& name) {
  ir::ValueId floats;
  for (const ir::Node& node : graph.nodes()) {
    if (std::holds_alternative<ops::Cast>(node.op) && graph.info(node.inputs[0]).name == name)
      floats = node.outputs[0];
    if (std::holds_alternative<ops::Add>(node.op) && node.inputs[0] == floats)
      return load(graph.info(node.inputs[1]).constant, 0);
  }
  return 0;
}

/// Experts have a dimension of their own, and any of size 1 is left out.
Shape shape_in_gguf(const Source& source, const std::string& name) {
  const Shape shape = source.type_of(name).shape;
  std::vector<std::int64_t> sizes(shape.begin(), shape.end());
  if (shape.rank() > 1) std::erase(sizes, 1);
  if (const std::optional<io::ExpertLayer>& experts = source.survey().at(name).experts) {
    sizes.insert(sizes.begin(), experts->count);
    sizes[1] /= experts->count;
  }
  return Shape(sizes);
}

}  // namespace

GgufLayout::GgufLayout(Source& source) : source_(source) {
  const io::GgufArchitecture* architecture = io::gguf_architecture_for(source.info().architecture);
  if (architecture == nullptr)
    refuse(source, "anybit reads GGUF files of ", source.info().architecture, ", but writes none");
  const auto without_tower = [&](const std::string& name) {
    return name.starts_with(source.prefix()) ? "model." + name.substr(source.prefix().size())
                                             : name;
  };
  std::map<std::string, Shape> shapes;
  for (const auto& [name, tensor] : source.survey())
    shapes[architecture->name_in_gguf(without_tower(name))] = shape_in_gguf(source, name);
  constexpr std::array<std::string_view, 3> kWithOutputBias{"llama", "gpt2", "gpt-oss"};
  if (shapes.contains("blk.0.attn_output.bias") &&
      std::ranges::count(kWithOutputBias, architecture->name) == 0)
    refuse(source, "llama.cpp has no attention_bias for ", architecture->name);
  keys_ = gguf_keys(source, *architecture, shapes);
  for (const auto& [name, tensor] : keys_.tensors) shapes[name] = tensor.shape();
  for (const auto& [name, shape] : shapes) entries_[name] = {&io::gguf_type("F32"), shape};

  io::GgufWriter outline(std::filesystem::temp_directory_path() / "anybit-outline",
                         {&keys_.metadata, 1}, entries_);
  for (const auto& [name, tensor] : keys_.tensors) outline.write(name, tensor);
  try {
    const io::Checkpoint read(outline.partial_path(), io::Checkpoint::Parts::config_only);
    llm::Survey survey;
    llm::ModelBuilder builder(
        {read, nullptr, &survey}, host_registry(),
        {.quantization = llm::Quantization::none, .precision = source.info().precision});
    llm::build_architecture(builder);
    expect_same_model(source, builder.graph());
    for (const auto& [name, tensor] : source.survey())
      (places_[name] = read.gguf()->tensors().at(without_tower(name))).file.reset();
  } catch (const FormatError& error) {
    refuse(source, error.what());
  }
}

Tensor GgufLayout::floats(const std::string& name, DType dtype) const {
  const io::GgufPlace& place = place_of(name);
  const Tensor stored = source_.read(name);
  const Shape flat{stored.shape()[0], stored.size() / stored.shape()[0]};
  Tensor values = compute(ops::Cast{DType::f32}, stored).reshape(flat);
  if (place.inputs.defined()) values = compute(ops::GatherColumns{}, values, place.inputs);
  const double added = flat[1] == 1 ? added_to(source_.graph(), name) : 0;
  const Tensor placed = Tensor::empty(DType::f32, flat);
  for (std::int64_t row = 0; row < flat[0]; ++row) {
    std::ranges::transform(
        values.slice(row, 1).span<float>(),
        placed.data<float>() + (place.stored_row ? place.stored_row(row) : row) * flat[1],
        [&](float x) {
          return static_cast<float>(place.convert != nullptr ? place.convert(x) : x + added);
        });
  }
  return compute(ops::Cast{dtype}, placed);
}

}  // namespace anybit::quantizer
