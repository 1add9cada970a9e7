#include <cmath>

#include "core/text.hpp"
#include "llm/architectures/architectures.hpp"

namespace anybit::llm {

void build_gpt2(ModelBuilder& b) {
  const Config& config = b.config();
  // transformers also knows these under the names that other models use, and prefers those.
  const auto either = [&](const char* own, const char* usual) {
    return config[usual] ? usual : own;
  };
  const std::int64_t width = config.size(either("n_embd", "hidden_size"));
  const std::int64_t layers = config.layer_count(either("n_layer", "num_hidden_layers"));
  const std::int64_t heads = config.size(either("n_head", "num_attention_heads"));
  const std::int64_t inner = config.size("n_inner", 4 * width);
  const std::int64_t context = config.size(either("n_positions", "max_position_embeddings"), 1024);
  const auto eps = static_cast<float>(config["layer_norm_epsilon"].number(1e-5));
  if (width % heads != 0)
    config[either("n_head", "num_attention_heads")].reject(
        concat("a divisor of the width, ", width));
  const std::int64_t head_size = width / heads;
  const double scale = config["scale_attn_weights"].boolean(true) ? 1 / std::sqrt(head_size) : 1;
  const bool scale_by_layer = config["scale_attn_by_inverse_layer_idx"].boolean(false);
  b.set_context_length(context);
  b.info().layers = layers;

  b.weights().allow_other_prefix("transformer.", "", "wte");
  // A few elements of GPT-2's last hidden state are in the hundreds, and they multiply the head's
  // rounding errors: eight bits cost it about 1% of perplexity.
  const Embedding tokens{"transformer.wte",
                         {b.vocab_size("transformer.wte"), width},
                         config["tie_word_embeddings"].boolean(true),
                         /*head_needs_16_bits=*/true};
  ValueId x = b.add(
      ops::Add{}, {b.token_rows(tokens),
                   b.embedding({"transformer.wpe", {context, width}}, b.input(Input::positions))});

  for (std::int64_t i = 0; i < layers; ++i) {
    const std::string layer = concat("transformer.h.", i, ".");
    const auto linear = [&](ValueId input, const char* name, std::int64_t outputs) {
      return b.linear(input, {layer + name, outputs, /*bias=*/true, /*transposed=*/true});
    };
    const ValueId qkv = linear(b.layer_norm(x, layer + "ln_1", eps), "attn.c_attn", 3 * width);
    const auto third = [&](std::int64_t part) {
      return b.add(ops::Slice{part * width, width}, {qkv});
    };
    const ops::PagedAttention attention{
        static_cast<float>(scale / static_cast<double>(scale_by_layer ? i + 1 : 1))};
    const std::array parts{third(0), third(1), third(2)};
    ValueId h = b.attention(attention, parts[0], b.cached(parts[1], parts[2], head_size));
    if (i == layers - 1) {
      x = b.wanted_rows(x);
      h = b.wanted_rows(h);
    }
    x = b.add(ops::Add{}, {x, linear(h, "attn.c_proj", width)});

    h = linear(b.layer_norm(x, layer + "ln_2", eps), "mlp.c_fc", inner);
    h = b.activation(h, config["activation_function"], "gelu_new");
    x = b.add(ops::Add{}, {x, linear(h, "mlp.c_proj", width)});
  }
  b.head(b.layer_norm(x, "transformer.ln_f", eps), tokens);
}

}  // namespace anybit::llm
