// Cached keys and values are found by a model's cache key. So while the key stays the same, from
// release to release, the bits must too.
#include <list>
#include <set>

#include "core/text.hpp"
#include "io/quantized_files.hpp"

namespace anybit::llm {
namespace {

struct Recorded {
  std::string_view target;
  std::string_view keys;
  std::string_view bits;
};

/// Digests of the models below. Never change a row's bits and keep its keys: raise
/// kArithmeticRevision, which changes them, and replace the rows with those that the test prints.
/// With and without the dot product extension, NEON has two rows at `fastest`.
const std::vector<Recorded> kRecorded{
    {"AVX3_DL", "6ff75a8ce1e66de4", "7e79c92cc42affd8"},
    {"AVX3", "67db70cd69536327", "7e79c92cc42affd8"},
    {"AVX2", "d5be588a5e65afa7", "0d4d5213892252e3"},
    {"SSE4", "7176f28b46d0a519", "9f5494968c148fd9"},
    {"SSSE3", "b2f75d463b03b71f", "9f5494968c148fd9"},
    {"EMU128", "50dca1cf8a698c5c", "2ba31724260a8a34"},
    {"NEON", "87cac44a6075483a", "5fcead1ac24cae10"},
    {"none", "cea58e2a388e1a90", "2183b0790ed28964"},
    {"AVX3_DL fastest", "39a356b565eb26b6", "fdbace2f079218e4"},
    {"AVX3_VNNI fastest", "259a76d9540111ee", "fdbace2f079218e4"},
    {"AVX3 fastest", "8829e76f8a5386d1", "6241f6344e997386"},
    {"AVX2_VNNI fastest", "fbefd4bb130036e6", "0a0396b480b1b597"},
    {"AVX2 fastest", "0ccbf44535dfdd5a", "a70cb05e5e5b52c7"},
    {"SSE4 fastest", "f14e427e814df0ed", "f46bf7d280d6620c"},
    {"SSSE3 fastest", "702d8bda863270b2", "f46bf7d280d6620c"},
    {"EMU128 fastest", "2c463bc0541bc729", "653c41401b958684"},
    {"none fastest", "1725fd7a46052841", "8ffa37c5be9db18b"},
    {"NEON fastest", "cef7e1b8575314b9", "a3b92f089621428d"},
    {"NEON fastest", "2025f83a580375ee", "6f3c31ac9feda19a"},
    {"AVX2 families", "59383cde5dc20e83", "804265af29124c57"},
    {"SSE4 families", "32388329bf45af6e", "ea6aa3ce610c8778"},
    {"SSSE3 families", "712c1916814017c5", "ea6aa3ce610c8778"},
    {"EMU128 families", "3863ce087dc05b43", "bdd9e4d0b6f3145b"},
    {"none families", "b5418cc15deaa1ca", "60a4cf3e1ff1d32a"},
};

/// Weights that do not depend on the standard library's distributions.
void replace_weights(NamedTensors& weights) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (const auto& [name, tensor] : weights) {
    const float unit = tensor.shape().rank() == 1 ? 0x1p-15F : 0x1p-17F;
    for (float& value : tensor.span<float>())
      value = (static_cast<float>(random() >> 16) - 0x1p15F) * unit;
  }
}

/// The digests of the keys and of the logits, in every quantization with each of these options.
std::pair<std::string, std::string> measure(const std::string& target,
                                            std::vector<ModelOptions> options) {
  const TinyModel llama([](nlohmann::json&, NamedTensors& weights) { replace_weights(weights); });
  const TinyModel gpt2([](nlohmann::json& config, NamedTensors& weights) {
    as_gpt2(config, weights);
    replace_weights(weights);
  });
  const Registry registry = only_cpu(target);
  Digest keys;
  Digest bits;
  for (const TinyModel* tiny : {&llama, &gpt2}) {
    for (const char* quantization : {"none", "nf4", "fp4", "int8"}) {
      for (ModelOptions& each : options) {
        each.quantization = parse_quantization(quantization);
        each.registry = &registry;
        const auto model = tiny->load(each);
        const Tensor logits = Session(model).feed_all(TinyModel::prompt(530));
        keys = keys.then(model->info().cache_key.digest);
        bits = bits.then(Digest::of(std::as_bytes(logits.span<float>())));
      }
    }
  }
  return {keys.hex().substr(0, 16), bits.hex().substr(0, 16)};
}

/// False if there is no row of that name.
bool compare(const std::string& name, const std::pair<std::string, std::string>& measured) {
  const auto& [keys, bits] = measured;
  const std::string row = concat("{\"", name, "\", \"", keys, "\", \"", bits, "\"},");
  if (std::ranges::count(kRecorded, name, &Recorded::target) == 0) {
    std::cout << "This instruction set has no row yet: " << row << "\n";
    return false;
  }
  const auto recorded = std::ranges::find(kRecorded, keys, &Recorded::keys);
  if (recorded != kRecorded.end()) {
    EXPECT_EQ(bits, recorded->bits) << name << ": the bits changed; raise kArithmeticRevision";
  } else {
    ADD_FAILURE() << "The keys changed, so users' caches go cold. If that is meant: " << row;
  }
  return true;
}

TEST(ArithmeticRevision, TheSameKeyMeansTheSameBits) {
  int compared = 0;
  for (const std::string& target : cpu_targets()) {
    // VNNI changes neither the keys nor the bits of these.
    compared +=
        compare(target.substr(0, target.find("_VNNI")),
                measure(target, {{.precision = Precision::exact}, {.precision = Precision::fast}}));
    compared += compare(target + " fastest",
                        measure(target, {{.precision = Precision::fastest, .kv_bits = 8}}));
  }
  EXPECT_GT(compared, 0);
}

/// An edit that makes it a Gemma 3, for its activation and its cap on the logits.
void as_gemma(nlohmann::json& config, NamedTensors& weights) {
  config.update(
      {{"model_type", "gemma3_text"}, {"head_dim", 16}, {"final_logit_softcapping", 9.0}});
  for (const std::string layer : {"model.layers.0.", "model.layers.1."}) {
    for (const char* name :
         {"pre_feedforward_layernorm.weight", "post_feedforward_layernorm.weight"})
      weights.add(layer + name, {64});
    for (const char* name : {"self_attn.q_norm.weight", "self_attn.k_norm.weight"})
      weights.add(layer + name, {16});
  }
}

/// Models that between them reach each family of kernels.
class EveryFamily {
 public:
  EveryFamily() {
    for (const io::GgufType& type : io::gguf_types()) {
      if (type.weights == 0) continue;
      const GgufBytes file = tiny_gguf(type);
      folders_.emplace_back().write("model.gguf", file.header + file.data);
      models_.push_back({folders_.back().path() / "model.gguf", {}, 60});
    }
    for (const std::string& layer : kQuantizedLayers) {
      write_quantized_layer(folders_.emplace_back(), nlohmann::json::parse(layer), replace_weights);
      models_.push_back({folders_.back().path(), {}, 60});
    }
    for (const auto edit : {as_mixture, as_hybrid, as_windowed, as_gemma}) {
      tiny_.emplace_back([&](nlohmann::json& config, NamedTensors& weights) {
        edit(config, weights);
        replace_weights(weights);
      });
      for (const char* name : {"none", "nf4", "int5", "int8"})
        models_.push_back({tiny_.back().path(), {.quantization = parse_quantization(name)}, 90});
    }
    NamedTensors lora;
    lora.add("base_model.model.model.layers.0.self_attn.v_proj.lora_A.weight", {4, 64});
    lora.add("base_model.model.model.layers.0.self_attn.v_proj.lora_B.weight", {32, 4});
    lora.add("base_model.model.model.layers.0.self_attn.v_proj.lora_magnitude_vector", {32});
    replace_weights(lora);
    const TemporaryFolder& adapter = folders_.emplace_back();
    adapter.write("adapter_config.json",
                  R"({"peft_type": "LORA", "r": 4, "lora_alpha": 8, "use_dora": true})");
    adapter.write("adapter_model.safetensors", lora.file());
    models_.push_back({tiny_.back().path(), {.adapter = adapter.path()}, 60});
    models_.push_back({tiny_.back().path(), {.adapters = {{"a", adapter.path()}}}, 60});
  }

