// Each function is a `GgufArchitecture::configure`.
#pragma once

#include "io/gguf/config.hpp"

namespace anybit::io {

void configure_window(GgufConfig& c);
void configure_llama(GgufConfig& c);
void configure_smollm3(GgufConfig& c);
void configure_qwen3(GgufConfig& c);
void configure_qwen3_moe(GgufConfig& c);
void configure_gpt_oss(GgufConfig& c);
void configure_gemma3(GgufConfig& c);
void configure_gemma4(GgufConfig& c);
void configure_gemma4_assistant(GgufConfig& c);
void configure_eagle3(GgufConfig& c);
void configure_gemma2(GgufConfig& c);
void configure_embedding_gemma(GgufConfig& c);
void configure_muse_glimmer(GgufConfig& c);
void configure_mistral3(GgufConfig& c);
void configure_deepseek(GgufConfig& c);
void configure_glm4_moe(GgufConfig& c);
void configure_qwen35(GgufConfig& c);
void configure_qwen35_moe(GgufConfig& c);
void configure_qwen4(GgufConfig& c);
void configure_lfm2(GgufConfig& c);
void configure_lfm2_moe(GgufConfig& c);
void configure_lfm3(GgufConfig& c);
void configure_nemotron_h(GgufConfig& c);
void configure_granite(GgufConfig& c);
void configure_bert(GgufConfig& c);
void configure_modern_bert(GgufConfig& c);
void configure_nomic_bert(GgufConfig& c);

}  // namespace anybit::io
