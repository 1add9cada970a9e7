#include "llm/architectures/architectures.hpp"
#include "llm/architectures/decoder.hpp"

namespace anybit::llm {
namespace {

DecoderStyle qwen_style(ModelBuilder& b) {
  const Config& config = b.config();
  config.refuse_if_set("mlp_bias");
  config.refuse_if_set("use_mrope");
  config.refuse_if_set("dual_chunk_attention_config");
  return {.default_context = 32768,
          .default_kv_heads = 32,
          .window = config["use_sliding_window"].boolean(false) ? sliding_window(config) : 0,
          .first_sliding_layer = config["max_window_layers"].integer(0, INT32_MAX, 28)};
}

}  // namespace

void build_qwen2(ModelBuilder& b) {
  DecoderStyle style = qwen_style(b);
  style.qkv_bias = true;
  build_decoder(b, style);
}

void build_qwen3(ModelBuilder& b) {
  DecoderStyle style = qwen_style(b);
  style.default_head_size = 128;
  style.qkv_bias = style.output_bias = b.config()["attention_bias"].boolean(false);
  style.qk_norm = true;
  build_decoder(b, style);
}

}  // namespace anybit::llm
