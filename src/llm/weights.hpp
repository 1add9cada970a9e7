// Where a model's tensors come from: the checkpoint, unless the adapter has its own. They go by the
// names that transformers gives them, and become constants of the graph.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>

#include "anybit/llm/model.hpp"
#include "io/adapter.hpp"
#include "io/experts.hpp"
#include "io/quantized/methods.hpp"

namespace anybit::llm {

using ir::ValueId;

/// A `router` is a linear layer that is never quantized.
enum class Role : std::uint8_t { plain, linear, transposed_linear, router };

struct SurveyedTensor {
  TensorType type;
  Role role;
  /// If it is the stacked matrices of these, or their biases.
  std::optional<io::ExpertLayer> experts = {};
};

/// The tensors that an architecture reads, by name.
using Survey = std::map<std::string, SurveyedTensor>;

/// The embedding of tokens or of positions.
struct Embedding {
  std::string name;
  Shape shape;
  /// The output head is this table, unless the checkpoint has one of its own.
  bool tied_to_head = false;
  /// The head's input has outliers, so neither it nor the head may be rounded to 8 bits.
  bool head_needs_16_bits = false;
};

inline constexpr const char* kHead = "lm_head";

class Weights {
 public:
  struct Sources {
    const io::Checkpoint& checkpoint;
    io::Adapter* adapter = nullptr;
    /// With one, no weights are read: they are listed there, and become inputs of the graph.
    Survey* survey = nullptr;
    /// The adapters that each row picks one of.
    std::span<io::Adapter> by_request = {};
  };

  Weights(const Sources& sources, ir::Graph& graph, const Registry& registry)
      : sources_(sources), graph_(graph), registry_(registry) {}

  /// Names that begin with `prefix` are stored with `other` in its place, if the module `other` +
  /// `probe` is. A model that was saved without its head lacks a prefix, for example.
  void allow_other_prefix(const std::string& prefix, const std::string& other,
                          const std::string& probe);
  void use_other_prefix(const std::string& prefix, const std::string& other) {
    other_prefixes_[prefix] = other;
  }
  /// `part` of a name is stored as `other`, if any tensor's name has that.
  void allow_other_name(const std::string& part, const std::string& other);
  /// The checkpoint may hold tensors under this module that are of no use.
  void ignore(const std::string& module) { asked_for_->insert(stored_name(module)); }
  /// And those of a multimodal checkpoint's other towers.
  void ignore_all_but_text() { only_text_ = true; }
  /// It spells names as `other` does, which is of the same checkpoint, and what it asks for is no
  /// longer left over for that.
  void follow(const Weights& other) {
    other_prefixes_ = other.other_prefixes_;
    asked_for_ = other.asked_for_;
  }
  const Sources& sources() const { return sources_; }
  const io::Checkpoint& checkpoint() const { return sources_.checkpoint; }
  bool has(const std::string& name) const { return checkpoint().has(stored_name(name)); }
  /// The last dimension of a tensor; 0 if there is none.
  std::int64_t columns_of(const std::string& name) const {
    return has(name) ? checkpoint().entry(stored_name(name)).shape.columns() : 0;
  }
  /// What the checkpoint calls it.
  std::string stored_name(const std::string& name) const;
  /// The rows of an embedding that the adapter brings, which may have more or fewer tokens.
  std::optional<std::int64_t> replaced_vocab_size(const std::string& module) const;

  /// The checkpoint's tensor.
  ValueId stored(const std::string& name, const Shape& shape, Role role = Role::plain);
  /// The adapter's own version of it; none if there is none.
  ValueId replacement(const std::string& name, const Shape& shape,
                      io::Adapter::Saved where = io::Adapter::Saved::anywhere);
  /// Either, as f32. For small tensors.
  ValueId floats(const std::string& name, const Shape& shape);
  ValueId vector(const std::string& name, std::int64_t size) { return floats(name, {size}); }

  /// Where the matrix of `module` is, which is the table's name or kHead.
  struct TableSource {
    /// The adapter's own version, if any; or else the module under which it is stored.
    ValueId replacement;
    std::string stored;
    std::optional<io::TrainedRows> trained;
  };
  TableSource table(const Embedding& table, const std::string& module);
  /// A matrix of floats, with these rows instead of its own.
  ValueId with_rows(ValueId matrix, const io::TrainedRows& trained);

  /// For all three, `shape` is [outputs, inputs].
  std::optional<io::QuantizedLayer> quantized(const std::string& layer, const Shape& shape);
  std::optional<io::Lora> lora(const std::string& module, const Shape& shape) const;
  /// That of each adapter by request; an empty list if none changes the module.
  std::vector<std::optional<io::Lora>> loras(const std::string& module, const Shape& shape) const;

  /// A tensor of GGUF with `count` matrices of this shape, if there is one.
  std::optional<io::QuantizedLayer> stacked(const std::string& module, std::int64_t count,
                                            const Shape& shape);
  /// The stacks of one projection, and its biases if it has any.
  std::pair<std::vector<io::ExpertStack>, Tensor> experts(io::ExpertLayer layer);
  /// For a survey, which reads no weights.
  bool only_lists() const { return sources_.survey != nullptr; }
  ValueId list(const std::string& name, const SurveyedTensor& tensor);

  /// A constant that follows from the checkpoint alone. `label` tells it from all others that do.
  ValueId constant(Tensor tensor, std::string label);
  /// The same for a layer's tensors, in the order of `MatrixInputs`. They are read when planning
  /// comes to them.
  std::vector<ValueId> constants(const io::QuantizedLayer& layer, const std::string& label);
  /// Once the model is built: lets plans share those without hashing them.
  void set_fingerprints(const Digest& checkpoint);

  /// `op` on a weight. That is left to planning, unless the weight already takes up memory.
  std::vector<ValueId> convert(const ops::Op& op, ValueId weight);
  /// The elements of a value that follows from constants alone, computed now.
  Tensor evaluate(ValueId value) const;
  Tensor evaluate(const ops::Op& op, const std::vector<ValueId>& inputs,
                  std::size_t output = 0) const;

  /// Once the model is built: names a tensor of the checkpoint that it has not asked for, if any.
  /// In GGUF, where nothing is left over by chance, that is an error.
  void note_unused(const Note& note) const;

 private:
  bool is_stored(const std::string& module) const;

  Sources sources_;
  ir::Graph& graph_;
  const Registry& registry_;
  /// The longer of two that match comes first.
  std::map<std::string, std::string, std::greater<>> other_prefixes_;
  std::map<std::string, std::string> other_names_;
  bool only_text_ = false;
  /// Stored names, and those of the layers that are stored quantized.
  std::shared_ptr<std::set<std::string>> asked_for_ = std::make_shared<std::set<std::string>>();
  /// By the index of a constant.
  std::map<std::size_t, std::string> labels_;
};

}  // namespace anybit::llm
