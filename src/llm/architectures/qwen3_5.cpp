// A hybrid: most layers are gated delta nets, whose state has a fixed size, and a few have
// attention.
#include "llm/architectures/architectures.hpp"
#include "llm/architectures/decoder.hpp"

namespace anybit::llm {
namespace {

bool is_recurrent(const Config& config, std::int64_t layer) {
  const std::vector<io::Json> types = config["layer_types"].items();
  if (types.empty()) return (layer + 1) % config.size("full_attention_interval", 4) != 0;
  if (layer >= std::ssize(types))
    config["layer_types"].reject("a list with an item for each layer");
  const io::Json& type = types[static_cast<std::size_t>(layer)];
  type.refuse_unless_one_of({"linear_attention", "full_attention"});
  return equal_ignoring_case(type.string(), "linear_attention");
}

/// MLX turns the filters, and adds 1 to the norms' weights as GGUF does.
bool is_from_mlx(Decoder& d) {
  const Weights& weights = d.b.weights();
  const std::string filters = d.name_of(0) + "linear_attn.conv1d.weight";
  return weights.has(filters) &&
         weights.checkpoint().entry(weights.stored_name(filters)).shape.columns() == 1;
}

ValueId gated_delta_net(Decoder& d, ValueId h, std::int64_t layer) {
  ModelBuilder& b = d.b;
  const std::string name = d.name_of(layer) + "linear_attn.";
  const auto size = [&](const char* key, std::int64_t usual) {
    return d.config[key].integer(1, 4096, usual);
  };
  const std::int64_t key_heads = size("linear_num_key_heads", 16);
  const std::int64_t heads = size("linear_num_value_heads", 32);
  const std::int64_t key_size = size("linear_key_head_dim", 128);
  const std::int64_t value_size = size("linear_value_head_dim", 128);
  const std::int64_t taps = size("linear_conv_kernel_dim", 4);
  const std::int64_t all = 2 * key_heads * key_size + heads * value_size;
  if (heads % key_heads != 0)
    d.config["linear_num_key_heads"].reject(concat("a divisor of the ", heads, " value heads"));

  ValueId qkv = b.linear(h, {name + "in_proj_qkv", all});
  const ValueId decays = b.linear(h, {name + "in_proj_a", heads});
  const ValueId strengths = b.linear(h, {name + "in_proj_b", heads});
  const ValueId gate = b.linear(h, {name + "in_proj_z", heads * value_size});
  ValueId filters = b.weights().floats(name + "conv1d.weight",
                                       is_from_mlx(d) ? Shape{all, taps, 1} : Shape{all, 1, taps});
  filters = b.add(ops::Transpose{}, {b.add(ops::Reshape{{taps}}, {filters})});
  qkv = b.recurrent(ops::CausalConv{}, {qkv, filters}, {1, taps - 1, all});
  h = b.recurrent(
      ops::DeltaRule{key_heads},
      {b.activation(qkv, d.config["hidden_act"], "silu"), decays, strengths,
       b.weights().vector(name + "A_log", heads), b.weights().vector(name + "dt_bias", heads)},
      {1, heads, key_size, value_size});

  // This one norm's weights are stored as they are used.
  h = b.rms_norm(b.add(ops::Reshape{{heads, value_size}}, {h}), name + "norm", d.eps);
  h = b.add(ops::Mul{},
            {b.add(ops::Silu{}, {gate}), b.add(ops::Reshape{{heads * value_size}}, {h})});
  return b.linear(d.narrowed_if_last(h, layer), {name + "out_proj", d.width});
}

/// The chosen experts, and one that every token goes through, as far as its gate says.
ValueId experts_and_shared_one(Decoder& d, ValueId h, const std::string& name) {
  ModelBuilder& b = d.b;
  const ExpertStyle style{d.config.size("num_experts", 256),
                          d.config.size("moe_intermediate_size", 512),
                          {d.config.size("num_experts_per_tok", 8)}};
  const auto router = [&](const char* module, std::int64_t outputs) {
    return b.linear(h, {.name = name + module, .outputs = outputs, .stays_as_stored = true});
  };
  const ValueId shared =
      d.mlp(h, name + ".shared_expert", d.config.size("shared_expert_intermediate_size", 512));
  const ValueId routed = d.experts(h, router(".gate", style.count), name + ".experts", style);
  const ValueId share = b.add(ops::Sigmoid{}, {router(".shared_expert_gate", 1)});
  return d.sum(routed,
               b.add(ops::MixExperts{}, {b.add(ops::Reshape{{1, d.width}}, {shared}), share}));
}

void build_hybrid(ModelBuilder& b, bool has_experts) {
  Config& config = b.config();
  config.set_defaults(concat(R"({"max_position_embeddings": 32768, "head_dim": 256,
      "partial_rotary_factor": 0.25, "num_key_value_heads": )",
                             has_experts ? 2 : 4, "}"));
  RopeSettings rope(config);  // Its `mrope_section` is for images: a text has one position.
  rope.may_be_partial = true;
  Decoder d(b, rope);
  d.norm_offset = config["norms_include_one"].boolean(false) || is_from_mlx(d) ? 0 : 1;
  b.weights().ignore("mtp");  // A layer that guesses the token after the next.
  AttentionStyle style = d.usual_attention();
  style.qk_norm = style.output_gate = true;
  style.qkv_bias = style.output_bias = config["attention_bias"].boolean(false);

  ValueId x = b.token_rows(d.tokens);
  for (std::int64_t i = 0; i < d.layers; ++i) {
    const std::string layer = d.name_of(i);
    Decoder::KeysAndValues kv;
    ValueId h = d.norm(x, layer + "input_layernorm");
    h = is_recurrent(config, i) ? gated_delta_net(d, h, i) : d.attention(h, i, style, kv);
    x = d.sum(d.remaining_rows(x), h);

    h = d.norm(x, layer + "post_attention_layernorm");
    x = d.sum(x, has_experts ? experts_and_shared_one(d, h, layer + "mlp")
                             : d.mlp(h, layer + "mlp", config.size("intermediate_size")));
  }
  if (b.info().slot_bytes(StateKind::pages) == 0)
    throw Unsupported(
        concat(config["layer_types"].describe(), ", but one layer must have attention"));
  b.head(d.norm(x, b.prefix() + "norm"), d.tokens);
}

}  // namespace

void build_qwen3_5(ModelBuilder& b) { build_hybrid(b, false); }
void build_qwen3_5_moe(ModelBuilder& b) { build_hybrid(b, true); }

}  // namespace anybit::llm
