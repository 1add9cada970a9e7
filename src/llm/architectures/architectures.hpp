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
void build_gpt2(ModelBuilder& b);

struct Architecture {
  /// `model_type` and `architectures` in config.json.
  std::string_view model_type;
  std::string_view class_name;
  void (*build)(ModelBuilder&);
};

inline constexpr std::array kArchitectures{
    Architecture{"llama", "LlamaForCausalLM", build_llama},
    Architecture{"mistral", "MistralForCausalLM", build_mistral},
    Architecture{"qwen2", "Qwen2ForCausalLM", build_qwen2},
    Architecture{"qwen3", "Qwen3ForCausalLM", build_qwen3},
    Architecture{"gpt2", "GPT2LMHeadModel", build_gpt2},
};

/// Builds the one that the config names. Throws Unsupported.
void build_architecture(ModelBuilder& b);

}  // namespace anybit::llm
