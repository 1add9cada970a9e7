// The Python tests compare adapters with PEFT. These also run under the sanitizers and emulators.
#include "llm/tiny_model.hpp"

namespace anybit::llm {
namespace {

const std::string kQuery = "model.layers.0.self_attn.q_proj";
const std::string kDown = "model.layers.1.mlp.down_proj";

class Adapter : public testing::Test {
 protected:
  Adapter() {
    tensors.add(key(kQuery, "A"), {4, 64});
    tensors.add(key(kQuery, "B"), {64, 4});
    tensors.add(key(kDown, "A"), {2, 192});
    tensors.add(key(kDown, "B"), {64, 2});
  }

  static std::string key(const std::string& module, const std::string& half) {
    return "base_model.model." + module + ".lora_" + half + ".weight";
  }

  std::vector<float> logits() const {
    folder.write("adapter_config.json", config.dump());
    folder.write("adapter_model.safetensors", tensors.file());
    return exact_logits(base.path(), Quantization::none, folder.path());
  }

  /// Of a checkpoint whose weights are W + scale * B A.
  std::vector<float> merged_logits(const std::map<std::string, float>& scales) const {
    const TinyModel merged([&](nlohmann::json&, NamedTensors& weights) {
      for (const auto& [module, scale] : scales) {
        const auto change =
            values_of(matmul(tensors.at(key(module, "B")), tensors.at(key(module, "A"))));
        auto* weight = weights.at(module + ".weight").data<float>();
        for (std::size_t i = 0; i < change.size(); ++i) weight[i] += scale * change[i];
      }
    });
    return exact_logits(merged.path());
  }

  TinyModel base;
  TemporaryFolder folder;
  NamedTensors tensors;
  nlohmann::json config = {
      {"peft_type", "LORA"}, {"r", 4}, {"lora_alpha", 8}, {"rank_pattern", {{"down_proj", 2}}}};
};

TEST_F(Adapter, GivesTheLogitsOfMergedWeights) {
  const auto expected = merged_logits({{kQuery, 2}, {kDown, 4}});
  EXPECT_THAT(logits(), Pointwise(FloatNear(1e-4F), expected));
  EXPECT_THAT(exact_logits(base.path()), Not(Pointwise(FloatNear(0.1F), expected)));
}

TEST_F(Adapter, TakesItsScaleFromPatternsAndTheRootOfTheRank) {
  config["use_rslora"] = true;
  config["alpha_pattern"] = {{"layers.[0].*_proj", 3}, {"q_proj", 100}};  // The first one counts.
  EXPECT_THAT(logits(), Pointwise(FloatNear(1e-4F),
                                  merged_logits({{kQuery, 1.5F}, {kDown, 8 / std::sqrt(2.0F)}})));
}

TEST_F(Adapter, RefusesWhatItCannotHonour) {
  const auto run = [&] { logits(); };
  tensors.add(key("model.layers.7.mlp.up_proj", "A"), {4, 64});
  EXPECT_THAT(run, fails_with<Unsupported>("no place for tensor"));
  tensors.erase(key(kDown, "B"));
  EXPECT_THAT(run, fails_with<FormatError>("lora_B.weight is missing"));
  config["r"] = 5;
  EXPECT_THAT(run, fails_with<FormatError>("is the adapter for another model?"));
  config["use_qalora"] = true;
  EXPECT_THAT(run, fails_with<Unsupported>("use_qalora"));
  config["init_lora_weights"] = "pissa";
  EXPECT_THAT(run, fails_with<Unsupported>("also changes the base model"));
  config["peft_type"] = "IA3";
  EXPECT_THAT(run, fails_with<Unsupported>("only LORA"));
}

}  // namespace
}  // namespace anybit::llm
