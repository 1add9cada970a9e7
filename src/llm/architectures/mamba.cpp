// Hybrids of Mamba-2 and attention.
#include <cfloat>

#include "llm/architectures/architectures.hpp"
#include "llm/architectures/decoder.hpp"

namespace anybit::llm {
namespace {

struct MambaStyle {
  std::int64_t heads, head_size, groups, state_size, taps;
  bool conv_bias, bias;
  io::Json activation;
};

std::int64_t small_size(const io::Json& value, std::int64_t usual) {
  return value.integer(1, 4096, usual);
}

/// The step sizes are never clamped.
void expect_no_limit(const io::Json& limit) {
  const std::vector<io::Json> ends = limit.items();
  const auto is_infinite = [](const io::Json& end) {
    return end.is_object() ? end["__float__"].string("") == "Infinity" : end.number() > FLT_MAX;
  };
  if (limit && (ends.size() != 2 || ends[0].number() != 0 || !is_infinite(ends[1])))
    throw Unsupported(concat(limit.describe(), ", but only 0 to infinity is supported"));
}

ValueId mamba(Decoder& d, ValueId h, std::int64_t layer, const char* module, const MambaStyle& m) {
  ModelBuilder& b = d.b;
  const std::string name = concat(d.name_of(layer), module, ".");
  const std::int64_t inner = m.heads * m.head_size;
  const std::int64_t convolved = inner + 2 * m.groups * m.state_size;
  const auto by_head = [&](const char* tensor) {
    return b.weights().vector(name + tensor, m.heads);
  };

  const ValueId all = b.linear(h, {name + "in_proj", inner + convolved + m.heads, m.bias});
  h = d.convolution(d.slice(all, inner, convolved), name + "conv1d", m.taps, m.conv_bias);
  h = b.recurrent(ops::SelectiveScan{m.groups},
                  {b.activation(h, m.activation, "silu"), d.slice(all, inner + convolved, m.heads),
                   by_head("A_log"), by_head("dt_bias"), by_head("D")},
                  {1, m.heads, m.state_size, m.head_size});
  h = d.norm_in_pieces(d.product(h, b.add(ops::Silu{}, {d.slice(all, 0, inner)})), inner / m.groups,
                       "");
  h = b.add(ops::ScaleColumns{}, {h, b.weights().vector(name + "norm.weight", inner)});
  // PEFT refuses an adapter for it, since Mamba's own kernels would pass that over.
  const LinearLayer out{
      .name = name + "out_proj", .outputs = d.width, .bias = m.bias, .is_frozen = true};
  return b.linear(d.narrowed_if_last(h, layer), out);
}

/// A letter for each of Nemotron's layers: M is Mamba, * attention, - a plain feed-forward and E
/// experts.
std::string nemotron_pattern(const Config& config) {
  const io::Json listed =
      config["layers_block_type"] ? config["layers_block_type"] : config["layer_types"];
  std::string pattern = listed ? "" : config["hybrid_override_pattern"].string();
  if (pattern.find_first_not_of("M*-E") != std::string::npos)
    config["hybrid_override_pattern"].reject("made of M, *, - and E");
  for (const io::Json& type : listed.items()) {
    type.refuse_unless_one_of(
        {"mamba", "linear_attention", "attention", "full_attention", "mlp", "moe"});
    const auto is = [&](std::string_view name) { return equal_ignoring_case(type.string(), name); };
    pattern += is("mlp")                               ? '-'
               : is("moe")                             ? 'E'
               : is("mamba") || is("linear_attention") ? 'M'
                                                       : '*';
  }
  return pattern;
}

/// They may work in a narrower space than the layer's.
ValueId nemotron_experts(Decoder& d, ValueId h, const std::string& name) {
  const Config& config = d.config;
  const bool bias = config["mlp_bias"].boolean(false);
  const std::int64_t latent = config.size("moe_latent_size", 0);
  const ExpertStyle style{config.size("n_routed_experts", 8),
                          config.size("moe_intermediate_size"),
                          {.slots = config.size("num_experts_per_tok", 2), .eps = 1e-20F}};
  const ValueId scores = d.router(h, name + ".gate", style.count);
  ValueId routed = latent == 0 ? h : d.b.linear(h, {name + ".fc1_latent_proj", latent, bias});
  routed = d.experts_by_sigmoid(
      routed, scores, d.b.weights().vector(name + ".gate.e_score_correction_bias", style.count),
      name + ".experts", style);
  if (latent != 0) routed = d.b.linear(routed, {name + ".fc2_latent_proj", d.width, bias});
  return d.sum(routed, d.mlp(h, name + ".shared_experts",
                             config.size("moe_shared_expert_intermediate_size"), bias));
}

}  // namespace

/// Each layer is one block, and nothing has a rope.
void build_nemotron_h(ModelBuilder& b) {
  Config& config = b.config();
  const std::string pattern = nemotron_pattern(config);
  config.set_defaults(concat(
      R"({"max_position_embeddings": 4096, "layer_norm_epsilon": 1e-5, "mlp_hidden_act": "relu2",
      "norm_topk_prob": true, "num_hidden_layers": )",
      pattern.size(), "}"));
  config.refuse_if_set("sliding_window");
  const auto either = [&](const char* older, const char* key) {
    return config[config.has(older) ? older : key];
  };
  expect_no_limit(either("mamba_dt_limit", "time_step_limit"));
  b.weights().allow_other_prefix(b.prefix(), "backbone.", "embeddings");
  b.weights().ignore("mtp");
  Decoder d(b, {.embedding = "embeddings",
                .last_norm = "norm_f",
                .attention = "mixer",
                .gate = nullptr,
                .eps_key = "layer_norm_epsilon",
                .activation_key = "mlp_hidden_act"});
  if (d.layers != std::ssize(pattern))
    config["num_hidden_layers"].reject(concat("the ", pattern.size(), " whose types are given"));
  d.last_mixer = static_cast<std::int64_t>(pattern.find_last_of("M*"));
  const AttentionStyle attention{config.size("num_key_value_heads", 8),
                                 config.size("head_dim", config.size("attention_head_dim", 128))};
  const MambaStyle style{small_size(config["mamba_num_heads"], 128),
                         small_size(config["mamba_head_dim"], 64),
                         small_size(either("mamba_n_groups", "n_groups"), 8),
                         small_size(config["ssm_state_size"], 128),
                         small_size(either("mamba_d_conv", "conv_kernel"), 4),
                         either("mamba_conv_bias", "use_conv_bias").boolean(true),
                         config["use_bias"].boolean(false),
                         config["mamba_hidden_act"]};
  if (style.heads % style.groups != 0)
    either("mamba_n_groups", "n_groups").reject(concat("a divisor of the ", style.heads, " heads"));

