#include "llm/weights.hpp"

#include "core/elements.hpp"
#include "core/text.hpp"

namespace anybit::llm {

void Weights::allow_other_prefix(const std::string& prefix, const std::string& other,
                                 const std::string& probe) {
  if (io::has_layer(sources_.checkpoint, other + probe)) use_other_prefix(prefix, other);
}

void Weights::allow_other_name(const std::string& part, const std::string& other) {
  const auto has_it = [&](const std::string& name) {
    return name.find(other) != std::string::npos;
  };
  if (std::ranges::any_of(sources_.checkpoint.names(), has_it)) other_names_[part] = other;
}

std::string Weights::stored_name(const std::string& name) const {
  std::string stored = name;
  for (const auto& [part, other] : other_names_) {
    if (const std::size_t at = stored.find(part); at != std::string::npos)
      stored.replace(at, part.size(), other);
  }
  for (const auto& [prefix, other] : other_prefixes_) {
    if (stored.starts_with(prefix)) return other + stored.substr(prefix.size());
  }
  return stored;
}

bool Weights::is_stored(const std::string& module) const {
  return io::has_layer(sources_.checkpoint, stored_name(module));
}

std::optional<std::int64_t> Weights::replaced_vocab_size(const std::string& module) const {
  if (sources_.adapter == nullptr) return std::nullopt;
  return sources_.adapter->replacement_rows(module + ".weight");
}

ValueId Weights::stored(const std::string& name, const Shape& shape, Role role) {
  const io::Checkpoint& checkpoint = sources_.checkpoint;
  const std::string& key = *asked_for_->insert(stored_name(name)).first;
  if (sources_.survey == nullptr) return constant(checkpoint.weights(key, shape), key);
  const TensorType type = checkpoint.parts() == io::Checkpoint::Parts::config_only
                              ? TensorType{DType::f32, shape}
                              : checkpoint.weights_type(key, shape);
  return list(name, {type, role});
}

ValueId Weights::list(const std::string& name, const SurveyedTensor& tensor) {
  (*sources_.survey)[name] = tensor;
  return graph_.input(name, tensor.type);
}

ValueId Weights::replacement(const std::string& name, const Shape& shape,
                             io::Adapter::Saved where) {
  if (sources_.adapter == nullptr) return {};
  const std::optional<Tensor> own = sources_.adapter->replacement(name, shape, where);
  if (!own) return {};
  // What it replaces may be stored quantized, in tensors of any name within its module.
  const bool is_matrix = shape.rank() == 2 && sources_.checkpoint.gguf() == nullptr;
  asked_for_->insert(stored_name(is_matrix ? name.substr(0, name.rfind('.')) : name));
  return graph_.constant(*own);
}

ValueId Weights::floats(const std::string& name, const Shape& shape) {
  const ValueId own = replacement(name, shape);
  return graph_.add(ops::Cast{DType::f32}, {own ? own : stored(name, shape)});
}

Weights::TableSource Weights::table(const Embedding& table, const std::string& module) {
  const std::string other = module == kHead ? table.name : kHead;
  // As in transformers, either of a tied pair may be stored, and if both are, they are not tied.
  const bool tied = table.tied_to_head && !(is_stored(module) && is_stored(other));
  const bool is_source = is_stored(module) || (module != kHead && !is_stored(other));

  TableSource source{replacement(module + ".weight", table.shape),
                     tied && !is_source ? other : module};
  if (!source.replacement && table.tied_to_head && (tied || module != kHead))
    source.replacement = replacement(other + ".weight", table.shape, io::Adapter::Saved::in_place);
  if (sources_.adapter == nullptr) return source;

  source.trained = sources_.adapter->trained_rows(module, table.shape);
  if (!source.trained && table.tied_to_head && module == kHead)
    source.trained = sources_.adapter->trained_rows(other, table.shape);
  return source;
}

ValueId Weights::with_rows(ValueId matrix, const io::TrainedRows& trained) {
  const auto [dtype, shape] = graph_.type(matrix);
  const Tensor result =
      evaluate(ops::Cast{dtype == trained.rows.dtype() ? dtype : DType::f32}, {matrix});
  for (std::int64_t i = 0; i < trained.rows.size(); ++i) {
    const std::int64_t token = trained.tokens[static_cast<std::size_t>(i / shape[1])];
    store(result, token * shape[1] + i % shape[1], load(trained.rows, i));
  }
  graph_.take_constant(matrix);
  return graph_.constant(result);
}

std::optional<io::QuantizedLayer> Weights::quantized(const std::string& layer, const Shape& shape) {
  auto found = io::read_quantized(sources_.checkpoint, stored_name(layer), shape);
  if (found)
    asked_for_->insert(
        stored_name(sources_.checkpoint.gguf() != nullptr ? layer + ".weight" : layer));
  return found;
}

std::optional<io::Lora> Weights::lora(const std::string& module, const Shape& shape) const {
  return sources_.adapter != nullptr ? sources_.adapter->lora(module, shape) : std::nullopt;
}

std::vector<std::optional<io::Lora>> Weights::loras(const std::string& module,
                                                    const Shape& shape) const {
  std::vector<std::optional<io::Lora>> all;
  for (io::Adapter& adapter : sources_.by_request) all.push_back(adapter.lora(module, shape));
  if (std::ranges::none_of(all, [](const auto& lora) { return lora.has_value(); })) all.clear();
  return all;
}

std::optional<io::QuantizedLayer> Weights::stacked(const std::string& module, std::int64_t count,
                                                   const Shape& shape) {
  const io::GgufModel* gguf = checkpoint().gguf();
  const std::string name = stored_name(module + ".weight");
  if (gguf == nullptr || !checkpoint().has(name)) return std::nullopt;
  checkpoint().expect_shape(*asked_for_->insert(name).first, {count, shape[0], shape[1]});
  return gguf->tensors().at(name).rows(shape.with(0, count * shape[0]), std::identity());
}

std::pair<std::vector<io::ExpertStack>, Tensor> Weights::experts(io::ExpertLayer layer) {
  layer.name = stored_name(layer.name);
  const std::string parent = layer.name.substr(0, layer.name.rfind('.'));
  // MLX's names, and Granite's.
  for (const std::string& other : {parent + ".switch_mlp", layer.name + ".switch_glu"}) {
    if (io::has_layer(sources_.checkpoint, other + ".down_proj")) layer.name = other;
  }
  if (io::has_layer(sources_.checkpoint, parent + ".output_linear")) layer.name = parent;
  if (sources_.checkpoint.gguf() == nullptr) asked_for_->insert(layer.name);
  // In GGUF, a tensor such as a scale beside these would change the result.
  for (const std::string_view matrix :
       {anybit::to_string(layer.projection), std::string_view("gate_up_proj")}) {
    asked_for_->insert(concat(layer.name, ".", matrix, ".weight"));
    if (layer.like_gpt_oss) asked_for_->insert(concat(layer.name, ".", matrix, ".bias"));
  }
  return {io::read_experts(sources_.checkpoint, layer),
          layer.like_gpt_oss ? io::read_expert_biases(sources_.checkpoint, layer) : Tensor()};
}

ValueId Weights::constant(Tensor tensor, std::string label) {
  const ValueId value = graph_.constant(std::move(tensor));
  labels_[value.index] = std::move(label);
  return value;
}

std::vector<ValueId> Weights::constants(const io::QuantizedLayer& layer, const std::string& label) {
  // One reading gives all the tensors, and each is handed out once. The last to go frees the file's
  // pages.
  struct Pending {
    std::function<MatrixInputs<Tensor>()> read;
    decltype(in_order(read())) tensors;
  };
  const auto pending = std::make_shared<Pending>(Pending{layer.read});
  std::vector<ValueId> values;
  for (const std::optional<TensorType>& type :
       in_order(ops::storage_types(layer.format, layer.shape, layer.floats))) {
    const std::size_t index = values.size();
    values.emplace_back();
    if (!type) continue;
    values.back() = graph_.constant(*type, [pending, index] {
      if (!pending->tensors[index].defined()) pending->tensors = in_order(pending->read());
      return std::exchange(pending->tensors[index], Tensor());
    });
    labels_[values.back().index] = concat(label, ", stored tensor ", index);
  }
  return values;
}

void Weights::set_fingerprints(const Digest& checkpoint) {
  for (const auto& [index, label] : labels_)
    graph_.set_fingerprint({index}, checkpoint.then(Digest::of(label)));
}

std::vector<ValueId> Weights::convert(const ops::Op& op, ValueId weight) {
  // A mapped view is read-only. Tensors that a file leaves misaligned, as GPT-2's does, are copies,
  // and keeping them all until planning would hold the whole checkpoint in memory.
  if (!graph_.info(weight).constant.writable()) return graph_.add_node(op, {weight});
  const Tensor data = graph_.take_constant(weight);
  std::vector<ValueId> results;
  for (Tensor& result : registry_.run(op, {&data, 1}))
    results.push_back(graph_.constant(std::move(result)));
  return results;
}

Tensor Weights::evaluate(ValueId value) const {
  if (!value) return {};
  for (const ir::Node& node : graph_.nodes()) {
    for (std::size_t i = 0; i < node.outputs.size(); ++i) {
      if (node.outputs[i] == value) return evaluate(node.op, node.inputs, i);
    }
  }
  const ir::Graph::ValueInfo& info = graph_.info(value);
  return info.make ? info.make() : info.constant;
}

Tensor Weights::evaluate(const ops::Op& op, const std::vector<ValueId>& inputs,
                         std::size_t output) const {
  std::vector<Tensor> tensors;
  tensors.reserve(inputs.size());
  for (const ValueId input : inputs) tensors.push_back(evaluate(input));
  return registry_.run(op, tensors)[output];
}

void Weights::note_unused(const Note& note) const {
  std::vector<std::string> unused = sources_.checkpoint.names();
  std::erase_if(unused, [&](const std::string& name) {
    if (only_text_ && name.find("language_model.") == std::string::npos) return true;
    // Older versions of transformers saved these, which follow from the config.
    // The last two are for a KV cache in 8 bits.
    for (const char* buffer : {".rotary_emb.inv_freq", ".position_ids", ".attn.bias",
                               ".attn.masked_bias", ".k_scale", ".v_scale"}) {
      if (name.ends_with(buffer)) return true;
    }
    for (std::size_t end = name.size(); end != 0 && end != std::string::npos;
         end = name.rfind('.', end - 1)) {
      if (asked_for_->contains(name.substr(0, end))) return true;
    }
    return false;
  });
  if (unused.empty()) return;
  const io::Checkpoint& checkpoint = sources_.checkpoint;
  const std::string message =
      concat(checkpoint.path().string(), ": the model that ", checkpoint.config_name(),
             " describes has no place for tensor ", checkpoint.name_in_file(unused.front()),
             unused.size() > 1 ? concat(" and ", unused.size() - 1, " more") : "");
  if (checkpoint.gguf() != nullptr) throw Unsupported(message);
  if (note) note(message);
}

}  // namespace anybit::llm
