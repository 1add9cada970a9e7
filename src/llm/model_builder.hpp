// The parts that architectures are written in. They hide where weights come from, how they are
// quantized, and which inputs the graph has.
#pragma once

#include <list>
#include <string>
#include <vector>

#include "anybit/llm/model.hpp"
#include "llm/batch_inputs.hpp"
#include "llm/config.hpp"
#include "llm/lora.hpp"
#include "llm/matrices.hpp"

namespace anybit::llm {

class ModelBuilder {
 public:
  ModelBuilder(const Weights::Sources& sources, const Registry& registry,
               const ModelOptions& options);
  ModelBuilder(const ModelBuilder&) = delete;
  ModelBuilder& operator=(const ModelBuilder&) = delete;

  /// That of the text model, once `take_text_model` is called.
  Config& config() { return config_; }
  const io::Json& whole_config() const { return whole_config_; }
  /// One that is nested in the checkpoint's.
  void take_config(const char* key);
  /// Of a multimodal checkpoint. Its other towers are left alone.
  void take_text_model();
  /// What the names of a decoder's modules begin with.
  const std::string& prefix() const { return prefix_; }
  void set_prefix(std::string prefix) { prefix_ = std::move(prefix); }
  bool wants_long_context() const { return options_.long_context; }
  Weights& weights() { return weights_; }
  const io::Checkpoint& checkpoint() const { return weights_.checkpoint(); }
  /// The config's, unless the adapter brings this embedding with more or fewer tokens.
  std::int64_t vocab_size(const std::string& table) const {
    return weights_.replaced_vocab_size(table).value_or(config_.size("vocab_size"));
  }
  /// For a model that generates no text, and for a tower. Call before anything is built.
  void set_task(Task task);
  /// Every architecture calls it before anything is built. `planned` leaves room for saved sessions
  /// that are longer.
  void set_context_length(std::int64_t tokens, std::int64_t planned = 0);

  /// Before anything is built: `wanted_rows` keeps all rows, since a drafting head reads them.
  void keep_all_rows() { keeps_all_rows_ = true; }
  /// A builder for another plan of this model, such as a tower's, on the same weights. Its graph
  /// has the inputs and outputs that it is given by name.
  ModelBuilder& add_plan(const std::string& name);

  /// What a batch says. The graph gets each input that is asked for, and no other.
  ValueId input(Input which);
  /// One of those that are rows of floats.
  ValueId input(Input which, std::int64_t width);
  ValueId input(std::string name, const TensorType& largest) {
    return graph_.input(std::move(name), largest);
  }
  void output(std::string name, ValueId value) { graph_.output(value, std::move(name)); }
  /// A tensor that the sequences keep, with a slot of this type for each page or state. Its shape
  /// has a leading 1. The rest of a page is [any, kPageTokens, run], so that it can be cut at a
  /// token.
  ValueId state(StateKind kind, const TensorType& slot, std::int64_t run = 1);
  ValueId add(const ops::Op& op, std::vector<ValueId> inputs) {
    return graph_.add(op, std::move(inputs));
  }
  std::vector<ValueId> add_node(const ops::Op& op, std::vector<ValueId> inputs) {
    return graph_.add_node(op, std::move(inputs));
  }
  ValueId constant(Tensor tensor) { return graph_.constant(std::move(tensor)); }

  /// A plain table is read straight from the mapped file, so only the rows that are used take up
  /// memory.
  ValueId embedding(const Embedding& table, ValueId ids);
  /// The embeddings of the batch's tokens, times `factor`, with the rows of pictures among them. A
  /// drafting head's batch brings its own.
  ValueId token_rows(const Embedding& table, double factor = 1);
  /// Once that is called: the tower's row for each token of a picture, and zeros for the others.
  ValueId picture_rows() const { return picture_rows_; }
  /// For nodes that only put pictures among the tokens. A text thus has one cache key, with or
  /// without a tower.
  void mark_as_exact(std::size_t first_node);
  ValueId linear(ValueId x, const LinearLayer& layer);
  /// The same with floats that are no matrix of the checkpoint, such as a convolution's filters.
  ValueId linear(ValueId x, ValueId weight, ValueId bias) {
    return matrices_.multiply(x, matrices_.plain_matrix(weight, graph_.type(weight).shape), bias);
  }
  /// One projection of the experts that each row has `chosen`.
  ValueId experts(ValueId x, ValueId chosen, const io::ExpertLayer& layer);
  /// Each head of x[rows, heads, inputs] times a matrix of its own.
  ValueId linear_by_head(ValueId x, const HeadMatrices& layer);
  /// `added` is added to the stored weights. With no name, they are all 1.
  ValueId rms_norm(ValueId x, const std::string& name, float eps, float added = 0);
  ValueId layer_norm(ValueId x, const std::string& name, float eps, bool bias = true);
  ValueId filled(std::int64_t size, double value);
  ValueId scaled(ValueId x, double factor);
  /// x plus a vector.
  ValueId shifted(ValueId x, ValueId bias) {
    return add(ops::ScaleColumns{}, {x, filled(width_of(x), 1), bias});
  }
  /// `count` columns. Column i is column `source(i)` of x, or zero if x has no such column.
  ValueId gathered(ValueId x, std::int64_t count, FunctionRef<std::int64_t(std::int64_t)> source);
  /// The columns of x, and then those of y.
  ValueId joined(ValueId x, ValueId y);
  /// The activation that the config names.
  ValueId activation(ValueId x, const io::Json& name, const std::string& fallback);

