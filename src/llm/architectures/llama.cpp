// Llama, and those that differ from it only in their attention.
#include "llm/architectures/architectures.hpp"
#include "llm/architectures/decoder.hpp"

namespace anybit::llm {

void build_llama(ModelBuilder& b) {
  Config& config = b.config();
  config.set_defaults(R"({"max_position_embeddings": 2048})");
  const std::int64_t context = config.size("max_position_embeddings");
  if (config.size("sliding_window", context) < context) config.refuse_if_set("sliding_window");
  Decoder d(b);
  AttentionStyle style = d.usual_attention();
  style.qkv_bias = style.output_bias = config["attention_bias"].boolean(false);
  d.build_like_llama([&](std::int64_t layer) {
    style.window = d.window_of(layer, false);
    return style;
  });
}

/// And SmolVLM. A head that is stored is never tied.
void build_idefics3(ModelBuilder& b) {
  if (const io::Json type = b.config()["model_type"]) type.refuse_unless_one_of({"llama"});
  b.set_prefix("model.text_model.");
  build_llama(b);
}

/// Every few layers, one has no rope.
void build_smollm3(ModelBuilder& b) {
  Config& config = b.config();
  config.set_defaults(R"({"max_position_embeddings": 32768, "num_key_value_heads": 4,
      "rope_theta": 2e6, "tie_word_embeddings": true, "use_sliding_window": false})");
  Decoder d(b);
  AttentionStyle usual = d.usual_attention();
  usual.qkv_bias = usual.output_bias = config["attention_bias"].boolean(false);
  d.build_like_llama([&](std::int64_t layer) {
    // In spite of its name, it has a 1 for each layer that has rope.
    const bool rotates = config["no_rope_layers"].is_set()
                             ? d.item_of("no_rope_layers", layer).integer(0, 1) == 1
                             : (layer + 1) % config.size("no_rope_layer_interval", 4) != 0;
    AttentionStyle style = usual;
    if (!rotates) style.rotation = {};
    style.window = d.window_of(layer, !rotates && config["use_sliding_window"].boolean(false));
    return style;
  });
}

}  // namespace anybit::llm