  ValueId x = b.token_rows(d.tokens);
  for (std::int64_t i = 0; const char type : pattern) {
    const std::string name = d.name_of(i) + "mixer";
    ValueId h = d.norm(x, d.name_of(i) + "norm");
    if (type == 'M') h = mamba(d, h, i, "mixer", style);
    if (type == '*') h = d.attention(h, i, attention);
    if (type == '-')
      h = d.mlp(h, name, config.size("intermediate_size"), config["mlp_bias"].boolean(false));
    if (type == 'E') h = nemotron_experts(d, h, name);
    x = d.sum(d.narrowed_if_last(x, i++), h);
  }
  d.finish(x);
}

void build_granite_hybrid(ModelBuilder& b) {
  Config& config = b.config();
  config.set_defaults(R"({"max_position_embeddings": 2048, "num_local_experts": 8})");
  expect_no_limit(config["time_step_limit"]);
  b.weights().allow_other_name("block_sparse_moe.router", "block_sparse_moe.router.layer");
  Decoder d(b, {.down = "output_linear"});
  d.residual_factor = positive(config["residual_multiplier"], 1);
  AttentionStyle attention = d.usual_attention();
  if (config["position_embedding_type"].string("") != "rope") attention.rotation = {};
  attention.scale = positive(config["attention_multiplier"], 1);
  attention.qkv_bias = attention.output_bias = config["attention_bias"].boolean(false);
  const std::int64_t heads = small_size(config["mamba_n_heads"], 128);
  const std::int64_t even_share =
      std::max<std::int64_t>(small_size(config["mamba_expand"], 2) * d.width / heads, 1);
  const MambaStyle style{heads,
                         config["mamba_d_head"].is_string()
                             ? even_share
                             : small_size(config["mamba_d_head"], even_share),
                         small_size(config["mamba_n_groups"], 1),
                         small_size(config["mamba_d_state"], 256),
                         small_size(config["mamba_d_conv"], 4),
                         config["mamba_conv_bias"].boolean(true),
                         config["mamba_proj_bias"].boolean(false),
                         config["hidden_act"]};
  if (heads % style.groups != 0)
    config["mamba_n_groups"].reject(concat("a divisor of the ", heads, " heads"));

  const auto mixer = [&](ValueId h, std::int64_t layer) {
    const io::Json type =
        d.item_of(config["layer_types"] ? "layer_types" : "layers_block_type", layer);
    if (type)
      type.refuse_unless_one_of({"mamba", "linear_attention", "attention", "full_attention"});
    const bool attends = type && (equal_ignoring_case(type.string(), "attention") ||
                                  equal_ignoring_case(type.string(), "full_attention"));
    return attends ? d.attention(h, layer, attention) : mamba(d, h, layer, "mamba", style);
  };
  const auto feed_forward = [&](ValueId h, std::int64_t layer) {
    const std::string name = d.name_of(layer) + "shared_mlp";
    const std::int64_t inner = config.size("shared_intermediate_size", 1024);
    // GGUF has the two halves apart.
    const ValueId shared =
        b.weights().has(name + ".gate_proj.weight")
            ? d.mlp(h, name, inner)
            : d.fused_mlp(h, name + ".input_linear", name + ".output_linear", inner);
    const std::int64_t count = config.size_or_zero("num_local_experts");
    if (count == 0) return shared;
    const std::string mixture = d.name_of(layer) + "block_sparse_moe.";
    const ExpertStyle experts{
        count, config.size("intermediate_size"), {config.size("num_experts_per_tok", 2)}};
    return d.sum(d.experts(h, d.router(h, mixture + "router", count), mixture + "experts", experts),
                 shared);
  };
  const ValueId x = b.token_rows(d.tokens, positive(config["embedding_multiplier"], 1));
  d.finish(d.stack(x, mixer, feed_forward), 1 / positive(config["logits_scaling"], 1));
}

}  // namespace anybit::llm
