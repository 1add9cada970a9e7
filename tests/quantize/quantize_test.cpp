// The Python tests have transformers read what is written. These also run under the sanitizers and
// emulators.
#include "llm/tiny_model.hpp"

namespace anybit::llm {
namespace {

namespace fs = std::filesystem;

TEST(QuantizedCheckpoint, RunsAsItsOriginalDoesWhenQuantizedWhileLoading) {
  const TinyModel tiny;
  for (const Quantization quantization : {Quantization::nf4, Quantization::fp4}) {
    const TemporaryFolder out;
    quantize_checkpoint(tiny.path(), out.path(), {.quantization = quantization});
    EXPECT_EQ(exact_logits(out.path()), exact_logits(tiny.path(), quantization));
    EXPECT_EQ(Model::load(out.path())->info().end_tokens, tiny.load()->info().end_tokens);
  }
}

TEST(QuantizedCheckpoint, IsNearerToItsOriginalOnceItIsTuned) {
  const TinyModel tiny({}, {.layers = 1, .width = 64, .inner = 256});
  QuantizeOptions options;
  for (std::size_t i = 0; i < 12; ++i) options.calibration.push_back(TinyModel::prompt(30 + i));
  const auto divergence_of = [&](const fs::path& path) {
    const auto logits = [](const std::shared_ptr<const Model>& model) {
      return Session(model).feed_all(TinyModel::prompt(35));
    };
    Divergence divergence;
    divergence.add(logits(tiny.load({.quantization = Quantization::none})),
                   logits(Model::load(path, {Quantization::nf4})));
    return divergence.kl();
  };
  const TemporaryFolder out;
  quantize_checkpoint(tiny.path(), out.path() / "tuned", options);
  const QuantizeReport report =
      quantize_to_gguf(tiny.path(), out.path() / "m.gguf", options, {.bits = 5});
  EXPECT_LT(divergence_of(out.path() / "tuned"), 0.8 * divergence_of(tiny.path()));
  EXPECT_LT(divergence_of(out.path() / "m.gguf"), 0.8 * divergence_of(tiny.path()));
  EXPECT_EQ(report.bytes, fs::file_size(out.path() / "m.gguf"));
  EXPECT_LE(8 * report.bytes, 5 * report.weights);
}

/// Weights that every format holds without loss, so that the original is an oracle.
void keep_only_signs(nlohmann::json& /*config*/, NamedTensors& weights) {
  for (const auto& [name, tensor] : weights) {
    if (!name.ends_with("_proj.weight")) continue;
    for (float& value : tensor.span<float>()) value = std::copysign(0.125F, value);
  }
}

TEST(QuantizedCheckpoint, HoldsInt8AndDoubleQuantizedWeights) {
  const TinyModel tiny(keep_only_signs);
  const TemporaryFolder out;
  quantize_checkpoint(tiny.path(), out.path() / "int8", {.quantization = Quantization::int8});
  quantize_checkpoint(tiny.path(), out.path() / "nested", {.double_quant = true});
  for (const char* name : {"int8", "nested"}) {
    EXPECT_THAT(exact_logits(out.path() / name),
                Pointwise(FloatNear(1e-4F), exact_logits(tiny.path())))
        << name;
  }
}

TEST(QuantizedCheckpoint, IsNeverWrittenOverAnotherOrInPart) {
  const TinyModel tiny;
  const TemporaryFolder folder;
  const fs::path out = folder.path() / "out";
  const TinyModel broken([](nlohmann::json&, NamedTensors& weights) {
    *weights.at("model.layers.1.mlp.up_proj.weight").data<float>() = INFINITY;
  });
  EXPECT_THAT([&] { quantize_checkpoint(broken.path(), out); },
              fails_with<FormatError>("up_proj.weight holds a NaN or an infinity"));
  EXPECT_TRUE(fs::is_empty(folder.path()));

  quantize_checkpoint(tiny.path(), out);
  EXPECT_THAT([&] { quantize_checkpoint(tiny.path(), out); },
              fails_with<FileError>("already exists"));
  EXPECT_THAT([&] { quantize_checkpoint(out, folder.path() / "again"); },
              fails_with<Unsupported>("already quantized"));
}

}  // namespace
}  // namespace anybit::llm
