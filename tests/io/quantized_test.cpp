#include "io/quantized_files.hpp"

namespace anybit::llm {
namespace {

/// On every instruction set, the logits are the reference's, and do not depend on how a prompt is
/// cut.
void expect_runs_like_the_reference(const std::filesystem::path& path) {
  const Tokens prompt{1, 8, 3, 3, 0};
  const Registry reference = registry_for("reference");
  const auto model = Model::load(path, {.precision = Precision::exact, .registry = &reference});
  EXPECT_TRUE(model->info().already_quantized);
  const std::vector<float> expected = values_of(Session(model).feed(prompt));
  const float largest = std::ranges::max(expected, {}, [](float x) { return std::fabs(x); });
  ASSERT_TRUE(std::isnormal(largest));
  for (const std::string& target : cpu_targets()) {
    const Registry registry = only_cpu(target);
    for (const Precision precision : {Precision::exact, Precision::fast}) {
      const auto ours = Model::load(path, {.precision = precision, .registry = &registry});
      const std::vector<float> whole = values_of(Session(ours).feed(prompt));
      const float bound = std::fabs(largest) * (precision == Precision::exact ? 1e-4F : 2e-2F);
      EXPECT_THAT(whole, testing::Pointwise(testing::FloatNear(bound), expected)) << target;
      Session session(ours);
      session.feed(std::span(prompt).first(4));
      EXPECT_EQ(values_of(session.feed(std::span(prompt).last(1))), whole) << target;
    }
  }
}

TEST(Stored, EveryGgufTypeRuns) {
  const TemporaryFolder folder;
  for (const io::GgufType& type : io::gguf_types()) {
    // As floats, these bytes are too small to mean anything.
    if (type.weights == 0 || type.name == "F32" || type.name == "BF16") continue;
    SCOPED_TRACE(type.name);
    const auto [header, data] = tiny_gguf(type);
    folder.write("model.gguf", header + data);
    EXPECT_TRUE(
        describe_model(folder.path() / "model.gguf").formats.contains(std::string(type.name)));
    expect_runs_like_the_reference(folder.path() / "model.gguf");
  }
}

TEST(Stored, EveryMethodRuns) {
  const TemporaryFolder folder;
  for (const std::string& description : kQuantizedLayers) {
    SCOPED_TRACE(description);
    write_quantized_layer(folder, nlohmann::json::parse(description));
    expect_runs_like_the_reference(folder.path());
  }
}

TEST(Stored, AnAdapterInGgufChangesTheLogits) {
  const TinyModel tiny;
  const TemporaryFolder folder;
  const auto logits = [&](const ModelOptions& options) {
    return values_of(Session(Model::load(tiny.path(), options)).feed(Tokens{1, 0}));
  };
  for (const std::uint32_t type : {1U, 8U}) {
    folder.write("adapter.gguf", tiny_gguf_adapter(type) + harmless_bytes(8192));
    EXPECT_NE(
        logits({.quantization = Quantization::none, .adapter = folder.path() / "adapter.gguf"}),
        logits({Quantization::none}));
  }
}

TEST(Stored, AGgufHeaderThatIsCutOffAnywhereIsRefused) {
  const TemporaryFolder folder;
  const std::string header = tiny_gguf(io::gguf_types().front()).header;
  for (std::size_t size = 0; size <= header.size(); ++size) {
    folder.write("model.gguf", header.substr(0, size));
    EXPECT_THAT([&] { Model::load(folder.path() / "model.gguf"); },
                fails_with<FormatError>("cut off"));
  }
}

TEST(Stored, GgufMetadataIsValidJsonWhateverItsStrings) {
  const TemporaryFolder folder;
  const auto [header, data] = tiny_gguf(io::gguf_types().front());
  folder.write("model.gguf", header + data);
  const auto metadata = nlohmann::json::parse(gguf_metadata(folder.path() / "model.gguf"));
  EXPECT_EQ(metadata["tokenizer.ggml.tokens"], nlohmann::json({"a", "\uFFFD"}));
}

}  // namespace
}  // namespace anybit::llm
