#include "llm/architectures/architectures.hpp"
#include "llm/architectures/decoder.hpp"

namespace anybit::llm {

void build_mistral(ModelBuilder& b) {
  b.refuse_if_set("attention_bias");
  b.refuse_if_set("mlp_bias");
  build_decoder(b, {.default_context = 131072, .default_kv_heads = 8, .window = sliding_window(b)});
}

}  // namespace anybit::llm