  /// The keys and values of a batch, and the layer of the KV cache that keeps them.
  struct KeysAndValues {
    ValueId k, v, key_cache, value_cache;
    Input table = Input::page_table, places = Input::places;
    /// As in `PagedAttention`. Without `v`, the architecture sets it.
    std::int64_t value_size = 0;
    /// How far back it keeps them, or 0 for all the way.
    std::int64_t window = 0;
  };
  /// With a `window`, older positions may be forgotten. The values may be narrower than the keys,
  /// or left out.
  KeysAndValues cached(ValueId k, ValueId v, std::int64_t head_size, std::int64_t window = 0);
  /// For a drafting head: the cache of its model's `theirs`, with k and v still to be set.
  KeysAndValues borrowed(const KeysAndValues& theirs);
  /// Layers may share `kv`.
  ValueId attention(ops::PagedAttention op, ValueId q, const KeysAndValues& kv, ValueId sinks = {},
                    ValueId chosen = {}, ValueId last_seen = {});
  /// The op with a cache of its own.
  ValueId choose_keys(const ops::ChooseKeys& op, ValueId q, ValueId k);
  /// An op of ops/recurrent.hpp. Its cells and their numbers follow `inputs`. The shape of one
  /// cell has a leading 1.
  ValueId recurrent(const ops::Op& op, std::vector<ValueId> inputs, const Shape& one_cell);
  /// The rows of x whose logits are wanted. After the last attention or recurrent op, no other row
  /// matters.
  ValueId wanted_rows(ValueId x);
  /// Ends the graph. `table` is the embedding of the tokens. A `cap` bounds the logits softly. For
  /// any task but generation, x itself is the result.
  void head(ValueId x, const Embedding& table, float cap = 0);
  /// x times the output head, or its first rows, as it is without an adapter's LoRA.
  ValueId draft_logits(ValueId x, const Embedding& table, std::int64_t tokens);
  /// Then, for an embedder or a classifier: what is done to each text's pooled vector. `layers`
  /// gets the builder of the plan `kPooledPlan`, and those vectors.
  void after_pooling(FunctionRef<ValueId(ModelBuilder&, ValueId)> layers);

  std::int64_t width_of(ValueId x) const { return graph_.type(x).shape.columns(); }
  ModelInfo& info() { return info_; }
  ir::Graph& graph() { return graph_; }
  /// What a drafting head may read of a model that has been built.
  struct Exposed {
    /// The residual stream before each layer and after the last, as far as the architecture tells
    /// it.
    std::vector<ValueId> layer_inputs;
    /// After the layers. Unless the architecture sets it, it is what the output head reads.
    ValueId last;
    Embedding table;
    /// Gemma 4's last keys and values of each kind: by whether a layer slides, and its head size.
    std::map<std::pair<bool, std::int64_t>, KeysAndValues> shared;
  };
  Exposed exposed;
  /// If this builds a drafting head: its model, and which of that one's values its features are.
  ModelBuilder* target = nullptr;
  std::vector<ValueId> features_in_target;
  /// If this builds a tower: what makes each of the graph's inputs from a medium, in their order.
  std::vector<std::function<Tensor(const Tensor&)>> makers;
  /// Set before anything is built, for a graph that is trained. Its batches hold whole sequences,
  /// so no state outlives its op, and layers share theirs.
  struct Training {
    /// Gives a linear layer's output in place of y.
    std::function<ValueId(ValueId y, ValueId x, const LinearLayer& layer)> adapt;
    /// Ends the graph. `logits_of` takes any rows of x through the output head.
    std::function<void(ValueId x, FunctionRef<ValueId(ValueId)> logits_of)> finish;
  };
  std::optional<Training> training;
  /// Those of `add_plan`.
  std::list<std::pair<std::string, std::unique_ptr<ModelBuilder>>> others;

 private:
  ValueId only_wanted(ValueId x);
  /// x · matrixᵀ + bias, and what the adapter does to `module`. It may be a table's head.
  ValueId product(ValueId x, Matrix matrix, ValueId bias, const std::string& module,
                  const Shape& shape, const Embedding* head_of = nullptr);
  /// The same where each row has an adapter of its own.
  ValueId product_by_request(ValueId x, const Matrix& matrix, ValueId bias, const LoraStack& stack);

  io::Json whole_config_;
  Config config_;
  std::string prefix_ = "model.";
  ModelOptions options_;
  const Registry& registry_;
  ModelInfo info_;
  ir::Graph graph_;
  Weights weights_;
  Matrices matrices_;
  /// By `Input`.
  std::array<ValueId, kInputs.size()> inputs_;
  DType state_dtype_;
  bool only_wanted_rows_ = false;
  ValueId picture_rows_;
  bool keeps_all_rows_ = false;
};

}  // namespace anybit::llm
