#include "llm/formula.hpp"

namespace anybit::llm::formula {
namespace {

TEST(Gemma, TheThirdGivesTheLogitsOfItsFormula) {
  Weights w{.norm_offset = 1};
  std::array kvs{KeysAndValues{.scale = 0.25, .window = 6}, KeysAndValues{.scale = 0.25}};
  const std::array waves{frequencies(100, 8), Vector(frequencies(1e6, 8) / 8.0)};
  Vector x;
  for (double position = 0; const std::int32_t token : TinyModel::prompt(20)) {
    x = w.row("model.embed_tokens", 101, token) * std::sqrt(32.0);
    for (std::size_t i = 0; i < 2; ++i) {
      const std::string layer = "model.layers." + std::to_string(i) + ".";
      Vector h = w.norm(x, layer + "input_layernorm");
      const auto placed = [&](const char* part, std::int64_t outputs) {
        const std::string name = layer + "self_attn." + part;
        return turned(w.norm(w.dense(h, name + "_proj", outputs), name + "_norm", 8),
                      waves[i] * position);
      };
      const Vector key = placed("k", 16);
      kvs[i].add(key, w.dense(h, layer + "self_attn.v_proj", 16));
      h = w.dense(kvs[i].read(placed("q", 32)), layer + "self_attn.o_proj", 32);
      x += w.norm(h, layer + "post_attention_layernorm");
      h = w.mlp(w.norm(x, layer + "pre_feedforward_layernorm"), layer + "mlp", gelu_by_tanh);
      x += w.norm(h, layer + "post_feedforward_layernorm");
    }
    ++position;
  }
  const Vector logits = w.dense(w.norm(x, "model.norm"), "model.embed_tokens", 101);

  const TinyModel gemma = w.checkpoint(R"({"model_type": "gemma3_text", "sliding_window": 6,
      "sliding_window_pattern": 2, "query_pre_attn_scalar": 16, "rope_local_base_freq": 100,
      "rope_scaling": {"rope_type": "linear", "factor": 8}})");
  EXPECT_THAT(exact_logits(gemma.path()), is_close_to(logits));
}

Vector gemma4_mixture(Weights& w, const Vector& x, const std::string& layer) {
  const Vector routed = normalized(x, 32) * w.get(layer + "router.scale", {32}) / std::sqrt(32.0);
  const Vector h = w.norm(x, layer + "pre_feedforward_layernorm_2");
  const Vector both = product(h, w.get(layer + "experts.gate_up_proj", {4, 64, 32}));
  const Vector down = w.get(layer + "experts.down_proj", {4, 32, 32});
  const Vector factors = w.get(layer + "router.per_expert_scale", {4});
  Vector sum(32);
  for (const auto& [i, share] : best_experts(w.dense(routed, layer + "router.proj", 4), 2)) {
    const Vector gated = gelu_by_tanh(piece(both, 2 * i, 32)) * piece(both, 2 * i + 1, 32);
    sum += share * factors[i] * product(gated, piece(down, i, down.size() / 4));
  }
  return w.norm(sum, layer + "post_feedforward_layernorm_2");
}

// Even layers slide. Odd ones have wider heads, of which a quarter turns, and values made from
// their keys. The last two layers read the keys and values of the first two.
TEST(Gemma, TheFourthGivesTheLogitsOfItsFormula) {
  Weights w;
  std::array kvs{KeysAndValues{.scale = 1, .window = 6},
                 KeysAndValues{.head_size = 16, .scale = 1}};
  std::array waves{frequencies(100, 8), frequencies(1e6, 16)};
  waves[1][std::slice(2, 6, 1)] = 0;
  Vector x;
  for (double position = 0; const std::int32_t token : TinyModel::prompt(20)) {
    x = w.row("model.embed_tokens", 101, token) * std::sqrt(32.0);
    Vector own = w.dense(x, "model.per_layer_model_projection", 32) / std::sqrt(32.0);
    own = w.norm(own, "model.per_layer_projection_norm", 8);
    own = (own + w.row("model.embed_tokens_per_layer", 101, token) * std::sqrt(8.0)) /
          std::numbers::sqrt2;
    for (std::size_t i = 0; i < 4; ++i) {
      const std::string layer = "model.layers." + std::to_string(i) + ".";
      const std::string attention = layer + "self_attn.";
      KeysAndValues& kv = kvs[i % 2];
      const auto placed = [&](const Vector& heads, const char* norm) {
        return turned(w.norm(heads, attention + norm, kv.head_size), waves[i % 2] * position);
      };
      Vector h = w.norm(x, layer + "input_layernorm");
      if (i < 2) {
        const Vector key = w.dense(h, attention + "k_proj", 16);
        const Vector value = i == 1 ? key : w.dense(h, attention + "v_proj", 16);
        kv.add(placed(key, "k_norm"), normalized(value, kv.head_size));
      }
      h = kv.read(placed(w.dense(h, attention + "q_proj", i % 2 == 0 ? 32 : 64), "q_norm"));
      x += w.norm(w.dense(h, attention + "o_proj", 32), layer + "post_attention_layernorm");

      h = w.mlp(w.norm(x, layer + "pre_feedforward_layernorm"), layer + "mlp", gelu_by_tanh);
      h = w.norm(h, layer + "post_feedforward_layernorm_1");
      x += w.norm(h + gemma4_mixture(w, x, layer), layer + "post_feedforward_layernorm");

      h = gelu_by_tanh(w.dense(x, layer + "per_layer_input_gate", 8)) * piece(own, i, 8);
      h = w.dense(h, layer + "per_layer_projection", 32);
      x += w.norm(h, layer + "post_per_layer_input_norm");
      x *= w.get(layer + "layer_scalar", {1})[0];
    }
    ++position;
  }
  const Vector logits = w.dense(w.norm(x, "model.norm"), "model.embed_tokens", 101);

  // Two ways to state the odd layers' sizes.
  for (const std::string sizes :
       {R"("global_head_dim": 16, "num_global_key_value_heads": 1)",
        R"("per_layer_config": {"1": {"head_dim": 16, "num_key_value_heads": 1},
                                "3": {"head_dim": 16, "num_key_value_heads": 1}})"}) {
    const TinyModel gemma = w.checkpoint(R"({"model_type": "gemma4_text", "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention", "full_attention"],
        "sliding_window": 6, "attention_k_eq_v": true, "num_kv_shared_layers": 2,
        "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 101,
        "enable_moe_block": true, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32,
        "final_logit_softcapping": 3, "rope_parameters": {"sliding_attention": {"rope_theta": 100},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}},)" +
                                         sizes + "}");
    EXPECT_THAT(exact_logits(gemma.path()), is_close_to(3.0 * tanh(logits / 3.0))) << sizes;
  }
}

}  // namespace
}  // namespace anybit::llm::formula
