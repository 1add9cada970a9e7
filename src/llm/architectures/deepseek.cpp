// DeepSeek-V3, and GLM's mixtures, which route as it does.
#include "core/portable_math.hpp"
#include "llm/architectures/architectures.hpp"
#include "llm/architectures/decoder.hpp"

namespace anybit::llm {
namespace {

/// Multi-head latent attention. Each head's key and value are linear in one *latent* vector of the
/// token, and beside that all heads share a short rotated key. Only those two are cached: the keys'
/// matrices go to the queries, and the values' come after the attention.
class LatentAttention {
 public:
  explicit LatentAttention(Decoder& d)
      : d_(d),
        rank_(d.config.size("kv_lora_rank")),
        plain_(d.config.size("qk_nope_head_dim")),
        turned_(d.config.size("qk_rope_head_dim")),
        value_size_(d.config.size("v_head_dim")),
        scale_(1 / std::sqrt(plain_ + turned_)) {
    if (turned_ % 2 != 0) d.config["qk_rope_head_dim"].reject("even");
    const RopeSettings rope(d.config);
    table_ = d.rotation(rope, turned_).table;
    // YaRN sharpens the part that is not rotated too.
    const double weight = rope.type == "default" ? 0 : rope.own["mscale_all_dim"].number(0);
    const double gain =
        weight == 0 ? 1
                    : 1 + 0.1 * weight * portable::log(std::max(rope.own["factor"].number(), 1.0));
    scale_ *= gain * gain;
  }

  ValueId operator()(ValueId h, std::int64_t layer) const {
    ModelBuilder& b = d_.b;
    const std::string name = d_.name_of(layer) + "self_attn.";
    const bool bias = d_.config["attention_bias"].boolean(false);
    const auto by_head = [&](ValueId x) {
      return b.add(ops::Reshape{{d_.heads, b.width_of(x) / d_.heads}}, {x});
    };
    const auto flat = [&](ValueId x) {
      return b.add(ops::Reshape{{d_.heads * b.width_of(x)}}, {x});
    };
    const auto matrices = [&](std::int64_t first, std::int64_t count, const char* stacked) {
      return HeadMatrices{
          name + "kv_b_proj", d_.heads,      {plain_ + value_size_, rank_}, first, count,
          first == 0,         name + stacked};
    };
    constexpr float kInnerEps = 1e-6F;

    const std::int64_t q_rank = d_.config.size("q_lora_rank", 0);
    ValueId q = q_rank == 0 ? h : b.linear(h, {name + "q_a_proj", q_rank, bias});
    const ValueId both = b.linear(h, {name + "kv_a_proj_with_mqa", rank_ + turned_, bias});
    if (q_rank != 0) q = b.rms_norm(q, name + "q_a_layernorm", kInnerEps);
    q = b.linear(q, {name + (q_rank == 0 ? "q_proj" : "q_b_proj"), d_.heads * (plain_ + turned_)});
    const ValueId absorbed =
        b.linear_by_head(d_.slice(by_head(q), 0, plain_), matrices(0, plain_, "k_b_proj"));
    q = flat(b.joined(absorbed, by_head(rotated_ends(q, plain_))));

    const ValueId latent = b.rms_norm(d_.slice(both, 0, rank_), name + "kv_a_layernorm", kInnerEps);
    auto kv = b.cached(b.joined(latent, rotated_ends(both, rank_)), {}, rank_ + turned_);
    kv.value_size = rank_;
    h = d_.narrowed_if_last(b.attention({.scale = static_cast<float>(scale_)}, q, kv), layer);
    h = flat(b.linear_by_head(by_head(h), matrices(plain_, value_size_, "v_b_proj")));
    return b.linear(h, {name + "o_proj", d_.width, bias});
  }

 private:
  /// Of each head, what comes after its `first` elements. Usually neighbours turn together.
  ValueId rotated_ends(ValueId x, std::int64_t first) const {
    const bool in_pairs = d_.config["rope_interleave"].boolean(true);
    const std::int64_t heads = d_.b.width_of(x) / (first + turned_);
    x = d_.b.gathered(x, heads * turned_, [&](std::int64_t column) {
      const std::int64_t i = column % turned_;
      return column / turned_ * (first + turned_) + first +
             (in_pairs ? i % (turned_ / 2) * 2 + i / (turned_ / 2) : i);
    });
    return d_.b.add(ops::Rope{}, {x, table_});
  }

