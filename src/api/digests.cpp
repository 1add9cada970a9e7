#include "api/digests.hpp"

#include <map>

#include "anybit/backends/platform.hpp"
#include "anybit/llm/embedding.hpp"
#include "anybit/llm/quantize.hpp"
#include "anybit/llm/session.hpp"
#include "anybit/timing.hpp"
#include "anybit/train.hpp"
#include "core/mapped_file.hpp"
#include "core/temporary_folder.hpp"
#include "core/text.hpp"
#include "io/gguf/blocks.hpp"
#include "io/safetensors_writer.hpp"
#include "llm/architectures/architectures.hpp"
#include "llm/logits.hpp"

namespace anybit {
namespace {

using Named = std::pair<const char*, const char*>;

/// The sizes leave a tail at every width of vector.
constexpr const char* kCommonKeys = R"("vocab_size": 101, "hidden_size": 88,
    "intermediate_size": 104, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 22, "max_position_embeddings": 600, "num_experts": 5,
    "num_experts_per_tok": 2, "moe_intermediate_size": 40, "shared_expert_intermediate_size": 24,
    "linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 20,
    "linear_value_head_dim": 18, "full_attention_interval": 2)";

constexpr const char* kQwen4Keys =
    R"({"hc_count": 3, "hc_lowrank": 9, "indexer_head_dim": 26, "indexer_budget": 24})";

/// For each `model_type`, what it changes in those.
constexpr auto kSeededModels = std::to_array<Named>({
    {"llama", R"({"rope_parameters": {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1,
        "high_freq_factor": 4, "original_max_position_embeddings": 64}})"},
    {"mistral", R"({"sliding_window": 37})"},
    {"qwen2", R"({"head_dim": 64})"},
    {"qwen3", "{}"},
    {"qwen3_moe", "{}"},
    {"qwen3_5_text", R"({"head_dim": 24})"},
    {"qwen3_5_moe_text", R"({"head_dim": 24})"},
    {"gemma3_text", R"({"sliding_window": 37, "sliding_window_pattern": 2})"},
    {"gemma4_text", R"({"sliding_window": 37, "global_head_dim": 40, "enable_moe_block": true,
        "top_k_experts": 2, "final_logit_softcapping": 3, "vocab_size_per_layer_input": 101,
        "hidden_size_per_layer_input": 10})"},
    {"gpt_oss", R"({"sliding_window": 37})"},
    {"phi3", R"({"original_max_position_embeddings": 300, "rope_parameters": {
        "rope_type": "longrope", "partial_rotary_factor": 0.2, "short_factor": [1, 1.3],
        "long_factor": [2, 5]}})"},
    {"smollm3", R"({"no_rope_layer_interval": 2})"},
    {"gpt2", R"({"n_embd": 88, "n_layer": 2, "n_head": 4, "n_positions": 600})"},
    {"bert", "{}"},
    {"xlm-roberta", "{}"},
    {"gemma2", R"({"sliding_window": 37, "attn_logit_softcapping": 2})"},
    {"ministral3",
     R"({"rope_parameters": {"rope_type": "yarn", "factor": 4, "llama_4_scaling_beta": 0.3,
        "original_max_position_embeddings": 64}})"},
    {"lfm2_moe", R"({"layer_types": ["conv", "full_attention"], "num_dense_layers": 1})"},
    {"nemotron_h",
     R"({"hybrid_override_pattern": "M*E", "num_hidden_layers": 3, "mamba_num_heads": 6, "mamba_head_dim": 20,
        "n_groups": 2, "ssm_state_size": 14, "moe_shared_expert_intermediate_size": 50})"},
    {"deepseek_v3",
     R"({"first_k_dense_replace": 1, "n_routed_experts": 12, "n_group": 4, "topk_group": 2,
        "q_lora_rank": 40, "kv_lora_rank": 48, "qk_nope_head_dim": 20, "qk_rope_head_dim": 16, "v_head_dim": 12})"},
    {"modernbert", R"({"local_attention": 22, "head_dim": 22, "num_key_value_heads": 4})"},
    {"mpnet", "{}"},
    {"nomic_bert", R"({"num_key_value_heads": 4})"},
    {"mixtral", "{}"},
    {"qwen3_next", R"({"head_dim": 24})"},
    {"gemma4_unified_text", R"({"sliding_window": 37, "global_head_dim": 40})"},
    {"muse_glimmer_text", R"({"sliding_window": 37})"},
    {"lfm2", R"({"full_attn_idxs": [1]})"},
    {"lfm3",
     R"({"head_dim": 24, "layer_types": ["conv", "sliding_attention"], "sliding_window": 37})"},
    {"granitemoehybrid",
     R"({"layer_types": ["mamba", "attention"], "mamba_n_heads": 8, "mamba_d_state": 9,
        "shared_intermediate_size": 24})"},
    {"glm4_moe", R"({"head_dim": 24, "n_routed_experts": 5})"},
    {"glm4_moe_lite",
     R"({"n_routed_experts": 5, "q_lora_rank": 40, "qk_nope_head_dim": 20, "v_head_dim": 12})"},
    {"qwen4_text", kQwen4Keys},
    {"qwen4_moe_text", kQwen4Keys},
    {"qwen4_exp_text", kQwen4Keys},
});

