// The settings of the families that have recurrent layers.
#include <cmath>

#include "core/portable_math.hpp"
#include "io/gguf/families/settings.hpp"

namespace anybit::io {
namespace {

/// Rope's pairs take turns among a picture's three coordinates, which in a text are all the
/// position. llama.cpp does not turn a pair whose coordinate has had its share.
void expect_all_pairs_to_turn(const GgufConfig& c) {
  const Json sections = c.key("rope.dimension_sections");
  std::vector<std::int64_t> shares;
  for (const Json& share : sections.items()) shares.push_back(share.integer(0, 1 << 16));
  shares.resize(4);
  const std::int64_t round = shares[0] + shares[1] + shares[2] + shares[3];
  const std::int64_t pairs = c.size("rope.dimension_count", c.head_size()) / 2;
  for (std::int64_t pair = 0; pair < std::min(round, pairs); ++pair) {
    if (pair >= 3 * shares[static_cast<std::size_t>(pair % 3)])
      throw Unsupported(concat(sections.describe(), ", which leaves pairs unturned"));
  }
}

void set_layer_types(GgufConfig& c, const std::string& key,
                     FunctionRef<const char*(std::int64_t)> type_of) {
  std::vector<std::string> types;
  types.reserve(static_cast<std::size_t>(c.layers()));
  for (std::int64_t i = 0; i < c.layers(); ++i) types.push_back(concat('"', type_of(i), '"'));
  c.set(key, "[", join(types), "]");
}

/// The converter stores the rates themselves, and gives small tensors other shapes.
void restore_recurrent_tensors(GgufConfig& c) {
  for_each_tensor(c.tensors(), "A_log", [](GgufPlace& place) {
    place.restore = [](double x) { return portable::log(-x); };
    place.convert = [](double x) { return -portable::exp(x); };
  });
  for (const char* vector : {"A_log", ".D", "mixer.norm.weight", "mamba.norm.weight"})
    for_each_tensor(c.tensors(), vector,
                    [](GgufPlace& place) { place.shape = {place.shape.size()}; });
  for (const char* filters : {"conv1d.weight", "conv.conv.weight"}) {
    for_each_tensor(c.tensors(), filters, [](GgufPlace& place) {
      place.shape = {place.shape.rows(), 1, place.shape.columns()};
    });
  }
}

/// `own` are the family's keys for the number of heads, their size, and that of the state.
void read_mamba(GgufConfig& c, const std::array<const char*, 3>& own) {
  const std::int64_t heads = c.size("ssm.time_step_rank");
  c.set(own[0], heads)
      .set(own[1], c.size("ssm.inner_size") / heads)
      .set(own[2], c.size("ssm.state_size"));
  c.set("mamba_n_groups", c.size("ssm.group_count")).set("mamba_d_conv", c.size("ssm.conv_kernel"));
  c.set("mamba_conv_bias", c.has_tensor_ending("conv1d.bias"));
  restore_recurrent_tensors(c);
}

/// What all of Liquid's models have. `slides` is by layer.
void read_lfm(GgufConfig& c, const std::vector<bool>& slides) {
  c.set("conv_L_cache", c.size("shortconv.l_cache"))
      .set("norm_eps", c.key("attention.layer_norm_rms_epsilon").number());
  set_layer_types(c, "layer_types", [&](std::int64_t i) {
    if (c.layer_has(i, "conv.in_proj.weight")) return "conv";
    return slides[static_cast<std::size_t>(i)] ? "sliding_attention" : "full_attention";
  });
  restore_recurrent_tensors(c);
}

}  // namespace

void configure_qwen35(GgufConfig& c) {
  expect_all_pairs_to_turn(c);
  const std::int64_t key_heads = c.size("ssm.group_count");
  const std::int64_t heads = c.size("ssm.time_step_rank");
  const std::int64_t value_size = c.size("ssm.inner_size") / heads;
  c.set("linear_num_key_heads", key_heads).set("linear_num_value_heads", heads);
  c.set("linear_key_head_dim", c.size("ssm.state_size")).set("linear_value_head_dim", value_size);
  c.set("linear_conv_kernel_dim", c.size("ssm.conv_kernel")).set("norms_include_one", true);
  set_layer_types(c, "layer_types", [&](std::int64_t i) {
    return c.layer_has(i, "linear_attn.A_log") ? "linear_attention" : "full_attention";
  });

  // Newer files join the matrices that read the same input.
  c.split("attn_qkv_gate.weight", "linear_attn.in_proj_qkv.weight", "linear_attn.in_proj_z.weight",
          heads * value_size);
  c.split("ssm_beta_alpha.weight", "linear_attn.in_proj_b.weight", "linear_attn.in_proj_a.weight",
          heads);
  restore_recurrent_tensors(c);
}

void configure_qwen35_moe(GgufConfig& c) {
  configure_qwen35(c);
  c.read_experts();
  const char* width = "expert_shared_feed_forward_length";
  c.set("shared_expert_intermediate_size",
        c.size(c.key(width) || !c.has_dense_layers() ? width : "feed_forward_length"));
  for_each_tensor(c.tensors(), "shared_expert_gate.weight",
                  [](GgufPlace& place) { place.shape = {1, place.shape.size()}; });
}

void configure_qwen4(GgufConfig& c) {
  configure_qwen35_moe(c);
  const std::int64_t streams = c.size("hyper_connection.count");
  c.set("hc_count", streams).set("hc_lowrank", c.size("hyper_connection.low_rank"));
  c.set("output_gate_type", R"("sigmoid")")
      .set("indexer_compress_ratio", c.size("attention.compress_ratios"));
  c.set("indexer_n_heads", c.size("attention.indexer.head_count"))
      .set("indexer_budget", c.size("attention.indexer.top_k"));
  c.set("indexer_head_dim", c.size("attention.indexer.key_length"));
  c.split("hc_attn_down_inject.weight", "attn_hyper_connection.input_mix_weight_down.weight",
          "attn_hyper_connection.block_inject_weight.weight", streams);
  c.split("hc_ffn_down_inject.weight", "mlp_hyper_connection.input_mix_weight_down.weight",
          "mlp_hyper_connection.block_inject_weight.weight", streams);

  const std::vector<Json> layers = c.key("ple.layers").items();
  if (layers.empty()) return;
  if (layers.size() > 1) c.key("ple.layers").reject("one layer");
  const std::int64_t layer = layers[0].integer(0, c.layers() - 1);
  if (auto table = c.tensors().extract("per_layer_token_embd.weight"))
    c.tensors()[concat("model.layers.", layer, ".ple.ple_embedding.ngram_embedding.weight")] =
        table.mapped();
  const std::int64_t heads = (c.size("ple.ngram_size") - 1) * c.size("ple.heads_per_ngram");
  c.set("ple_layer_ids", "[", layer + 1, "]")
      .set("ple_embed_dim", heads * c.size("embedding_length_per_layer_input"));
  c.set("ngram_size", c.size("ple.ngram_size"))
      .set("heads_per_ngram", c.size("ple.heads_per_ngram"));
  c.set("ple_conv_kernel_size", c.size("ple.conv_kernel"))
      .copy("ngram_end_token", c.key("ple.eos_token_id"));
  c.copy("layer_multipliers", c.key("ple.layer_multipliers"))
      .copy("ngram_heads_offsets", c.key("ple.head_offsets"));
  c.copy("ngram_heads_vocab_sizes", c.key("ple.head_vocab_sizes"));
}

void configure_lfm2(GgufConfig& c) {
  read_lfm(c, c.read_sliding_layers(0));
  c.set("block_auto_adjust_ff_dim", false);
}

void configure_lfm2_moe(GgufConfig& c) {
  configure_lfm2(c);
  c.read_sigmoid_experts();
  c.set("norm_topk_prob", true).set("use_expert_bias", c.has_tensor_ending("expert_bias"));
  c.set("num_dense_layers", c.key("leading_dense_block_count").integer(0, 4096, 0));
}

void configure_lfm3(GgufConfig& c) {
  read_lfm(c, c.read_sliding_layers(1));
  c.read_rope_of_windows();
  c.set("use_sandwich_norm", c.has_tensor_ending("post_ffn_norm.weight"));
  c.set("use_attention_gate", c.has_tensor_ending("g_proj.weight"));
}

void configure_nemotron_h(GgufConfig& c) {
  read_mamba(c, {"mamba_num_heads", "mamba_head_dim", "ssm_state_size"});
  set_layer_types(c, "layers_block_type", [&](std::int64_t i) {
    if (c.layer_has(i, "mixer.A_log")) return "mamba";
    if (c.layer_has(i, "mixer.o_proj.weight")) return "attention";
    return c.layer_has(i, "mixer.gate.weight") ? "moe" : "mlp";
  });
  c.set("layer_norm_epsilon", c.norm_eps()).set("mlp_bias", c.has_tensor_ending("up_proj.bias"));
  if (!c.has_tensor_ending("mixer.gate.weight")) return;
  c.read_sigmoid_experts();
  c.set("moe_shared_expert_intermediate_size", c.size("expert_shared_feed_forward_length"));
  c.copy("moe_latent_size", c.key("moe_latent_size"));
}

/// A file in which every layer has attention says granite.
void configure_granite(GgufConfig& c) {
  if (c.has_tensor_ending("A_log"))
    read_mamba(c, {"mamba_n_heads", "mamba_d_head", "mamba_d_state"});
  set_layer_types(c, "layer_types", [&](std::int64_t i) {
    return c.layer_has(i, "mamba.A_log") ? "mamba" : "attention";
  });
  if (c.key("rope.scaling.finetuned").boolean(true)) c.set("position_embedding_type", R"("rope")");
  // A factor of 0 stands for none.
  const auto factor = [&](const char* key, double usual) {
    return c.key(key).number(0) == 0 ? usual : c.key(key).number();
  };
  c.set("embedding_multiplier", factor("embedding_scale", 1))
      .set("residual_multiplier", factor("residual_scale", 1));
  c.set("logits_scaling", factor("logit_scale", 1))
      .set("attention_multiplier", factor("attention.scale", 1 / std::sqrt(c.head_size())));
  c.set("attention_bias", c.has_tensor_ending("o_proj.bias"));
  c.set("shared_intermediate_size", c.rows_of("model.layers.0.shared_mlp.up_proj.weight", 1));
  const std::int64_t experts = c.key("expert_count").integer(0, 1 << 24, 0);
  c.set("num_local_experts", experts);
  if (experts != 0) c.read_experts(c.size("feed_forward_length"));
}

}  // namespace anybit::io
