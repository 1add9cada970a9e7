#include "llm/architectures/architectures.hpp"

#include "core/text.hpp"

namespace anybit::llm {
namespace {

const Architecture& find_architecture(const io::Json& config) {
  const std::vector<io::Json> classes = config["architectures"].items();
  const io::Json type = config["model_type"] || classes.empty() ? config["model_type"] : classes[0];
  for (const Architecture& architecture : kArchitectures) {
    if (!equal_ignoring_case(type.string(), architecture.model_type) &&
        !equal_ignoring_case(type.string(), architecture.class_name)) {
      continue;
    }
    // The same layers also come under a classifier's head, or with changes under another name.
    if (classes.empty() || equal_ignoring_case(classes[0].string(), architecture.class_name))
      return architecture;
    throw Unsupported(concat(config["architectures"].describe(),
                             ", but the supported architecture of this type is ",
                             architecture.class_name));
  }
  throw Unsupported(concat(
      type.describe(), ", but the supported architectures are: ", join(supported_architectures())));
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
  const io::Json& config = b.config();
  const Architecture& architecture = find_architecture(config);
  io::check_quantization_method(config);
  if (!config["is_causal"].boolean(true))
    throw Unsupported(concat(config["is_causal"].describe(), ", which is not supported"));
  for (const char* key :
       {"add_cross_attention", "use_bidirectional_attention", "attn_logit_softcapping",
        "final_logit_softcapping", "attention_chunk_size", "pruned_heads"}) {
    b.refuse_if_set(key);
  }
  b.info().architecture = architecture.model_type;
  architecture.build(b);
}

}  // namespace anybit::llm
