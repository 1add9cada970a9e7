// The Python tests compare logits with transformers. These also run under the sanitizers and
// emulators.
#include "llm/tiny_model.hpp"

namespace anybit::llm {
namespace {

TEST(Architecture, MistralIsLlamaAsFarAsItsWindowReaches) {
  const auto logits = [](int window) {
    const TinyModel mistral([&](nlohmann::json& config, NamedTensors&) {
      config.update({{"model_type", "mistral"}, {"sliding_window", window}});
    });
    return exact_logits(mistral.path());
  };
  const auto llama = exact_logits(TinyModel().path());
  EXPECT_EQ(logits(20), llama);
  EXPECT_NE(logits(19), llama);
}

TEST(Architecture, Qwen2IsLlamaWithoutABiasOnTheOutput) {
  const auto logits = [](const std::string& type) {
    const TinyModel tiny([&](nlohmann::json& config, NamedTensors& weights) {
      config["model_type"] = type;
      const std::array<std::string, 2> layers{"model.layers.0.", "model.layers.1."};
      for (const std::string& layer : layers) {
        weights.add(layer + "self_attn.q_proj.bias", {64});
        weights.add(layer + "self_attn.k_proj.bias", {32});
        weights.add(layer + "self_attn.v_proj.bias", {32});
      }
      if (type != "llama") return;
      config["attention_bias"] = true;
      for (const std::string& layer : layers)
        weights[layer + "self_attn.o_proj.bias"] = floats(std::vector<float>(64));
    });
    return exact_logits(tiny.path());
  };
  EXPECT_THAT(logits("qwen2"), Pointwise(FloatNear(1e-4F), logits("llama")));
}

TEST(Architecture, Phi3IsLlamaWithItsMatricesJoined) {
  const TinyModel phi3([](nlohmann::json& config, NamedTensors& weights) {
    config.update({{"model_type", "phi3"}, {"rms_norm_eps", 1e-6}});
    for (const std::string layer : {"model.layers.0.", "model.layers.1."}) {
      const auto matrix = [&](const char* name) { return layer + name + "_proj.weight"; };
      weights.join(matrix("self_attn.qkv"),
                   {matrix("self_attn.q"), matrix("self_attn.k"), matrix("self_attn.v")},
                   {128, 64});
      weights.join(matrix("mlp.gate_up"), {matrix("mlp.gate"), matrix("mlp.up")}, {384, 64});
    }
  });
  EXPECT_THAT(exact_logits(phi3.path()),
              Pointwise(FloatNear(1e-4F), exact_logits(TinyModel().path())));
}

TEST(Architecture, Gpt2GivesTheLogitsOfItsFormula) {
  NamedTensors w;
  const TinyModel gpt2([&](nlohmann::json& config, NamedTensors& weights) {
    config = {{"model_type", "gpt2"}, {"vocab_size", 101}, {"n_embd", 64},
              {"n_layer", 1},         {"n_head", 1},       {"n_positions", 20}};
    w.add("wte.weight", {101, 64});
    w.add("wpe.weight", {20, 64});
    for (const auto& [name, shape] : std::map<std::string, Shape>{{"h.0.ln_1", {64}},
                                                                  {"h.0.attn.c_attn", {64, 192}},
                                                                  {"h.0.attn.c_proj", {64, 64}},
                                                                  {"h.0.ln_2", {64}},
                                                                  {"h.0.mlp.c_fc", {64, 256}},
                                                                  {"h.0.mlp.c_proj", {256, 64}},
                                                                  {"ln_f", {64}}}) {
      w.add(name + ".weight", shape);
      w.add(name + ".bias", {shape[shape.rank() - 1]});
    }
    weights = w;
  });
  const auto norm = [&](const Tensor& x, const std::string& name) {
    return layer_norm(x, w.at(name + ".weight"), w.at(name + ".bias"), 1e-5F);
  };
  const auto dense = [&](const Tensor& x, const std::string& name) {
    return linear(x, transpose(w.at(name + ".weight")), w.at(name + ".bias"));
  };

  // Only the last token's row is needed, and it attends to every token.
  const Tensor all =
      add(embedding(w.at("wte.weight"), ints(TinyModel::prompt(20))), w.at("wpe.weight"));
  const Tensor qkv = transpose(dense(norm(all, "h.0.ln_1"), "h.0.attn.c_attn"));
  const Tensor scores = matmul(transpose(qkv.slice(0, 64)).slice(19, 1), qkv.slice(64, 64));
  const Tensor shares = softmax(mul(scores, floats(std::vector(20, 0.125F), {1, 20})), -1);
  Tensor x = add(all.slice(19, 1), dense(linear(shares, qkv.slice(128, 64)), "h.0.attn.c_proj"));
  x = add(x, dense(gelu(dense(norm(x, "h.0.ln_2"), "h.0.mlp.c_fc"), true), "h.0.mlp.c_proj"));
  EXPECT_THAT(exact_logits(gpt2.path()),
              Pointwise(FloatNear(1e-4F), values_of(linear(norm(x, "ln_f"), w.at("wte.weight")))));
}

TEST(Architecture, AnUnknownOneIsRefusedWithTheKnownOnes) {
  const TinyModel tiny([](nlohmann::json& config, NamedTensors&) { config["model_type"] = "t5"; });
  EXPECT_THAT([&] { tiny.load(); }, fails_with<Unsupported>("qwen3"));
}

}  // namespace
}  // namespace anybit::llm
