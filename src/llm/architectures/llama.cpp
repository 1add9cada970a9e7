#include "core/text.hpp"
#include "llm/architectures/architectures.hpp"
#include "llm/rope_frequencies.hpp"

namespace anybit::llm {

void build_llama(ModelBuilder& b) {
  const io::Json& config = b.config();
  const std::int64_t width = b.size("hidden_size");
  const std::int64_t layers = b.size("num_hidden_layers");
  const std::int64_t heads = b.size("num_attention_heads");
  const std::int64_t kv_heads = b.size("num_key_value_heads", heads);
  const std::int64_t head_size = b.size("head_dim", width / heads);
  const std::int64_t inner = b.size("intermediate_size");
  const auto eps = static_cast<float>(config["rms_norm_eps"].number(1e-6));
  const bool attention_bias = config["attention_bias"].boolean(false);
  const bool mlp_bias = config["mlp_bias"].boolean(false);
  if (heads % kv_heads != 0)
    config["num_key_value_heads"].reject(concat("a divisor of the ", heads, " heads"));
  if (head_size == 0 || head_size % 2 != 0)
    config["num_attention_heads"].reject("such that the head size is even");
  b.set_context_length(b.size("max_position_embeddings", 2048));

  const std::string root = b.prefix_of("model.", "embed_tokens.weight");
  ValueId x = b.embedding(root + "embed_tokens", {b.size("vocab_size"), width}, b.tokens());
  const ValueId angles =
      b.add(ops::RopeTable{}, {b.positions(), b.constant(rope_frequencies(config, head_size))});

  for (std::int64_t i = 0; i < layers; ++i) {
    const std::string layer = concat(root, "layers.", i, ".");
    const auto project = [&](ValueId input, const char* name, std::int64_t outputs) {
      return b.linear(input, {concat(layer, "self_attn.", name), outputs, attention_bias});
    };
    ValueId h = b.rms_norm(x, layer + "input_layernorm", eps);
    const ValueId q = b.add(ops::Rope{}, {project(h, "q_proj", heads * head_size), angles});
    const ValueId k = b.add(ops::Rope{}, {project(h, "k_proj", kv_heads * head_size), angles});
    h = b.attention({}, {q, k, project(h, "v_proj", kv_heads * head_size)}, head_size);
    if (i == layers - 1) {
      x = b.wanted_rows(x);
      h = b.wanted_rows(h);
    }
    x = b.add(ops::Add{}, {x, project(h, "o_proj", width)});

    h = b.rms_norm(x, layer + "post_attention_layernorm", eps);
    const ValueId gate = b.activation(b.linear(h, {layer + "mlp.gate_proj", inner, mlp_bias}),
                                      config["hidden_act"], "silu");
    h = b.add(ops::Mul{}, {gate, b.linear(h, {layer + "mlp.up_proj", inner, mlp_bias})});
    x = b.add(ops::Add{}, {x, b.linear(h, {layer + "mlp.down_proj", width, mlp_bias})});
  }
  b.head(b.rms_norm(x, root + "norm", eps), root + "embed_tokens",
         config["tie_word_embeddings"].boolean(false), HeadWidth::eight_bits);
}

}  // namespace anybit::llm
