#include "llm/architectures/architectures.hpp"
#include "llm/architectures/decoder.hpp"

namespace anybit::llm {

void build_llama(ModelBuilder& b) {
  const Config& config = b.config();
  const std::int64_t context = config.size("max_position_embeddings", 2048);
  if (config.size("sliding_window", context) < context) config.refuse_if_set("sliding_window");
  const bool bias = config["attention_bias"].boolean(false);
  build_decoder(b, {.default_context = context,
                    .qkv_bias = bias,
                    .output_bias = bias,
                    .mlp_bias = config["mlp_bias"].boolean(false)});
}

}  // namespace anybit::llm