  /// As `measure`. A prompt and single tokens take different kernels.
  std::pair<std::string, std::string> measure(const std::string& target) {
    const Registry registry = only_cpu(target);
    Digest keys;
    Digest bits;
    for (auto [path, options, length] : models_) {
      for (const Precision precision : {Precision::exact, Precision::fast, Precision::fastest}) {
        options.precision = precision;
        options.registry = &registry;
        const auto model = Model::load(path, options);
        for (const Plan::Step& step : model->plan()->steps()) ops.emplace(ops::name(step.node.op));
        keys = keys.then(model->info().cache_key.digest);
        Request request{TinyModel::prompt(length), /*max_tokens=*/1};
        for (std::int32_t& token : request.prompt)
          token %= static_cast<std::int32_t>(model->info().vocab_size);
        if (options.adapters.empty()) {
          Session session(model);
          bits =
              bits.then(Digest::of(std::as_bytes(session.feed_all(request.prompt).span<float>())));
          bits = bits.then(Digest::of(std::as_bytes(session.feed(Tokens{1}).span<float>())));
        } else {
          bits = bits.then(digest_with_adapter(model, request));
        }
      }
    }
    return {keys.hex().substr(0, 16), bits.hex().substr(0, 16)};
  }

  /// Those that have run.
  std::set<std::string> ops;

 private:
  struct Entry {
    std::filesystem::path path;
    ModelOptions options;
    std::size_t length;
  };

  /// Only an engine runs a named adapter. It gives no logits, but its cache has the keys and
  /// values.
  static Digest digest_with_adapter(const std::shared_ptr<const Model>& model, Request request) {
    const auto cache = std::make_shared<PrefixCache>();
    Engine engine(model, {.cache = cache, .speculation = {}});
    request.adapter = "a";
    engine.submit(request);
    while (!engine.idle()) engine.step();
    Digest digest;
    const std::size_t found = cache->restore(model->info().adapters.at("a"), request.prompt, 0,
                                             [&](const PrefixCache::Segment& segment, std::size_t) {
                                               digest = Digest::of(segment.bytes);
                                             });
    EXPECT_EQ(found, request.prompt.size());
    return digest;
  }

  std::list<TemporaryFolder> folders_;
  std::list<TinyModel> tiny_;
  std::vector<Entry> models_;
};

TEST(ArithmeticRevision, HoldsForEveryFamilyOfKernels) {
  EveryFamily models;
  int compared = 0;
  for (const std::string& target : cpu_targets())
    compared += compare(target + " families", models.measure(target));
  EXPECT_GT(compared, 0);
  EXPECT_THAT(models.ops,
              testing::IsSupersetOf({"add_lora", "causal_conv", "choose_experts", "clamped_swiglu",
                                     "delta_rule", "gather_columns", "mix_experts",
                                     "paged_attention", "quantized_embedding", "routed_matmul",
                                     "scale_columns", "sigmoid", "soft_cap"}));
}

}  // namespace
}  // namespace anybit::llm
