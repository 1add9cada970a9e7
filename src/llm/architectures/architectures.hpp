// An architecture is one function that writes a checkpoint's forward pass as a graph.
#pragma once

#include <array>
#include <string_view>

#include "llm/model_builder.hpp"

namespace anybit::llm {

void build_llama(ModelBuilder& b);
void build_gpt2(ModelBuilder& b);

struct Architecture {
  /// `model_type` and `architectures` in config.json.
  std::string_view model_type;
  std::string_view class_name;
  void (*build)(ModelBuilder&);
};

inline constexpr std::array kArchitectures{
    Architecture{"llama", "LlamaForCausalLM", build_llama},
    Architecture{"gpt2", "GPT2LMHeadModel", build_gpt2},
};

}  // namespace anybit::llm
