#include "llm/formula.hpp"

namespace anybit::llm::formula {
namespace {

/// Takes a layer's number, the prefix of its weights, and its normed x.
using Branch = std::function<Vector(std::size_t, const std::string&, const Vector&)>;

/// After two layers.
Vector logits_like_llama(Weights& w, const Branch& attention, const Branch& feed_forward) {
  Vector x;
  for (const std::int32_t token : TinyModel::prompt(20)) {
    x = w.row("model.embed_tokens", 101, token);
    for (std::size_t i = 0; i < 2; ++i) {
      const std::string layer = "model.layers." + std::to_string(i) + ".";
      x += attention(i, layer + "self_attn.", w.norm(x, layer + "input_layernorm"));
      x += feed_forward(i, layer + "mlp", w.norm(x, layer + "post_attention_layernorm"));
    }
  }
  return w.dense(w.norm(x, "model.norm"), "model.embed_tokens", 101);
}

/// Replaces the modules of layer 1's four experts by one tensor with all their `projections`.
void stack_experts(Weights& w, const std::string& stack,
                   const std::vector<std::string>& projections, const Shape& shape) {
  const std::string experts = "model.layers.1.mlp.experts.";
  std::vector<std::string> parts;
  for (int i = 0; i < 4; ++i) {
    const std::string expert = experts + std::to_string(i) + ".";
    for (const std::string& projection : projections) parts.push_back(expert + projection);
  }
  w.tensors.join(experts + stack, parts, shape);
}

TEST(Mixture, Qwen3GivesTheLogitsOfItsFormulaHoweverItsExpertsAreStored) {
  Weights w;
  std::array<KeysAndValues, 2> kvs;
  const auto attention = [&](std::size_t i, const std::string& name, const Vector& x) {
    const Vector angles = frequencies(1e4, 8) * static_cast<double>(kvs[i].keys.size());
    const Vector q = turned(w.norm(w.dense(x, name + "q_proj", 32), name + "q_norm", 8), angles);
    const Vector k = turned(w.norm(w.dense(x, name + "k_proj", 16), name + "k_norm", 8), angles);
    kvs[i].add(k, w.dense(x, name + "v_proj", 16));
    return w.dense(kvs[i].read(q), name + "o_proj", 32);
  };
  const auto feed_forward = [&](std::size_t i, const std::string& name, const Vector& x) {
    if (i == 0) return w.mlp(x, name, silu);
    Vector sum(32);
    for (const auto& [expert, share] : best_experts(w.dense(x, name + ".gate", 4), 2))
      sum += share * w.mlp(x, name + ".experts." + std::to_string(expert), silu);
    return sum;
  };
  const Vector logits = logits_like_llama(w, attention, feed_forward);

  const std::string config = R"({"model_type": "qwen3_moe", "num_experts": 4,
      "num_experts_per_tok": 2, "moe_intermediate_size": 64, "norm_topk_prob": true,
      "mlp_only_layers": [0]})";
  EXPECT_THAT(exact_logits(w.checkpoint(config).path()), is_close_to(logits));
  const auto quantized = exact_logits(w.checkpoint(config).path(), Quantization::nf4);
  EXPECT_THAT(quantized, Not(is_close_to(logits)));

  stack_experts(w, "gate_up_proj", {"gate_proj.weight", "up_proj.weight"}, {4, 128, 32});
  stack_experts(w, "down_proj", {"down_proj.weight"}, {4, 32, 64});
  EXPECT_THAT(exact_logits(w.checkpoint(config).path()), is_close_to(logits));
  EXPECT_EQ(exact_logits(w.checkpoint(config).path(), Quantization::nf4), quantized);
}

/// One of four experts, whose matrices are stored as [inputs, outputs].
Vector gpt_oss_projection(Weights& w, const Vector& x, const std::string& name, std::size_t expert,
                          std::int64_t outputs) {
  const auto size = static_cast<std::size_t>(outputs);
  const Vector all = w.get(name, {4, std::ssize(x), outputs});
  Vector y = piece(w.get(name + "_bias", {4, outputs}), expert, size);
  for (std::size_t k = 0; k < x.size(); ++k) y += x[k] * piece(all, expert * x.size() + k, size);
  return y;
}

TEST(Mixture, GptOssGivesTheLogitsOfItsFormula) {
  // YaRN from 4,096 positions to 32 times as many: pairs from `fast` to `slow` are blended.
  const auto pair_that_turns = [](double times) {
    return 4 * std::log(4096 / (2 * std::numbers::pi * times)) / std::log(150000);
  };
  const double fast = pair_that_turns(32);
  const double slow = pair_that_turns(1);
  Vector waves = frequencies(150000, 8);
  for (double pair = 0; double& wave : waves)
    wave = std::lerp(wave, wave / 32, std::clamp((pair++ - fast) / (slow - fast), 0.0, 1.0));
  const double gain = 1 + 0.1 * std::log(32);

  Weights w;
  std::array kvs{KeysAndValues{.window = 6}, KeysAndValues{}};
  const auto attention = [&](std::size_t i, const std::string& name, const Vector& x) {
    const Vector angles = waves * static_cast<double>(kvs[i].keys.size());
    const Vector q = gain * turned(w.biased(x, name + "q_proj", 32), angles);
    const Vector k = gain * turned(w.biased(x, name + "k_proj", 16), angles);
    kvs[i].add(k, w.biased(x, name + "v_proj", 16));
    kvs[i].sinks = w.get(name + "sinks", {4});
    return w.biased(kvs[i].read(q), name + "o_proj", 32);
  };
  const auto feed_forward = [&](std::size_t /*layer*/, const std::string& name, const Vector& x) {
    Vector sum(32);
    for (const auto& [expert, share] : best_experts(w.biased(x, name + ".router", 4), 2)) {
      const Vector both = gpt_oss_projection(w, x, name + ".experts.gate_up_proj", expert, 128);
      Vector h(64);
      for (std::size_t k = 0; k < 64; ++k) {
        const double gate = std::min(both[2 * k], 1.5);
        h[k] = gate / (1 + std::exp(-1.702 * gate)) * (std::clamp(both[2 * k + 1], -1.5, 1.5) + 1);
      }
      sum += share * gpt_oss_projection(w, h, name + ".experts.down_proj", expert, 32);
    }
    return sum;
  };
  const Vector logits = logits_like_llama(w, attention, feed_forward);

  const TinyModel gpt_oss = w.checkpoint(R"({"model_type": "gpt_oss", "num_local_experts": 4,
      "num_experts_per_tok": 2, "sliding_window": 6, "swiglu_limit": 1.5})");
  EXPECT_THAT(exact_logits(gpt_oss.path()), is_close_to(logits));
}

}  // namespace
}  // namespace anybit::llm::formula
