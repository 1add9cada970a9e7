// The parts that Llama and its descendants are made of.
#pragma once

#include <functional>

#include "llm/model_builder.hpp"
#include "llm/rope.hpp"

namespace anybit::llm {

/// A rope in the graph.
struct Rotation {
  /// None for a layer without rope.
  ValueId table;
  /// How many elements of a head it turns, from the first on.
  std::int64_t turned = 0;
};

/// What one layer's attention is like. `Decoder::usual_attention` gives a start.
struct AttentionStyle {
  std::int64_t kv_heads, head_size;
  Rotation rotation;
  /// The positions that it sees; 0 for all.
  std::int64_t window = 0;
  std::optional<float> scale;
  bool qkv_bias = false;
  bool output_bias = false;
  /// Q, K and V are one matrix.
  bool fused = false;
  /// Each head's query and key is normalized before it is rotated; and its value, with no weights.
  bool qk_norm = false;
  bool v_norm = false;
  /// There is no V matrix: K's serves for both.
  bool values_from_keys = false;
  /// Each head has a score that takes a share of its attention, and gives nothing.
  bool sinks = false;
  /// After each head's query, Q has a gate for its output.
  bool output_gate = false;
};

struct ExpertStyle {
  std::int64_t count, inner;
  ops::ChooseExperts choice;
  /// By expert, what its weight is multiplied by, if anything.
  ValueId factors = {};
  /// gpt-oss has its own activation, and its own layout.
  std::optional<ops::ClampedSwiglu> gpt_oss = {};
};

class Decoder {
 public:
  using KeysAndValues = ModelBuilder::KeysAndValues;

  /// Reads the sizes, once the config has its defaults.
  Decoder(ModelBuilder& builder, RopeSettings rope_settings);
  explicit Decoder(ModelBuilder& builder) : Decoder(builder, RopeSettings(builder.config())) {}

  ModelBuilder& b;
  const Config& config;
  const std::int64_t width, layers, heads;
  const float eps;
  const Embedding tokens;
  /// What is added to the stored weights of every norm.
  float norm_offset = 0;
  const char* activation_key = "hidden_act";

  /// What the names of a layer's modules begin with.
  std::string name_of(std::int64_t layer) const;
  /// Whether the layer has a window: as `layer_types` says, and without that as `usually`.
  bool slides(std::int64_t layer, bool usually) const;
  /// The config's `sliding_window` if the layer slides, or else 0.
  std::int64_t window_of(std::int64_t layer, bool usually) const;

  Rotation rotation(const RopeSettings& settings, std::int64_t head_size);
  /// The config's heads and its rope.
  AttentionStyle usual_attention();

  ValueId norm(ValueId x, const std::string& name) { return b.rms_norm(x, name, eps, norm_offset); }
  /// Each `size` columns, such as a head, by themselves.
  ValueId norm_in_pieces(ValueId x, std::int64_t size, const std::string& name);
  ValueId sum(ValueId x, ValueId y) { return b.add(ops::Add{}, {x, y}); }
  /// activation(gate) · up
  ValueId gated(ValueId gate, ValueId up);
  /// If `kv` holds none, it gets this layer's. Otherwise the layer has none of its own.
  ValueId attention(ValueId h, std::int64_t layer, const AttentionStyle& style, KeysAndValues& kv);
  /// The last attention gives only the rows whose logits are wanted. This does the same to a value
  /// from before an attention.
  ValueId remaining_rows(ValueId x) { return b.has_only_wanted_rows() ? b.wanted_rows(x) : x; }
  /// For what a layer has mixed in from earlier tokens: those rows, if it is the last.
  ValueId narrowed_if_last(ValueId h, std::int64_t layer) {
    return layer == layers - 1 ? b.wanted_rows(h) : h;
  }
  ValueId mlp(ValueId h, const std::string& name, std::int64_t inner, bool bias = false);
  /// `scores` are the router's.
  ValueId experts(ValueId h, ValueId scores, const std::string& name, const ExpertStyle& style);

  /// The whole of a model whose layers are x += attention(norm(x)), x += feed_forward(norm(x)).
  /// `feed_forward` gets the layer, and by default is `mlp`.
  void build_like_llama(const std::function<AttentionStyle(std::int64_t)>& style_of,
                        const std::function<ValueId(ValueId, std::int64_t)>& feed_forward = {});

 private:
  ValueId rotated(ValueId x, const AttentionStyle& style);

  RopeSettings rope_;
};

}  // namespace anybit::llm
