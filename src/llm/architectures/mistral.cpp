#include "llm/architectures/architectures.hpp"
#include "llm/architectures/decoder.hpp"

namespace anybit::llm {

void build_mistral(ModelBuilder& b) {
  const Config& config = b.config();
  config.refuse_if_set("attention_bias");
  config.refuse_if_set("mlp_bias");
  build_decoder(
      b, {.default_context = 131072, .default_kv_heads = 8, .window = sliding_window(config)});
}

}  // namespace anybit::llm
