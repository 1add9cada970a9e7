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
  /// Each half of a head has its pairs within itself, as in Gemma 4's tower.
  bool by_halves = false;
};

/// What a family calls its modules and settings, where that differs from Llama. A norm that is null
/// does not exist.
struct Names {
  /// Null for a tower.
  const char* embedding = "embed_tokens";
  const char* layers = "layers";
  const char* last_norm = "norm";
  /// A layer is a *mixer*, such as attention, which looks at earlier tokens; and a feed-forward.
  const char* before_mixer = "input_layernorm";
  const char* after_mixer = nullptr;
  const char* before_feed_forward = "post_attention_layernorm";
  const char* after_feed_forward = nullptr;

  const char* attention = "self_attn";
  /// If it is set, Q, K and V are one matrix.
  const char* qkv = nullptr;
  const char* output = "o_proj";
  /// With an empty name, a norm has no weights.
  const char* q_norm = "q_norm";
  const char* k_norm = "k_norm";

  /// Without a gate, a feed-forward is down(activation(up)).
  const char* gate = "gate_proj";
  const char* up = "up_proj";
  const char* down = "down_proj";

  const char* eps_key = "rms_norm_eps";
  const char* activation_key = "hidden_act";
};

/// What one layer's attention is like. `Decoder::usual_attention` gives a start.
struct AttentionStyle {
  std::int64_t kv_heads, head_size;
  Rotation rotation;
  /// The positions that it sees; 0 for all.
  std::int64_t window = 0;
  std::optional<float> scale;
  bool qkv_bias = false;
  bool keys_lack_bias = false;
  bool output_bias = false;
  /// Each head's query and key is normalized before it is rotated; and its value, with no weights.
  bool qk_norm = false;
  bool v_norm = false;
  /// There is no V matrix: K's serves for both.
  bool values_from_keys = false;
  /// Each head has a score that takes a share of its attention, and gives nothing.
  bool sinks = false;
  /// After each head's query, Q has a gate for its output.
  bool output_gate = false;
  /// Or this module has the gates: one for each head, or else for each element.
  const char* gate = nullptr;
  bool gates_whole_heads = false;
  /// As in `PagedAttention`.
  float cap = 0;
  /// [rows, 1], which multiplies each row's queries.
  ValueId query_factors = {};
  /// As in `PagedAttention`.
  ValueId chosen = {}, last_seen = {};
  /// It does not see the recording that its sequence begins with.
  bool follows_recording = false;
};

struct ExpertStyle {
  std::int64_t count, inner;
  ops::ChooseExperts choice;
  /// By expert, what its weight is multiplied by, if anything.
  ValueId factors = {};
  /// gpt-oss has its own activation, and its own layout.
  std::optional<ops::ClampedSwiglu> gpt_oss = {};
  /// As in `ChooseExperts`.
  ValueId shares = {};
};

class Decoder {
 public:
  using KeysAndValues = ModelBuilder::KeysAndValues;

  /// Gets its normalized input and the layer's number.
  using Block = std::function<ValueId(ValueId, std::int64_t)>;

  /// Reads the sizes, once the config has its defaults.
  Decoder(ModelBuilder& builder, RopeSettings rope_settings, const Names& own_names = {});
  explicit Decoder(ModelBuilder& builder, const Names& own_names = {})
      : Decoder(builder, RopeSettings(builder.config()), own_names) {}

  ModelBuilder& b;
  const Config& config;
  Names names;
  const std::int64_t width, layers, heads;
  const float eps;
  const Embedding tokens;
  /// It builds only the MTP layer, whose number is `layers`.
  const bool is_mtp = b.info().draft_head == "mtp";
  /// The last layer that has a mixer.
  std::int64_t last_mixer = is_mtp ? layers : layers - 1;
  /// What is added to the stored weights of every norm.
  float norm_offset = 0;
  /// Of the norms that come after a block.
  float eps_after = eps;
  /// What a block's result is multiplied by before it is added.
  double residual_factor = 1;
  /// Its norms are layer norms.
  bool centres = false;
  /// Those of attention and of `mlp`.
  std::function<ValueId(ValueId, const LinearLayer&)> linear =
      [own = &b](ValueId x, const LinearLayer& layer) { return own->linear(x, layer); };

