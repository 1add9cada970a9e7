// A hybrid: most layers are gated delta nets, whose state has a fixed size, and a few have
// attention.
#include <numeric>

#include "llm/architectures/architectures.hpp"
#include "llm/architectures/qwen.hpp"

namespace anybit::llm {
namespace {

/// Qwen3-Next joins projections into one module, whose outputs go key head by key head. This gives
/// them apart, each of the `wanted` being the sizes of its parts for one key head.
std::array<ValueId, 2> split_by_key_heads(Decoder& d, ValueId h, const std::string& name,
                                          std::int64_t key_heads,
                                          const std::array<std::vector<std::int64_t>, 2>& wanted) {
  const auto total = [&](std::size_t i) { return std::reduce(wanted[i].begin(), wanted[i].end()); };
  const std::int64_t stride = total(0) + total(1);
  const ValueId all = d.b.linear(h, {name, key_heads * stride});
  std::array<ValueId, 2> results;
  for (std::int64_t first = 0, i = 0; const std::vector<std::int64_t>&sizes : wanted) {
    std::vector<std::int32_t> columns;
    for (const std::int64_t size : sizes) {
      for (std::int64_t j = 0; j < key_heads * size; ++j)
        columns.push_back(static_cast<std::int32_t>(j / size * stride + first + j % size));
      first += size;
    }
    results.at(static_cast<std::size_t>(i++)) =
        d.b.add(ops::GatherColumns{}, {all, d.b.constant(Tensor::from(columns))});
  }
  return results;
}

}  // namespace

bool is_delta_net(const Decoder& d, std::int64_t layer) {
  const io::Json type = d.item_of("layer_types", layer);
  if (!type) return !d.is_mtp && (layer + 1) % d.config.size("full_attention_interval", 4) != 0;
  type.refuse_unless_one_of({"linear_attention", "full_attention", "indexed_attention"});
  return equal_ignoring_case(type.string(), "linear_attention");
}

ValueId gated_delta_net(Decoder& d, ValueId h, std::int64_t layer, bool is_next) {
  ModelBuilder& b = d.b;
  const std::string name = d.name_of(layer) + "linear_attn.";
  const auto size = [&](const char* key, std::int64_t usual) {
    return d.config[key].integer(1, 4096, usual);
  };
  const std::int64_t key_heads = size("linear_num_key_heads", 16);
  const std::int64_t heads = size("linear_num_value_heads", 32);
  const std::int64_t key_size = size("linear_key_head_dim", 128);
  const std::int64_t value_size = size("linear_value_head_dim", 128);
  if (heads % key_heads != 0)
    d.config["linear_num_key_heads"].reject(concat("a divisor of the ", heads, " value heads"));

  // GGUF has taken Qwen3-Next's first module apart.
  const bool is_joined = is_next && !b.weights().has(name + "in_proj_z.weight");
  const std::int64_t sharing = heads / key_heads;
  const std::int64_t values = sharing * value_size;
  auto [qkv, gate] =
      is_joined
          ? split_by_key_heads(d, h, name + "in_proj_qkvz", key_heads,
                               {{{key_size, key_size, values}, {values}}})
          : std::array{b.linear(h, {name + "in_proj_qkv", key_heads * (2 * key_size + values)}),
                       ValueId{}};
  auto [strengths, decays] =
      is_next ? split_by_key_heads(d, h, name + "in_proj_ba", key_heads, {{{sharing}, {sharing}}})
              : std::array<ValueId, 2>{};
  if (!is_next) {
    decays = b.linear(h, {name + "in_proj_a", heads});
    strengths = b.linear(h, {name + "in_proj_b", heads});
  }
  if (!is_joined) gate = b.linear(h, {name + "in_proj_z", heads * value_size});
  qkv = d.convolution(qkv, name + "conv1d", size("linear_conv_kernel_dim", 4));
  h = b.recurrent(ops::DeltaRule{key_heads},
                  {d.activated(qkv), decays, strengths, b.weights().vector(name + "A_log", heads),
                   b.weights().vector(name + "dt_bias", heads)},
                  {1, heads, key_size, value_size});

  // This one norm's weights are stored as they are used.
  h = b.rms_norm(b.add(ops::Reshape{{heads, value_size}}, {h}), name + "norm", d.eps);
  const io::Json kind = d.config["output_gate_type"];
  if (kind) kind.refuse_unless_one_of({"silu", "swish", "sigmoid"});
  const bool by_sigmoid =
      b.info().architecture.starts_with("qwen4") && equal_ignoring_case(kind.string(""), "sigmoid");
  gate = by_sigmoid ? b.add(ops::Sigmoid{}, {gate}) : b.add(ops::Silu{}, {gate});
  h = d.product(gate, b.add(ops::Reshape{{heads * value_size}}, {h}));
  return b.linear(d.narrowed_if_last(h, layer), {name + "out_proj", d.width});
}

ValueId experts_and_shared_one(Decoder& d, ValueId h, const std::string& name, bool renormalize) {
  const ExpertStyle style{d.config.size("num_experts"),
                          d.config.size("moe_intermediate_size", 512),
                          {d.config.size("num_experts_per_tok"), renormalize}};
  const ValueId shared =
      d.mlp(h, name + ".shared_expert", d.config.size("shared_expert_intermediate_size", 512));
  const ValueId routed =
      d.experts(h, d.router(h, name + ".gate", style.count), name + ".experts", style);
  const ValueId share = d.b.add(ops::Sigmoid{}, {d.router(h, name + ".shared_expert_gate", 1)});
  return d.sum(routed, d.scaled_rows(shared, share));
}

AttentionStyle gated_attention(Decoder& d) {
  // MLX adds 1 to the norms' weights as GGUF does, and turns the filters.
  const bool is_from_mlx =
      d.b.weights().columns_of(d.name_of(0) + "linear_attn.conv1d.weight") == 1;
  d.norm_offset = d.config["norms_include_one"].boolean(false) || is_from_mlx ? 0 : 1;
  for (const char* head : {"mtp", "model.mtp"}) d.b.weights().ignore(head);
  AttentionStyle style = d.usual_attention();
  style.qk_norm = style.output_gate = true;
  style.qkv_bias = style.output_bias = d.config["attention_bias"].boolean(false);
  return style;
}

namespace {

enum class Kind : std::uint8_t { dense, mixture, next };

void build_hybrid(ModelBuilder& b, Kind kind, std::string_view defaults) {
  Config& config = b.config();
  config.set_defaults(concat(R"({"max_position_embeddings": 32768, "head_dim": 256,
      "partial_rotary_factor": 0.25, )",
                             defaults, "}"));
  RopeSettings rope(config);
  rope.may_be_partial = true;
  Decoder d(b, rope);
  const AttentionStyle style = gated_attention(d);

