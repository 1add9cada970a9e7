// Drafting heads in a crowded engine. tests/python/test_heads.py holds their logits.
#include "llm/answers.hpp"

namespace anybit::llm {
namespace {

void with_mtp_layer(nlohmann::json& config, NamedTensors& weights) {
  as_hybrid(config, weights);
  for (const auto& [name, tensor] : NamedTensors(weights)) {
    if (name.starts_with("model.layers.1."))
      weights.add("mtp.layers.0." + name.substr(15), tensor.shape());
  }
  for (const std::string norm : {"pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"})
    weights.add("mtp." + norm + ".weight", {64});
  weights.add("mtp.fc.weight", {64, 128});
}

void as_gemma4(nlohmann::json& config, NamedTensors& weights) {
  config.update(nlohmann::json::parse(R"({"model_type": "gemma4_unified_text", "head_dim": 16,
      "global_head_dim": 16, "sliding_window": 33,
      "layer_types": ["sliding_attention", "full_attention"]})"));
  for (const std::string layer : {"model.layers.0.", "model.layers.1."}) {
    for (const char* norm :
         {"pre_feedforward_layernorm.weight", "post_feedforward_layernorm.weight"})
      weights.add(layer + norm, {64});
    for (const char* norm : {"self_attn.q_norm.weight", "self_attn.k_norm.weight"})
      weights.add(layer + norm, {16});
    weights.add(layer + "layer_scalar", {1});
  }
}

void as_assistant(nlohmann::json& config, NamedTensors& weights) {
  as_gemma4(config, weights);
  config = {
      {"model_type", "gemma4_assistant"}, {"backbone_hidden_size", 64}, {"text_config", config}};
  weights.add("pre_projection.weight", {64, 128});
  weights.add("post_projection.weight", {64, 64});
}

/// Its context is shorter than the texts.
void as_eagle3(nlohmann::json& config, NamedTensors& weights) {
  config.update({{"draft_vocab_size", TinyModel::kVocab}, {"max_position_embeddings", 150}});
  weights.erase("model.embed_tokens.weight");
  weights.add("fc.weight", {64, 192});
  weights.add("model.layers.0.hidden_norm.weight", {64});
  for (const std::string part : {"q", "k", "v"})
    weights.add("model.layers.0.self_attn." + part + "_proj.weight", {part == "q" ? 64 : 32, 128});
}

/// Among three tokens, a seeded head is often right.
Request request_of(RequestId id) {
  return {
      .prompt = TinyModel::prompt(20 + id * 53 % 170),
      .max_tokens = 30,
      .sampling = {.temperature = 3, .seed = id, .logit_bias = {{7, 200}, {11, 200}, {19, 200}}},
      .logprobs = 1};
}

void check_crowd(const TinyModel& tiny, const std::filesystem::path& head, std::string_view kind) {
  const auto model = tiny.load({.batch_tokens = 128, .draft_head = head});
  ASSERT_EQ(model->info().draft_head, kind);
  const auto bare = tiny.load({.own_draft_head = false});
  const SpeculationOptions always{.back_off = false, .head = true};
  const std::vector<EngineOptions> settings{
      {.parallel = 64, .prompt_piece = 7, .speculation = always},
      {.memory = 12 * model->info().slot_bytes(StateKind::pages),
       .cache = std::make_shared<PrefixCache>(),
       .speculation = always}};
  for (const EngineOptions& setting : settings) {
    Engine engine(model, setting);
    for (RequestId id = 1; id <= 10; ++id) engine.submit(request_of(id));
    const auto answers = drain(engine, [&](const auto& so_far) {
      if (so_far.contains(4) && so_far.at(4).tokens.size() > 20) engine.cancel(4);
    });
    for (const auto& [id, answer] : answers) {
      std::vector<ScoredToken> wanted = alone(bare, request_of(id));
      if (id == 4) wanted.resize(answer.tokens.size());
      EXPECT_TRUE(answer.tokens == wanted) << "request " << id;
      EXPECT_GT(answer.stats.guessed_right, 0) << "request " << id;
    }
    EXPECT_EQ(engine.stats().held_bytes, 0);
  }

  Session session(model);
  const Request one = request_of(1);
  Generation generation(session, one.prompt,
                        {.max_tokens = one.max_tokens,
                         .sampling = one.sampling,
                         .logprobs = 1,
                         .speculation = always});
  std::vector<ScoredToken> tokens;
  while (const auto token = generation.next_scored()) tokens.push_back(*token);
  EXPECT_TRUE(tokens == alone(bare, one));
  EXPECT_GT(generation.stats().guessed_right, 0);
}

TEST(DraftingHeads, AnMtpLayerChangesNoAnswer) {
  check_crowd(TinyModel(with_mtp_layer), {}, "mtp");
}

TEST(DraftingHeads, AnAssistantChangesNoAnswer) {
  check_crowd(TinyModel(as_gemma4), TinyModel(as_assistant).path(), "assistant");
}

TEST(DraftingHeads, Eagle3ChangesNoAnswer) {
  check_crowd(TinyModel({}, {.layers = 4}), TinyModel(as_eagle3, {.layers = 1}).path(), "eagle3");
}

TEST(DraftingHeads, ShareTheEmbeddingAndTheOutputHeadOfTheirModel) {
  const TinyModel tiny([](nlohmann::json& config, NamedTensors& weights) {
    with_mtp_layer(config, weights);
    config["vocab_size"] = 40'000;
    weights.add("model.embed_tokens.weight", {40'000, 64});
  });
  const auto bytes_with = [&](bool head) {
    const std::size_t before = get_active_memory();
    const auto model = tiny.load({.own_draft_head = head});
    return get_active_memory() - before;
  };
  // The likely quarter of the output head is there twice, and the layer is small.
  EXPECT_LT(bytes_with(true), bytes_with(false) * 14 / 10);
}

}  // namespace
}  // namespace anybit::llm
