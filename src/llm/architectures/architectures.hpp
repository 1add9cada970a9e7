// An architecture is one function that writes a checkpoint's forward pass as a graph.
#pragma once

#include <array>
#include <string_view>

#include "llm/model_builder.hpp"

namespace anybit::llm {

void build_llama(ModelBuilder& b);
void build_mistral(ModelBuilder& b);
void build_mixtral(ModelBuilder& b);
void build_ministral3(ModelBuilder& b);
void build_mistral3(ModelBuilder& b);
void build_qwen2(ModelBuilder& b);
void build_qwen3(ModelBuilder& b);
void build_qwen3_moe(ModelBuilder& b);
void build_qwen3_5(ModelBuilder& b);
void build_qwen3_5_moe(ModelBuilder& b);
void build_qwen4(ModelBuilder& b);
void build_qwen4_moe(ModelBuilder& b);
void build_qwen3_next(ModelBuilder& b);
void build_gemma2(ModelBuilder& b);
void build_gemma3(ModelBuilder& b);
void build_gemma4(ModelBuilder& b);
void build_gemma4_unified(ModelBuilder& b);
void build_muse_glimmer(ModelBuilder& b);
void build_lfm2(ModelBuilder& b);
void build_lfm2_moe(ModelBuilder& b);
void build_lfm3(ModelBuilder& b);
void build_nemotron_h(ModelBuilder& b);
void build_granite_hybrid(ModelBuilder& b);
void build_deepseek_v3(ModelBuilder& b);
void build_glm4_moe(ModelBuilder& b);
void build_glm4_moe_lite(ModelBuilder& b);
void build_gpt_oss(ModelBuilder& b);
void build_phi3(ModelBuilder& b);
void build_smollm3(ModelBuilder& b);
void build_gpt2(ModelBuilder& b);
void build_bert(ModelBuilder& b);
void build_xlm_roberta(ModelBuilder& b);
void build_mpnet(ModelBuilder& b);
void build_modern_bert(ModelBuilder& b);
void build_nomic_bert(ModelBuilder& b);
void build_idefics3(ModelBuilder& b);
void build_qwen3_vl(ModelBuilder& b);
void build_qwen3_vl_moe(ModelBuilder& b);
void build_whisper(ModelBuilder& b);

/// Each writes a tower's graph, whose output is the rows, and fills in `ModelInfo::tower`.
void build_idefics3_tower(ModelBuilder& b);
void build_qwen_tower(ModelBuilder& b);
void build_gemma3_tower(ModelBuilder& b);
void build_gemma4_tower(ModelBuilder& b);
void build_gemma4_unified_tower(ModelBuilder& b);
void build_mistral3_tower(ModelBuilder& b);
void build_whisper_tower(ModelBuilder& b);

struct Architecture {
  /// `model_type` and `architectures` in config.json.
  std::string_view model_type;
  std::string_view class_name;
  void (*build)(ModelBuilder&);
  /// `build` is for the text model in it.
  bool multimodal = false;
  Task task = Task::generation;
  void (*build_tower)(ModelBuilder&) = nullptr;
};

/// One that takes pictures.
constexpr Architecture with_tower(std::string_view model_type, std::string_view class_name,
                                  void (*build)(ModelBuilder&),
                                  void (*build_tower)(ModelBuilder&)) {
  return {model_type, class_name, build, true, Task::generation, build_tower};
}

inline constexpr std::array kArchitectures{
    Architecture{"llama", "LlamaForCausalLM", build_llama},
    Architecture{"mistral", "MistralForCausalLM", build_mistral},
    Architecture{"qwen2", "Qwen2ForCausalLM", build_qwen2},
    Architecture{"qwen3", "Qwen3ForCausalLM", build_qwen3},
    Architecture{"gpt2", "GPT2LMHeadModel", build_gpt2},
    Architecture{"qwen3_moe", "Qwen3MoeForCausalLM", build_qwen3_moe},
    Architecture{"qwen3_5_text", "Qwen3_5ForCausalLM", build_qwen3_5},
    with_tower("qwen3_5", "Qwen3_5ForConditionalGeneration", build_qwen3_5, build_qwen_tower),
    Architecture{"qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", build_qwen3_5_moe},
    with_tower("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", build_qwen3_5_moe,
               build_qwen_tower),
    Architecture{"gemma3_text", "Gemma3ForCausalLM", build_gemma3},
    with_tower("gemma3", "Gemma3ForConditionalGeneration", build_gemma3, build_gemma3_tower),
    Architecture{"gemma4_text", "Gemma4ForCausalLM", build_gemma4},
    with_tower("gemma4", "Gemma4ForConditionalGeneration", build_gemma4, build_gemma4_tower),
    Architecture{"gpt_oss", "GptOssForCausalLM", build_gpt_oss},
    Architecture{"phi3", "Phi3ForCausalLM", build_phi3},
    Architecture{"smollm3", "SmolLM3ForCausalLM", build_smollm3},
    Architecture{"mixtral", "MixtralForCausalLM", build_mixtral},
    Architecture{"ministral3", "Ministral3ForCausalLM", build_ministral3},
    with_tower("mistral3", "Mistral3ForConditionalGeneration", build_mistral3,
               build_mistral3_tower),
    Architecture{"qwen3_next", "Qwen3NextForCausalLM", build_qwen3_next},
    Architecture{"qwen4_text", "Qwen4ForCausalLM", build_qwen4},
    with_tower("qwen4", "Qwen4ForConditionalGeneration", build_qwen4, build_qwen_tower),
    Architecture{"qwen4_moe_text", "Qwen4MoeForCausalLM", build_qwen4_moe},
    with_tower("qwen4_moe", "Qwen4MoeForConditionalGeneration", build_qwen4_moe, build_qwen_tower),
    Architecture{"qwen4_exp_text", "Qwen4ExpForCausalLM", build_qwen4_moe},
    with_tower("qwen4_exp", "Qwen4ExpForConditionalGeneration", build_qwen4_moe, build_qwen_tower),
    Architecture{"gemma2", "Gemma2ForCausalLM", build_gemma2},
    Architecture{"gemma4_unified_text", "Gemma4UnifiedForCausalLM", build_gemma4_unified},
    with_tower("gemma4_unified", "Gemma4UnifiedForConditionalGeneration", build_gemma4_unified,
               build_gemma4_unified_tower),
    Architecture{"muse_glimmer", "MuseGlimmerForConditionalGeneration", build_muse_glimmer, true},
    Architecture{"muse_glimmer_text", "MuseGlimmerTextModel", build_muse_glimmer},
    Architecture{"lfm2", "Lfm2ForCausalLM", build_lfm2},
    Architecture{"lfm2_moe", "Lfm2MoeForCausalLM", build_lfm2_moe},
    Architecture{"lfm3", "Lfm3ForCausalLM", build_lfm3},
    Architecture{"nemotron_h", "NemotronHForCausalLM", build_nemotron_h},
    Architecture{"granitemoehybrid", "GraniteMoeHybridForCausalLM", build_granite_hybrid},
    Architecture{"deepseek_v3", "DeepseekV3ForCausalLM", build_deepseek_v3},
    Architecture{"glm4_moe", "Glm4MoeForCausalLM", build_glm4_moe},
    Architecture{"glm4_moe_lite", "Glm4MoeLiteForCausalLM", build_glm4_moe_lite},
    with_tower("idefics3", "Idefics3ForConditionalGeneration", build_idefics3,
               build_idefics3_tower),
    with_tower("smolvlm", "SmolVLMForConditionalGeneration", build_idefics3, build_idefics3_tower),
    with_tower("qwen3_vl", "Qwen3VLForConditionalGeneration", build_qwen3_vl, build_qwen_tower),
    with_tower("qwen3_vl_moe", "Qwen3VLMoeForConditionalGeneration", build_qwen3_vl_moe,
               build_qwen_tower),
    Architecture{"whisper", "WhisperForConditionalGeneration", build_whisper, false,
                 Task::generation, build_whisper_tower},
    Architecture{"qwen3", "Qwen3Model", build_qwen3, false, Task::embedding},
    Architecture{"qwen3", "Qwen3ForSequenceClassification", build_qwen3, false,
                 Task::classification},
    Architecture{"bert", "BertModel", build_bert, false, Task::embedding},
    Architecture{"bert", "BertForMaskedLM", build_bert, false, Task::embedding},
    Architecture{"bert", "BertForSequenceClassification", build_bert, false, Task::classification},
    Architecture{"xlm-roberta", "XLMRobertaModel", build_xlm_roberta, false, Task::embedding},
    Architecture{"xlm-roberta", "XLMRobertaForMaskedLM", build_xlm_roberta, false, Task::embedding},
    Architecture{"xlm-roberta", "XLMRobertaForSequenceClassification", build_xlm_roberta, false,
                 Task::classification},
    Architecture{"gemma3_text", "Gemma3TextModel", build_gemma3, false, Task::embedding},
    Architecture{"mpnet", "MPNetModel", build_mpnet, false, Task::embedding},
    Architecture{"mpnet", "MPNetForMaskedLM", build_mpnet, false, Task::embedding},
    Architecture{"mpnet", "MPNetForSequenceClassification", build_mpnet, false,
                 Task::classification},
    Architecture{"modernbert", "ModernBertModel", build_modern_bert, false, Task::embedding},
    Architecture{"modernbert", "ModernBertForMaskedLM", build_modern_bert, false, Task::embedding},
    Architecture{"modernbert", "ModernBertForSequenceClassification", build_modern_bert, false,
                 Task::classification},
    Architecture{"nomic_bert", "NomicBertModel", build_nomic_bert, false, Task::embedding},
};

/// The one that the config names. Both throw Unsupported.
const Architecture& find_architecture(const io::Json& config);
void build_architecture(ModelBuilder& b);

/// Whether its function can also build an MTP layer. Throws Unsupported.
bool builds_mtp_layer(const io::Json& config);

/// `Model::load` with an architecture that need not be in the table.
using Build = FunctionRef<void(ModelBuilder&)>;
std::shared_ptr<const Model> load_with(Build build, const std::filesystem::path& folder,
                                       const ModelOptions& options = {});

}  // namespace anybit::llm
