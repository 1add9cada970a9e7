#include "llm/architectures/architectures.hpp"

#include "core/text.hpp"

namespace anybit::llm {
namespace {

const Architecture& find_architecture(const io::Json& config) {
  const std::vector<io::Json> classes = config["architectures"].items();
  const io::Json type = config["model_type"] || classes.empty() ? config["model_type"] : classes[0];
  // Training with FSDP puts that before the class's name.
  const auto names = [](const io::Json& value, std::string_view name) {
    return equal_ignoring_case(value.string(), name) ||
           equal_ignoring_case(value.string(), concat("FSDP", name));
  };
  constexpr const char* kAdvice = "; run this model with transformers";
  std::vector<std::string_view> of_this_type;
  for (const Architecture& architecture : kArchitectures) {
    if (!names(type, architecture.model_type) && !names(type, architecture.class_name)) continue;
    // The same layers also come under other heads, or with changes under another name.
    if (classes.empty() || names(classes[0], architecture.class_name)) return architecture;
    of_this_type.push_back(architecture.class_name);
  }
  if (!of_this_type.empty()) {
    throw Unsupported(concat(config["architectures"].describe(), ", but the supported architecture",
                             of_this_type.size() > 1 ? "s of this type are " : " of this type is ",
                             join(of_this_type), kAdvice));
  }
  throw Unsupported(concat(type.describe(), ", but the supported architectures are: ",
                           join(supported_architectures()), kAdvice));
}

}  // namespace

std::vector<std::string> supported_architectures() {
  std::vector<std::string> names;
  for (const Architecture& architecture : kArchitectures) {
    if (std::ranges::find(names, architecture.model_type) == names.end())
      names.emplace_back(architecture.model_type);
  }
  return names;
}

void build_architecture(ModelBuilder& b) {
  const Architecture& architecture = find_architecture(b.whole_config());
  if (architecture.multimodal) b.take_text_model();
  const Config& config = b.config();
  // A decoder is an embedder if sentence-transformers, or the GGUF file, says how to pool it.
  std::error_code ignored;
  const bool pooled =
      config["pooling_type"] ||
      std::filesystem::exists(b.weights().checkpoint().path() / "1_Pooling/config.json", ignored);
  if (architecture.task != Task::generation) {
    b.set_task(architecture.task);
  } else if (pooled) {
    b.set_task(Task::embedding);
  }
  const bool is_encoder =
      architecture.build == build_bert || architecture.build == build_xlm_roberta;
  if (config["is_causal"].boolean(!is_encoder) == is_encoder)
    throw Unsupported(concat(config["is_causal"].describe(), ", which is not supported"));
  for (const char* key :
       {"add_cross_attention", "attn_logit_softcapping", "attention_chunk_size", "pruned_heads"})
    config.refuse_if_set(key);
  if (!architecture.model_type.starts_with("gemma")) {
    config.refuse_if_set("use_bidirectional_attention");
    config.refuse_if_set("final_logit_softcapping");
  }
  b.info().architecture = architecture.model_type;
  architecture.build(b);
}

}  // namespace anybit::llm
