// The parts that architectures are written in. They hide where weights come from, how they are
// quantized, and which inputs the graph has.
#pragma once

#include <array>
#include <map>
#include <string>
#include <vector>

#include "anybit/llm/model.hpp"
#include "llm/weights.hpp"

namespace anybit::llm {

using ir::ValueId;

/// The graph's first inputs, all i32. Each layer's keys and values follow. Its one output holds
/// the logits of the wanted rows.
struct GraphInputs {
  static constexpr std::size_t kTokens = 0;
  static constexpr std::size_t kPositions = 1;
  static constexpr std::size_t kStart = 2;
  static constexpr std::size_t kWantedRows = 3;
  static constexpr std::size_t kCount = 4;
};

/// A linear layer of the checkpoint: `name`.weight, and `name`.bias if it has one.
struct LinearLayer {
  std::string name;
  std::int64_t outputs;
  bool bias = false;
  /// Stored as [inputs, outputs], as GPT-2 does.
  bool transposed = false;
};

/// How far `fast` may narrow the output head.
enum class HeadWidth : std::uint8_t { eight_bits, sixteen_bits };

struct Embedding {
  std::string name;
  Shape shape;
  /// The output head is this table, unless the checkpoint has one of its own.
  bool tied_to_head = false;
};

enum class Role : std::uint8_t { plain, linear, transposed_linear };

struct SurveyedTensor {
  TensorType type;
  Role role;
};

/// The tensors that an architecture reads, by name.
using Survey = std::map<std::string, SurveyedTensor>;

class ModelBuilder {
 public:
  /// With a `survey`, no weights are read: they are listed there, and become inputs of the graph.
  ModelBuilder(Weights& weights, const Registry& registry, const ModelOptions& options,
               Survey* survey = nullptr);

  const io::Json& config() const { return weights_.config(); }
  /// A positive size from the config.
  std::int64_t size(std::string_view key, std::optional<std::int64_t> fallback = {}) const;
  /// The config's, unless the adapter brings this embedding with more or fewer tokens.
  std::int64_t vocab_size(const std::string& table) const {
    return weights_.replacement_rows(table + ".weight").value_or(size("vocab_size"));
  }
  /// For a key of the config that asks for something which we lack.
  void refuse_if_set(std::string_view key) const;
  void allow_missing_prefix(const std::string& prefix, const std::string& probe) {
    weights_.allow_missing_prefix(prefix, probe);
  }
  /// Call before anything is built.
  void set_context_length(std::int64_t tokens) { info_.context_length = tokens; }

  ValueId tokens() const { return graph_.inputs()[GraphInputs::kTokens]; }
  ValueId positions() const { return graph_.inputs()[GraphInputs::kPositions]; }
  ValueId add(const ops::Op& op, std::vector<ValueId> inputs) {
    return graph_.add(op, std::move(inputs));
  }
  ValueId constant(Tensor tensor) { return graph_.constant(std::move(tensor)); }

  /// Reads rows straight from the mapped file, so only those that are used take up memory.
  ValueId embedding(const Embedding& table, ValueId ids);
  ValueId linear(ValueId x, const LinearLayer& layer);
  ValueId rms_norm(ValueId x, const std::string& name, float eps);
  ValueId layer_norm(ValueId x, const std::string& name, float eps);
  /// The activation that the config names.
  ValueId activation(ValueId x, const io::Json& name, const std::string& fallback);
  /// Adds a layer to the KV cache.
  ValueId attention(const ops::Attention& op, const std::array<ValueId, 3>& qkv,
                    std::int64_t head_size);
  /// The rows of x whose logits are wanted. After the last attention no other row matters.
  ValueId wanted_rows(ValueId x);
  /// Ends the graph. `table` is the embedding of the tokens.
  void head(ValueId x, const Embedding& table, HeadWidth width);

  ModelInfo& info() { return info_; }
  ir::Graph take_graph() { return std::move(graph_); }

 private:
  std::int64_t width_of(ValueId x) const { return graph_.type(x).shape.columns(); }
  /// `op` on a weight. That is left to planning, unless the weight already takes up memory.
  std::vector<ValueId> convert(const ops::Op& op, ValueId weight);
  /// A small tensor, as f32.
  ValueId vector(const std::string& name, std::int64_t size);

  /// A tensor of the checkpoint; the second also takes the adapter's.
  ValueId stored(const std::string& name, const Shape& shape, Role role = Role::plain);
  ValueId dense(const std::string& name, const Shape& shape);

  /// A layer and the head, as yet without LoRA.
  ValueId product(ValueId x, const LinearLayer& layer);
  ValueId head_product(ValueId x, const Embedding& table, HeadWidth width);
  ValueId as_stored(ValueId x, ValueId bias, const io::QuantizedLayer& layer, const Shape& shape);
  /// y, the module's output for x, plus what the adapter adds. It stays beside the weights,
  /// unmerged.
  ValueId adapted(ValueId x, ValueId y, const std::string& module);
  ValueId add_lora(ValueId y, ValueId narrow, const io::Lora& lora);

  Weights& weights_;
  const Registry& registry_;
  Survey* survey_;
  /// What plain layers are quantized to.
  Quantization quantization_;
  bool only_wanted_rows_ = false;
  ModelInfo info_;
  ir::Graph graph_;
};

}  // namespace anybit::llm
