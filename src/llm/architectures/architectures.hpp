// An architecture is one function that writes a checkpoint's forward pass as a graph.
#pragma once

#include <array>
#include <string_view>

#include "llm/model_builder.hpp"

namespace anybit::llm {

void build_llama(ModelBuilder& b);
void build_mistral(ModelBuilder& b);
void build_qwen2(ModelBuilder& b);
void build_qwen3(ModelBuilder& b);
void build_qwen3_moe(ModelBuilder& b);
void build_gemma3(ModelBuilder& b);
void build_gemma4(ModelBuilder& b);
void build_gpt_oss(ModelBuilder& b);
void build_phi3(ModelBuilder& b);
void build_smollm3(ModelBuilder& b);
void build_gpt2(ModelBuilder& b);

struct Architecture {
  /// `model_type` and `architectures` in config.json.
  std::string_view model_type;
  std::string_view class_name;
  void (*build)(ModelBuilder&);
  /// `build` is for the text model in it.
  bool multimodal = false;
};

inline constexpr std::array kArchitectures{
    Architecture{"llama", "LlamaForCausalLM", build_llama},
    Architecture{"mistral", "MistralForCausalLM", build_mistral},
    Architecture{"qwen2", "Qwen2ForCausalLM", build_qwen2},
    Architecture{"qwen3", "Qwen3ForCausalLM", build_qwen3},
    Architecture{"gpt2", "GPT2LMHeadModel", build_gpt2},
    Architecture{"qwen3_moe", "Qwen3MoeForCausalLM", build_qwen3_moe},
    Architecture{"gemma3_text", "Gemma3ForCausalLM", build_gemma3},
    Architecture{"gemma3", "Gemma3ForConditionalGeneration", build_gemma3, true},
    Architecture{"gemma4_text", "Gemma4ForCausalLM", build_gemma4},
    Architecture{"gemma4", "Gemma4ForConditionalGeneration", build_gemma4, true},
    Architecture{"gpt_oss", "GptOssForCausalLM", build_gpt_oss},
    Architecture{"phi3", "Phi3ForCausalLM", build_phi3},
    Architecture{"smollm3", "SmolLM3ForCausalLM", build_smollm3},
};

/// Builds the one that the config names. Throws Unsupported.
void build_architecture(ModelBuilder& b);

}  // namespace anybit::llm
