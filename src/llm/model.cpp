#include "anybit/llm/model.hpp"

#include <algorithm>

#include "anybit/core/memory.hpp"
#include "core/text.hpp"
#include "llm/architectures/architectures.hpp"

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
  throw Unsupported(concat(type.describe(),
                           ", but the supported architectures are: ", supported_architectures()));
}

Tokens read_end_tokens(const io::Checkpoint& checkpoint) {
  Tokens tokens;
  for (const io::Json* config : {&checkpoint.config(), &checkpoint.generation_config()}) {
    for (const io::Json& id : (*config)["eos_token_id"].items()) {
      const auto token = static_cast<std::int32_t>(id.integer(INT32_MIN, INT32_MAX));
      if (std::find(tokens.begin(), tokens.end(), token) == tokens.end()) tokens.push_back(token);
    }
  }
  return tokens;
}

}  // namespace

std::string supported_architectures() {
  std::vector<std::string_view> names;
  names.reserve(kArchitectures.size());
  for (const Architecture& architecture : kArchitectures) names.push_back(architecture.model_type);
  return join(names);
}

std::string_view to_string(Quantization quantization) {
  constexpr std::array kNames{"none", "nf4", "fp4", "int8"};
  return kNames.at(static_cast<std::size_t>(quantization));
}

Quantization parse_quantization(std::string_view name) {
  return parse_choice(
      "quant", name,
      {Quantization::nf4, Quantization::fp4, Quantization::int8, Quantization::none});
}

std::shared_ptr<const Model> Model::load(const std::filesystem::path& folder,
                                         const ModelOptions& options) {
  const Registry& registry = options.registry != nullptr ? *options.registry : default_registry();
  const io::Checkpoint checkpoint(folder);
  const Architecture& architecture = find_architecture(checkpoint.config());
  if (const io::Json stored = checkpoint.config()["quantization_config"]) {
    throw Unsupported(
        concat(stored["quant_method"].describe(),
               ", but checkpoints that are already quantized are not supported; use the original"));
  }

  // The graph only points into the mapped files, so every shape is checked before any weight is
  // read.
  ModelBuilder builder(checkpoint, registry, options);
  architecture.build(builder);
  builder.info().architecture = architecture.model_type;
  builder.info().end_tokens = read_end_tokens(checkpoint);
  auto plan = std::make_shared<const Plan>(builder.take_graph(), registry, options.progress);
  clear_cache();  // Nothing after loading asks for buffers of these sizes.
  return std::make_shared<const Model>(std::move(builder.info()), std::move(plan));
}

}  // namespace anybit::llm