/// By family, GGUF's types that reach each of its kernels.
const std::map<std::string, std::vector<const char*>> kSeededFormats{
    {"floats", {"F32", "F16", "BF16"}},
    {"bytes", {"Q8_0"}},
    {"fp8", {"F8_E4M3"}},
    {"lookup", {"IQ4_NL", "IQ4_XS", "MXFP4", "NVFP4"}},
    {"affine", {"Q1_0", "Q2_0", "Q2_K", "Q3_K", "Q4_0", "Q4_1", "Q4_K", "Q5_0", "Q5_K", "Q6_K"}},
    {"vectors", {"IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"}},
    {"ternary", {"TQ1_0"}}};

/// A checkpoint with a seeded tensor for each that its architecture asks for.
void write_seeded_model(const TemporaryFolder& folder, const Named& own) {
  const std::string common = concat(R"({"model_type": ")", own.first, "\", ", kCommonKeys, "}");
  folder.write("config.json", io::Json::parse(bytes_of(common), own.first).patched(own.second));
  const io::Checkpoint checkpoint(folder.path(), io::Checkpoint::Parts::config_only);
  llm::Survey survey;
  llm::ModelBuilder builder({checkpoint, nullptr, &survey}, host_registry(),
                            {llm::Quantization::none});
  llm::build_architecture(builder);

  io::SafetensorsWriter::Types types;
  for (const auto& [name, tensor] : survey) {
    Shape shape = tensor.type.shape;
    if (const auto& all = tensor.experts)
      shape = shape.rank() == 1 ? Shape{all->count, all->shape[0]}
                                : Shape{all->count, all->shape[0], all->shape[1]};
    types[name] = {DType::bf16, shape};
  }
  io::SafetensorsWriter file(folder.path() / "model.safetensors", types);
  for (std::uint64_t seed = 0; const auto& [name, type] : types)
    file.write(name, random_tensor(type, ++seed, type.shape.rank() == 1 ? 1.5F : 0.25F));
  file.commit();
}

Tokens seeded_tokens(std::size_t length) {
  Tokens tokens(length);
  for (std::size_t i = 0; i < length; ++i)
    tokens[i] = static_cast<std::int32_t>((i * i + length) % 101);
  return tokens;
}

/// A NaN's bits are not promised, and it would hide all that came before it.
Digest digest_of_finite(const Tensor& results) {
  if (!std::ranges::all_of(results.span<float>(), [](float x) { return std::isfinite(x); }))
    throw Error("seeded work has given a NaN or an infinity");
  return Digest::of(std::as_bytes(results.span<float>()));
}

Digest digest_of_model(const std::shared_ptr<const llm::Model>& model) {
  // Attention takes its context in stretches of 256.
  const Tokens prompt = seeded_tokens(265);
  if (model->info().task != llm::Task::generation) {
    const std::array texts{llm::Text{prompt}, llm::Text{seeded_tokens(7)}};
    return digest_of_finite(llm::embed(*model, texts, {.normalize = true}));
  }
  llm::Session session(model);
  Digest digest = digest_of_finite(session.feed_all(prompt));
  llm::Sampler sampler({.temperature = 0.8F, .top_p = 0.9F, .repetition_penalty = 1.1F});
  for (std::int32_t token = 0, step = 0; step < 5; ++step) {
    const Tensor& logits = session.feed({&token, 1});
    token = sampler.sample(logits.span<float>(), {prompt});
    const double logprob = llm::score_token(logits.span<float>(), token, 0).logprob;
    digest = digest.then(digest_of_finite(logits)).then(Digest::of(bytes_of(logprob)));
  }
  const TemporaryFolder folder;
  session.save(folder.path() / "session");
  return digest.then(Digest::of(MappedFile(folder.path() / "session").bytes()));
}