  /// What the names of a layer's modules begin with.
  std::string name_of(std::int64_t layer) const;
  /// Its item of a list in the config; absent if the list is, and for the MTP layer.
  io::Json item_of(const char* list, std::int64_t layer) const;
  /// Whether the layer has a window: as `layer_types` says, and without that as `usually`.
  bool slides(std::int64_t layer, bool usually) const;
  /// The config's `sliding_window` if the layer slides, or else 0.
  std::int64_t window_of(std::int64_t layer, bool usually) const;

  /// With `for_size`, it is for heads of that size, and turns as many elements as it does of the
  /// others.
  Rotation rotation(const RopeSettings& settings, std::int64_t head_size,
                    std::int64_t for_size = 0);
  /// A table for a rope in which each pair turns by one of several positions.
  ValueId table_by_axes(std::span<const ValueId> positions, const std::vector<float>& frequencies,
                        FunctionRef<std::size_t(std::int64_t pair)> axis_of);
  ValueId rotated(ValueId x, Rotation rotation, std::int64_t head_size);
  /// The config's heads and its rope.
  AttentionStyle usual_attention();

  ValueId norm(ValueId x, const std::string& name) {
    return centres ? b.layer_norm(x, name, eps) : b.rms_norm(x, name, eps, norm_offset);
  }
  /// Each `size` columns, such as a head, by themselves.
  ValueId norm_in_pieces(ValueId x, std::int64_t size, const std::string& name);
  ValueId sum(ValueId x, ValueId y) { return b.add(ops::Add{}, {x, y}); }
  ValueId product(ValueId x, ValueId y) { return b.add(ops::Mul{}, {x, y}); }
  ValueId slice(ValueId x, std::int64_t first, std::int64_t count) {
    return b.add(ops::Slice{first, count}, {x});
  }
  /// Each row times its element of factors[rows, 1].
  ValueId scaled_rows(ValueId x, ValueId factors);
  ValueId activated(ValueId x) { return b.activation(x, config[names.activation_key], "silu"); }
  ValueId gated(ValueId gate, ValueId up) { return product(activated(gate), up); }

  /// If `kv` holds none, it gets this layer's. Otherwise the layer has none of its own.
  ValueId attention(ValueId h, std::int64_t layer, const AttentionStyle& style, KeysAndValues& kv);
  ValueId attention(ValueId h, std::int64_t layer, const AttentionStyle& style) {
    KeysAndValues own;
    return attention(h, layer, style, own);
  }
  /// The module `name`, a `CausalConv` whose taps are `step` rows apart.
  ValueId convolution(ValueId x, const std::string& name, std::int64_t taps, bool bias = false,
                      std::int64_t step = 1);
  /// After the last mixer, only the rows matter whose logits are wanted.
  ValueId narrowed_if_last(ValueId h, std::int64_t layer) {
    return layer == last_mixer ? b.wanted_rows(h) : h;
  }

  ValueId mlp(ValueId h, const std::string& name, std::int64_t inner, bool bias = false);
  /// The same where the gate and up are the two halves of the module `both`.
  ValueId fused_mlp(ValueId h, const std::string& both, const std::string& down, std::int64_t inner,
                    bool bias = false);
  /// A linear layer whose errors would change choices.
  ValueId router(ValueId h, const std::string& name, std::int64_t outputs, bool bias = false) {
    return b.linear(h, {.name = name, .outputs = outputs, .bias = bias, .stays_as_stored = true});
  }
  /// `scores` are the router's.
  ValueId experts(ValueId h, ValueId scores, const std::string& name, const ExpertStyle& style);
  /// With DeepSeek-V3's routing, as the config sets it: an expert's weight is the sigmoid of its
  /// score, and it is chosen by that plus its `bias`, if there is one.
  ValueId experts_by_sigmoid(ValueId h, ValueId scores, ValueId bias, const std::string& name,
                             ExpertStyle style);

  /// x += mixer(norm(x)), x += feed_forward(norm(x)). The latter is by default `mlp`.
  ValueId layer(ValueId x, std::int64_t number, const Block& mixer, const Block& feed_forward = {});
  /// All layers in turn.
  ValueId stack(ValueId x, const Block& mixer, const Block& feed_forward = {});
  /// The last norm and the head. The logits are multiplied by `factor`, and then capped.
  void finish(ValueId x, double factor = 1, float cap = 0);
  /// The whole of a model whose mixers are all attention.
  void build_like_llama(const std::function<AttentionStyle(std::int64_t)>& style_of,
                        const Block& feed_forward = {});

 private:
  ValueId attend_both_ways(ValueId q, ValueId k, ValueId v, const AttentionStyle& style);

  RopeSettings rope_;
};

}  // namespace anybit::llm
