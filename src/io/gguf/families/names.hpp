// What each architecture's tensors are called in GGUF, and in transformers.
#pragma once

#include "io/gguf/architectures.hpp"

namespace anybit::io {

inline constexpr auto kLlamaNames =
    std::to_array<Renamed>({{"token_embd", "model.embed_tokens"},
                            {"output_norm", "model.norm"},
                            {"output", "lm_head"},
                            {"blk", "model.layers"},
                            {"attn_norm", "input_layernorm"},
                            {"attn_q", "self_attn.q_proj"},
                            {"attn_k", "self_attn.k_proj"},
                            {"attn_v", "self_attn.v_proj"},
                            {"attn_q_norm", "self_attn.q_norm"},
                            {"attn_k_norm", "self_attn.k_norm"},
                            {"attn_output", "self_attn.o_proj"},
                            {"ffn_norm", "post_attention_layernorm"},
                            {"ffn_gate", "mlp.gate_proj"},
                            {"ffn_up", "mlp.up_proj"},
                            {"ffn_down", "mlp.down_proj"},
                            {"ffn_gate_inp", "mlp.gate"},
                            {"ffn_gate_exps", "mlp.experts.gate_proj"},
                            {"ffn_up_exps", "mlp.experts.up_proj"},
                            {"ffn_gate_up_exps", "mlp.experts.gate_up_proj"},
                            {"ffn_down_exps", "mlp.experts.down_proj"},
                            // An MTP layer's.
                            {"nextn.enorm.weight", "enorm.weight"},
                            {"nextn.hnorm.weight", "hnorm.weight"},
                            {"nextn.eh_proj.weight", "eh_proj.weight"},
                            {"nextn.shared_head_norm.weight", "shared_head.norm.weight"}});

inline constexpr auto kEagle3Names = std::to_array<Renamed>(
    {{"attn_norm_2", "hidden_norm"}, {"enc.output_norm.weight", "input_norm.weight"}});

inline constexpr auto kGpt2Names = std::to_array<Renamed>({{"token_embd", "transformer.wte"},
                                                           {"position_embd", "transformer.wpe"},
                                                           {"output_norm", "transformer.ln_f"},
                                                           {"blk", "transformer.h"},
                                                           {"attn_norm", "ln_1"},
                                                           {"attn_qkv", "attn.c_attn"},
                                                           {"attn_output", "attn.c_proj"},
                                                           {"ffn_norm", "ln_2"},
                                                           {"ffn_up", "mlp.c_fc"},
                                                           {"ffn_down", "mlp.c_proj"}});

inline constexpr auto kPhi3Names =
    std::to_array<Renamed>({{"attn_qkv", "self_attn.qkv_proj"}, {"ffn_up", "mlp.gate_up_proj"}});

inline constexpr auto kGptOssNames =
    std::to_array<Renamed>({{"post_attention_norm", "post_attention_layernorm"},
                            {"attn_sinks.weight", "self_attn.sinks"},
                            {"attn_sinks", "self_attn.sinks"},
                            {"attn_output", "self_attn.o_proj"},
                            {"attn_out", "self_attn.o_proj"},
                            {"ffn_gate_inp", "mlp.router"}});

inline constexpr auto kQwen3Names = std::to_array<Renamed>({{"cls.output.weight", "score.weight"}});

inline constexpr auto kGemmaNames =
    std::to_array<Renamed>({{"post_attention_norm", "post_attention_layernorm"},
                            {"ffn_norm", "pre_feedforward_layernorm"},
                            {"post_ffw_norm", "post_feedforward_layernorm"},
                            {"layer_output_scale.weight", "layer_scalar"},
                            {"per_layer_token_embd", "model.embed_tokens_per_layer"},
                            {"per_layer_model_proj", "model.per_layer_model_projection"},
                            {"per_layer_proj_norm", "model.per_layer_projection_norm"},
                            {"attn_gate", "self_attn.gate_proj"},
                            {"nextn.pre_projection.weight", "pre_projection.weight"},
                            {"nextn.post_projection.weight", "post_projection.weight"},
                            {"dense_2", "2_Dense.linear"},
                            {"dense_3", "3_Dense.linear"},
                            {"inp_gate", "per_layer_input_gate"},
                            {"proj", "per_layer_projection"},
                            {"post_norm", "post_per_layer_input_norm"},
                            {"pre_ffw_norm_2", "pre_feedforward_layernorm_2"},
                            {"post_ffw_norm_1", "post_feedforward_layernorm_1"},
                            {"post_ffw_norm_2", "post_feedforward_layernorm_2"},
                            {"ffn_gate_inp", "router.proj"},
                            {"ffn_gate_inp.scale", "router.scale"},
                            {"ffn_down_exps.scale", "router.per_expert_scale"},
                            {"ffn_gate_inp.per_expert_scale", "router.per_expert_scale"},
                            {"ffn_gate_exps", "experts.gate_proj"},
                            {"ffn_up_exps", "experts.up_proj"},
                            {"ffn_gate_up_exps", "experts.gate_up_proj"},
                            {"ffn_down_exps", "experts.down_proj"}});

inline constexpr auto kQwen35Names = std::to_array<Renamed>(
    {{"post_attention_norm", "post_attention_layernorm"},
     {"attn_qkv", "linear_attn.in_proj_qkv"},
     {"attn_gate", "linear_attn.in_proj_z"},
     {"ssm_alpha", "linear_attn.in_proj_a"},
     {"ssm_beta", "linear_attn.in_proj_b"},
     {"ssm_in", "linear_attn.in_proj_qkvz"},
     {"ssm_ba", "linear_attn.in_proj_ba"},
     {"ssm_conv1d", "linear_attn.conv1d"},
     {"ssm_a", "linear_attn.A_log"},
     {"ssm_dt.bias", "linear_attn.dt_bias"},
     {"ssm_dt", "linear_attn.dt_bias"},
     {"ssm_norm", "linear_attn.norm"},
     {"ssm_out", "linear_attn.out_proj"},
     {"ffn_gate_inp_shexp", "mlp.shared_expert_gate"},
     {"ffn_gate_shexp", "mlp.shared_expert.gate_proj"},
     {"ffn_up_shexp", "mlp.shared_expert.up_proj"},
     {"ffn_down_shexp", "mlp.shared_expert.down_proj"},
     // Qwen4's.
     {"output_hc_norm", "model.hyper_connection_mixer.hc_norm"},
     {"output_hc_down", "model.hyper_connection_mixer.input_mix_weight_down"},
     {"output_hc_up", "model.hyper_connection_mixer.input_mix_weight_up"},
     {"nextn.hc_head_norm.weight", "hyper_connection_mixer.hc_norm.weight"},
     {"nextn.hc_head_down.weight", "hyper_connection_mixer.input_mix_weight_down.weight"},
     {"nextn.hc_head_up.weight", "hyper_connection_mixer.input_mix_weight_up.weight"},
     {"hc_attn_norm", "attn_hyper_connection.hc_norm"},
     {"hc_attn_down", "attn_hyper_connection.input_mix_weight_down"},
     {"hc_attn_up", "attn_hyper_connection.input_mix_weight_up"},
     {"hc_attn_inject", "attn_hyper_connection.block_inject_weight"},
     {"hc_ffn_norm", "mlp_hyper_connection.hc_norm"},
     {"hc_ffn_down", "mlp_hyper_connection.input_mix_weight_down"},
     {"hc_ffn_up", "mlp_hyper_connection.input_mix_weight_up"},
     {"hc_ffn_inject", "mlp_hyper_connection.block_inject_weight"},
     {"ple_key", "ple.key_proj"},
     {"ple_value", "ple.value_proj"},
     {"ple_norm_key", "ple.norm_key"},
     {"ple_norm_query", "ple.norm_query"},
     {"ple_norm_conv", "ple.norm_conv"},
     {"ple_conv1d", "ple.conv1d"},
     {"indexer.q_norm.weight", "self_attn.indexer.q_layernorm.weight"},
     {"indexer.k_norm.weight", "self_attn.indexer.k_layernorm.weight"},
     {"indexer", "self_attn.indexer"}});

inline constexpr auto kBertNames =
    std::to_array<Renamed>({{"token_embd", "bert.embeddings.word_embeddings"},
                            {"token_types", "bert.embeddings.token_type_embeddings"},
                            {"position_embd", "bert.embeddings.position_embeddings"},
                            {"token_embd_norm", "bert.embeddings.LayerNorm"},
                            {"blk", "bert.encoder.layer"},
                            {"attn_q", "attention.self.query"},
                            {"attn_k", "attention.self.key"},
                            {"attn_v", "attention.self.value"},
                            {"attn_output", "attention.output.dense"},
                            {"attn_output_norm", "attention.output.LayerNorm"},
                            {"ffn_up", "intermediate.dense"},
                            {"ffn_down", "output.dense"},
                            {"layer_output_norm", "output.LayerNorm"},
                            {"cls", "bert.pooler.dense"},
                            {"cls.output.weight", "classifier.weight"},
                            {"cls.output.bias", "classifier.bias"}});

/// And GLM's.
inline constexpr auto kDeepSeekNames =
    std::to_array<Renamed>({{"post_attention_norm", "post_attention_layernorm"},
                            {"attn_q_a", "self_attn.q_a_proj"},
                            {"attn_q_a_norm", "self_attn.q_a_layernorm"},
                            {"attn_q_b", "self_attn.q_b_proj"},
                            {"attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa"},
                            {"attn_kv_a_norm", "self_attn.kv_a_layernorm"},
                            {"attn_kv_b", "self_attn.kv_b_proj"},
                            {"attn_k_b", "self_attn.k_b_proj"},
                            {"attn_v_b", "self_attn.v_b_proj"},
                            {"exp_probs_b.bias", "mlp.gate.e_score_correction_bias"},
                            {"ffn_gate_shexp", "mlp.shared_experts.gate_proj"},
                            {"ffn_up_shexp", "mlp.shared_experts.up_proj"},
                            {"ffn_down_shexp", "mlp.shared_experts.down_proj"}});

inline constexpr auto kLfm2Names =
    std::to_array<Renamed>({{"output_norm", "model.embedding_norm"},
                            {"attn_norm", "operator_norm"},
                            {"ffn_norm", "ffn_norm"},
                            {"shortconv", "conv"},
                            {"ffn_gate", "feed_forward.w1"},
                            {"ffn_up", "feed_forward.w3"},
                            {"ffn_down", "feed_forward.w2"},
                            {"token_embd_norm", "model.embedding_norm"},
                            {"attn_q_norm", "self_attn.q_layernorm"},
                            {"attn_k_norm", "self_attn.k_layernorm"},
                            {"attn_output", "self_attn.out_proj"},
                            {"ffn_gate_inp", "feed_forward.gate"},
                            {"exp_probs_b.bias", "feed_forward.expert_bias"},
                            {"ffn_gate_exps", "feed_forward.experts.gate_proj"},
                            {"ffn_gate_up_exps", "feed_forward.experts.gate_up_proj"},
                            {"ffn_up_exps", "feed_forward.experts.up_proj"},
                            {"ffn_down_exps", "feed_forward.experts.down_proj"}});

inline constexpr auto kLfm3Names =
    std::to_array<Renamed>({{"output_norm", "model.embedding_norm"},
                            {"attn_norm", "operator_norm"},
                            {"ffn_norm", "ffn_norm"},
                            {"shortconv", "conv"},
                            {"ffn_gate", "feed_forward.w1"},
                            {"ffn_up", "feed_forward.w3"},
                            {"ffn_down", "feed_forward.w2"},
                            {"attn_gate", "self_attn.g_proj"},
                            {"post_attention_norm", "post_operator_norm"},
                            {"post_ffw_norm", "post_ffn_norm"}});

inline constexpr auto kNemotronNames =
    std::to_array<Renamed>({{"token_embd", "model.embeddings"},
                            {"output_norm", "model.norm_f"},
                            {"attn_norm", "norm"},
                            {"attn_q", "mixer.q_proj"},
                            {"attn_k", "mixer.k_proj"},
                            {"attn_v", "mixer.v_proj"},
                            {"attn_output", "mixer.o_proj"},
                            {"ssm_in", "mixer.in_proj"},
                            {"ssm_conv1d", "mixer.conv1d"},
                            {"ssm_dt.bias", "mixer.dt_bias"},
                            {"ssm_a", "mixer.A_log"},
                            {"ssm_d", "mixer.D"},
                            {"ssm_norm", "mixer.norm"},
                            {"ssm_out", "mixer.out_proj"},
                            {"ffn_up", "mixer.up_proj"},
                            {"ffn_down", "mixer.down_proj"},
                            {"ffn_gate_inp", "mixer.gate"},
                            {"exp_probs_b.bias", "mixer.gate.e_score_correction_bias"},
                            {"ffn_latent_down", "mixer.fc1_latent_proj"},
                            {"ffn_latent_up", "mixer.fc2_latent_proj"},
                            {"ffn_up_exps", "mixer.experts.up_proj"},
                            {"ffn_down_exps", "mixer.experts.down_proj"},
                            {"ffn_up_shexp", "mixer.shared_experts.up_proj"},
                            {"ffn_down_shexp", "mixer.shared_experts.down_proj"}});

inline constexpr auto kGraniteNames =
    std::to_array<Renamed>({{"ssm_in", "mamba.in_proj"},
                            {"ssm_conv1d", "mamba.conv1d"},
                            {"ssm_dt.bias", "mamba.dt_bias"},
                            {"ssm_a", "mamba.A_log"},
                            {"ssm_d", "mamba.D"},
                            {"ssm_norm", "mamba.norm"},
                            {"ssm_out", "mamba.out_proj"},
                            {"ffn_gate", "shared_mlp.gate_proj"},
                            {"ffn_up", "shared_mlp.up_proj"},
                            {"ffn_down", "shared_mlp.output_linear"},
                            {"ffn_gate_inp", "block_sparse_moe.router"},
                            {"ffn_gate_exps", "block_sparse_moe.experts.gate_proj"},
                            {"ffn_gate_up_exps", "block_sparse_moe.experts.gate_up_proj"},
                            {"ffn_up_exps", "block_sparse_moe.experts.up_proj"},
                            {"ffn_down_exps", "block_sparse_moe.experts.down_proj"},
                            {"ffn_gate_shexp", "shared_mlp.gate_proj"},
                            {"ffn_up_shexp", "shared_mlp.up_proj"},
                            {"ffn_down_shexp", "shared_mlp.output_linear"}});

inline constexpr auto kModernBertNames =
    std::to_array<Renamed>({{"token_embd", "model.embeddings.tok_embeddings"},
                            {"token_embd_norm", "model.embeddings.norm"},
                            {"output_norm", "model.final_norm"},
                            {"attn_norm", "attn_norm"},
                            {"attn_qkv", "attn.Wqkv"},
                            {"attn_output", "attn.Wo"},
                            {"ffn_norm", "mlp_norm"},
                            {"ffn_up", "mlp.Wi"},
                            {"ffn_down", "mlp.Wo"},
                            {"cls.weight", "head.dense.weight"},
                            {"cls.bias", "head.dense.bias"},
                            {"cls.norm.weight", "head.norm.weight"},
                            {"cls.norm.bias", "head.norm.bias"},
                            {"cls.output.weight", "classifier.weight"},
                            {"cls.output.bias", "classifier.bias"}});

inline constexpr auto kNomicNames =
    std::to_array<Renamed>({{"token_embd", "model.embeddings.word_embeddings"},
                            {"token_types", "model.embeddings.token_type_embeddings"},
                            {"token_embd_norm", "model.emb_ln"},
                            {"blk", "model.encoder.layers"},
                            {"attn_qkv", "attn.Wqkv"},
                            {"attn_output", "attn.out_proj"},
                            {"attn_output_norm", "norm1"},
                            {"ffn_gate", "mlp.fc12"},
                            {"ffn_up", "mlp.fc11"},
                            {"ffn_down", "mlp.fc2"},
                            {"layer_output_norm", "norm2"}});

}  // namespace anybit::io