/// Two steps, since in the first the matrices A have no gradient.
Digest digest_of_training(const std::filesystem::path& folder, const llm::ModelOptions& options) {
  Trainer trainer(folder, options, {.rank = 4, .length = 128, .recompute = true});
  std::vector<TrainingExample> examples;
  for (const std::size_t length : {70U, 9U}) {
    examples.push_back({seeded_tokens(length), std::vector(length, 0.5F)});
    examples.back().weights.front() = 0;
  }
  const Tensor gradient = Tensor::empty(trainer.state().front().type());
  for (const std::int64_t step : {1, 2}) {
    trainer.run(examples, gradient);
    trainer.update(gradient, {step, 0.01, 0.1, 1});
  }
  return digest_of_finite(gradient).then(digest_of_finite(trainer.state().front()));
}

Digest digest_of_product(const Registry& registry, const io::GgufType& type, Precision precision) {
  const ops::QuantizedMatmul op{type.format, {70, 512}, precision};
  std::vector<Tensor> inputs{random_tensor({DType::f32, {15, 512}}, 0), Tensor()};
  for (const auto& stored : in_order(ops::storage_types(op.format, op.shape, type.floats)))
    inputs.push_back(stored ? random_tensor(*stored, inputs.size()) : Tensor());
  // Bytes that are floats must be neither NaN nor huge.
  const auto tame = [&](std::size_t input, std::uint8_t mask) {
    for (std::uint8_t& byte : inputs[input].span<std::uint8_t>()) byte = (byte | 0x70) & mask;
  };
  constexpr auto kAt = ops::QuantizedMatmul::at;
  if (op.format.family == Family::fp8) tame(kAt.matrix.codes, 0xB7);
  if (op.format.scale_storage == ScaleStorage::powers ||
      op.format.scale_storage == ScaleStorage::fp8)
    tame(kAt.matrix.scales, 0x77);

  Digest digest;
  for (const std::int64_t rows : {15, 4, 1}) {  // Each takes a loop of its own.
    inputs[kAt.x] = inputs[kAt.x].slice(0, rows);
    digest = digest.then(digest_of_finite(registry.run(op, inputs)[0]));
  }
  return digest;
}

std::string short_form(const Digest& digest) { return digest.hex().substr(0, 8); }

DigestRow in_each_precision(const std::string& name, FunctionRef<Digest(Precision)> digest_of) {
  std::string all = short_form(digest_of(Precision::exact));
  for (const Precision precision : {Precision::fast, Precision::fastest})
    all += concat(" ", short_form(digest_of(precision)));
  return {name, all};
}

}  // namespace

std::vector<DigestRow> digest_results(const Registry& registry) {
  using enum llm::Quantization;
  std::vector<DigestRow> rows;
  for (const Named& seeded : kSeededModels) {
    const TemporaryFolder folder;
    write_seeded_model(folder, seeded);
    // Between them, the models meet every quantization in every precision.
    rows.push_back(in_each_precision(seeded.first, [&](Precision precision) {
      constexpr std::array kTurns{none, nf4, int8, int5, fp4};
      const std::size_t turn = rows.size() + static_cast<std::size_t>(precision);
      return digest_of_model(
          llm::Model::load(folder.path(), {.quantization = kTurns[turn % kTurns.size()],
                                           .precision = precision,
                                           .registry = &registry,
                                           .kv_bits = precision == Precision::fastest ? 8 : 0}));
    }));
  }
  for (const char* name : {"qwen3_5_moe_text", "gpt_oss", "nemotron_h"}) {
    const TemporaryFolder folder;
    write_seeded_model(folder, *std::ranges::find_if(kSeededModels, [&](const Named& one) {
                         return std::string_view(one.first) == name;
                       }));
    rows.push_back(in_each_precision(concat("training ", name), [&](Precision precision) {
      return digest_of_training(folder.path(), {nf4, precision, &registry});
    }));
  }
  for (const auto& family : kSeededFormats) {
    rows.push_back(in_each_precision(family.first, [&](Precision precision) {
      Digest digest;
      for (const char* name : family.second)
        digest = digest.then(digest_of_product(registry, io::gguf_type(name), precision));
      return digest;
    }));
  }
  return rows;
}

DigestRow digest_quantized_files() {
  const TemporaryFolder folder;
  write_seeded_model(folder, {"llama", R"({"hidden_size": 64, "head_dim": 16,
      "intermediate_size": 256, "num_hidden_layers": 1})"});
  llm::QuantizeOptions options;
  for (std::size_t i = 0; i < 8; ++i) options.calibration.push_back(seeded_tokens(20 + i));
  const TemporaryFolder out;
  llm::quantize_checkpoint(folder.path(), out.path() / "nf4", options);
  llm::quantize_to_gguf(folder.path(), out.path() / "model.gguf", options, {.bits = 4.6});
  const auto digest_of = [&](const char* file) {
    return short_form(Digest::of(MappedFile(out.path() / file).bytes()));
  };
  return {"quantized files",
          concat(digest_of("nf4/model.safetensors"), " ", digest_of("model.gguf"))};
}

}  // namespace anybit