  const bool is_next = kind == Kind::next;
  const auto mixer = [&](ValueId h, std::int64_t layer) {
    return is_delta_net(d, layer) ? gated_delta_net(d, h, layer, is_next)
                                  : d.attention(h, layer, style);
  };
  const auto feed_forward = [&](ValueId h, std::int64_t layer) {
    const std::string name = d.name_of(layer) + "mlp";
    if (kind == Kind::dense || (is_next && !d.is_mtp && is_dense_in_qwen(config, layer)))
      return d.mlp(h, name, config.size("intermediate_size"));
    return experts_and_shared_one(d, h, name, !is_next || config["norm_topk_prob"].boolean(true));
  };
  d.finish(d.stack(b.token_rows(d.tokens), mixer, feed_forward));
}

}  // namespace

void build_qwen3_5(ModelBuilder& b) { build_hybrid(b, Kind::dense, R"("num_key_value_heads": 4)"); }
void build_qwen3_5_moe(ModelBuilder& b) {
  build_hybrid(b, Kind::mixture,
               R"("num_key_value_heads": 2, "num_experts": 256, "num_experts_per_tok": 8)");
}
void build_qwen3_next(ModelBuilder& b) {
  build_hybrid(b, Kind::next,
               R"("num_key_value_heads": 2, "num_experts": 512, "num_experts_per_tok": 10)");
}

}  // namespace anybit::llm
