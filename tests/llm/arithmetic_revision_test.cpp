// Cached keys and values are found by a model's cache key. So while the key stays the same, from
// release to release, the bits must too.
#include <list>
#include <set>

#include "core/text.hpp"
#include "io/quantized_files.hpp"

namespace anybit::llm {
namespace {

struct Recorded {
  std::string_view arithmetic;
  std::string_view keys;
  std::string_view bits;
};

/// Digests of the models below. Never change a row's bits and keep its keys: raise the number in
/// `CpuBackend::arithmetic` or kArithmeticRevision, and take the rows that the test prints.
const std::vector<Recorded> kRecorded{
    {"cpu 2", "040374efa755d332", "5c0c2f91deb9da6f"},
    {"cpu 2 without FMA", "2ae8def2ae8231c7", "e1f7a42edc903ebe"},
    {"cpu (reference, built without SIMD)", "948a5f0fb9d0c84d", "60a4cf3e1ff1d32a"},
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

  /// The digests of the keys and of the logits. A prompt and single tokens take different kernels.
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
  for (const std::string& target : cpu_targets()) {
    const std::string arithmetic = make_cpu_backend(target)->arithmetic();
    const auto [keys, bits] = models.measure(target);
    const auto recorded = std::ranges::find(kRecorded, arithmetic, &Recorded::arithmetic);
    if (recorded != kRecorded.end() && recorded->keys == keys) {
      EXPECT_EQ(bits, recorded->bits) << target << ": the bits changed, and the keys did not";
    } else {
      ADD_FAILURE() << "The keys changed, so users' caches go cold. If that is meant: "
                    << concat("{\"", arithmetic, "\", \"", keys, "\", \"", bits, "\"},");
    }
  }
  EXPECT_THAT(models.ops,
              testing::IsSupersetOf({"add_lora", "causal_conv", "choose_experts", "clamped_swiglu",
                                     "delta_rule", "gather_columns", "mix_experts",
                                     "paged_attention", "quantized_embedding", "routed_matmul",
                                     "scale_columns", "sigmoid", "soft_cap"}));
}

}  // namespace
}  // namespace anybit::llm