  Decoder& d_;
  std::int64_t rank_, plain_, turned_, value_size_;
  double scale_;
  ValueId table_;
};

/// The first layers are dense. The others have routed experts, and shared ones.
void build_mixture(Decoder& d, const Decoder::Block& mixer) {
  const Config& config = d.config;
  if (config["topk_method"]) config["topk_method"].refuse_unless_one_of({"noaux_tc"});
  if (const io::Json every = config["moe_layer_freq"]; every && every.text() != "1")
    throw Unsupported(concat(every.describe(), ", but only 1 is supported"));
  // The MTP layers are a drafting head's.
  for (std::int64_t i = 0; i < config["num_nextn_predict_layers"].integer(0, 16, 1); ++i)
    d.b.weights().ignore(concat(d.b.prefix(), "layers.", d.layers + i));
  const auto feed_forward = [&](ValueId h, std::int64_t layer) {
    const std::string name = d.name_of(layer) + "mlp";
    const io::Json type = d.item_of("mlp_layer_types", layer);
    if (type) type.refuse_unless_one_of({"dense", "sparse"});
    if (type ? equal_ignoring_case(type.string(), "dense")
             : layer < config.size_or_zero("first_k_dense_replace"))
      return d.mlp(h, name, config.size("intermediate_size"));
    const ExpertStyle style{config.size("n_routed_experts"),
                            config.size("moe_intermediate_size"),
                            {.slots = config.size("num_experts_per_tok"), .eps = 1e-20F}};
    const ValueId bias = d.b.weights().vector(name + ".gate.e_score_correction_bias", style.count);
    const ValueId routed = d.experts_by_sigmoid(h, d.router(h, name + ".gate", style.count), bias,
                                                name + ".experts", style);
    const std::int64_t shared = config["n_shared_experts"].integer(0, 256, 1);
    return shared == 0 ? routed
                       : d.sum(routed, d.mlp(h, name + ".shared_experts", shared * style.inner));
  };
  d.finish(d.stack(d.b.token_rows(d.tokens), mixer, feed_forward));
}

void build_latent(ModelBuilder& b, std::string_view defaults) {
  b.config().set_defaults(concat(
      R"({"norm_topk_prob": true, "kv_lora_rank": 512, "qk_rope_head_dim": 64, )", defaults, "}"));
  Decoder d(b);
  build_mixture(d, LatentAttention(d));
}

}  // namespace

void build_deepseek_v3(ModelBuilder& b) {
  build_latent(
      b,
      R"("max_position_embeddings": 4096, "q_lora_rank": 1536, "qk_nope_head_dim": 128, "v_head_dim": 128,
      "first_k_dense_replace": 3, "n_routed_experts": 256, "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4,
      "routed_scaling_factor": 2.5)");
}

void build_glm4_moe_lite(ModelBuilder& b) {
  build_latent(
      b,
      R"("max_position_embeddings": 202752, "q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256,
      "first_k_dense_replace": 1, "n_routed_experts": 64, "num_experts_per_tok": 4, "routed_scaling_factor": 1.8,
      "rms_norm_eps": 1e-5)");
}

void build_glm4_moe(ModelBuilder& b) {
  Config& config = b.config();
  config.set_defaults(
      R"({"max_position_embeddings": 131072, "num_key_value_heads": 8, "rms_norm_eps": 1e-5,
      "partial_rotary_factor": 0.5, "first_k_dense_replace": 1, "n_routed_experts": 128, "num_experts_per_tok": 8,
      "norm_topk_prob": true})");
  RopeSettings rope(config);
  rope.may_be_partial = true;
  Decoder d(b, rope);
  AttentionStyle style = d.usual_attention();
  style.qkv_bias = config["attention_bias"].boolean(false);
  style.qk_norm = config["use_qk_norm"].boolean(false);
  build_mixture(d, [&](ValueId h, std::int64_t layer) { return d.attention(h, layer, style); });
}

}  // namespace anybit::llm
