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
  for (const Architecture& architecture : kArchitectures) {
    if (!names(type, architecture.model_type) && !names(type, architecture.class_name)) continue;
    // The same layers also come under a classifier's head, or with changes under another name.
    if (classes.empty() || names(classes[0], architecture.class_name)) return architecture;
    throw Unsupported(concat(config["architectures"].describe(),
                             ", but the supported architecture of this type is ",
                             architecture.class_name, kAdvice));
  }
  throw Unsupported(concat(type.describe(), ", but the supported architectures are: ",
                           join(supported_architectures()), kAdvice));
}

}  // namespace

std::vector<std::string> supported_architectures() {
  std::vector<std::string> names;
  names.reserve(kArchitectures.size());
  for (const Architecture& architecture : kArchitectures)
    names.emplace_back(architecture.model_type);
  return names;
}

void build_architecture(ModelBuilder& b) {
  const Architecture& architecture = find_architecture(b.whole_config());
  if (architecture.multimodal) b.take_text_model();
  const Config& config = b.config();
  if (!config["is_causal"].boolean(true))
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
