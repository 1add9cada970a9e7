#include "core/portable_math.hpp"
#include "llm/architectures/architectures.hpp"
#include "llm/architectures/decoder.hpp"

namespace anybit::llm {
namespace {

/// Ministral 3 sharpens its attention, step by step, past the context that it was first trained on.
ValueId factors_of_queries(ModelBuilder& b, const RopeSettings& rope) {
  const double beta = rope.own["llama_4_scaling_beta"].number(0);
  if (beta == 0) return {};
  const std::int64_t step = rope.trained_context.integer(1, INT32_MAX);
  const Tensor factors = Tensor::empty(DType::f32, {b.info().planned_positions, 1});
  for (std::int64_t steps = 0; steps * step < factors.size(); ++steps) {
    std::fill_n(factors.data<float>() + steps * step, std::min(step, factors.size() - steps * step),
                static_cast<float>(1 + beta * portable::log(static_cast<double>(1 + steps))));
  }
  return b.add(ops::Embedding{}, {b.constant(factors), b.input(Input::positions)});
}

void build_with_defaults(ModelBuilder& b, std::string_view own, bool has_experts = false) {
  Config& config = b.config();
  // A multimodal model's head is its embedding, unless it is stored.
  config.set_defaults(concat("{", own, R"(, "num_key_value_heads": 8, "tie_word_embeddings": )",
                             b.whole_config()["text_config"] ? "true}" : "false}"));
  config.refuse_if_set("attention_bias");
  config.refuse_if_set("mlp_bias");
  b.weights().allow_other_name(".mlp.", ".block_sparse_moe.");
  Decoder d(b);
  AttentionStyle style = d.usual_attention();
  style.query_factors = factors_of_queries(b, RopeSettings(config));
  const auto attention = [&](std::int64_t layer) {
    style.window = d.window_of(layer, true);
    return style;
  };
  if (!has_experts) return d.build_like_llama(attention);

  const ExpertStyle experts{config.size("num_local_experts", config.size("num_experts", 8)),
                            config.size("intermediate_size"),
                            {config.size("num_experts_per_tok", 2)}};
  d.build_like_llama(attention, [&](ValueId h, std::int64_t layer) {
    const std::string name = d.name_of(layer) + "mlp.";
    return d.experts(h, d.router(h, name + "gate", experts.count), name + "experts", experts);
  });
}

}  // namespace

void build_mistral(ModelBuilder& b) {
  build_with_defaults(b, R"("max_position_embeddings": 131072, "sliding_window": 4096)");
}

void build_mixtral(ModelBuilder& b) {
  build_with_defaults(
      b, R"("max_position_embeddings": 131072, "rope_theta": 1e6, "rms_norm_eps": 1e-5)", true);
}

void build_ministral3(ModelBuilder& b) {
  build_with_defaults(b,
                      R"("max_position_embeddings": 262144, "head_dim": 128, "rms_norm_eps": 1e-5,
      "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16, "mscale": 1,
          "mscale_all_dim": 1, "original_max_position_embeddings": 16384, "llama_4_scaling_beta": 0.1})");
}

void build_mistral3(ModelBuilder& b) {
  const io::Json type = b.config()["model_type"];
  if (type) type.refuse_unless_one_of({"mistral", "ministral3"});
  equal_ignoring_case(type.string("mistral"), "mistral") ? build_mistral(b) : build_ministral3(b);
}

}  // namespace anybit::llm
