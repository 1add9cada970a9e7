#include "llm/architectures/architectures.hpp"

#include "core/text.hpp"

namespace anybit::llm {
namespace {

/// sentence-transformers' modules `Dense`, which take the pooled vector.
void add_dense_modules(ModelBuilder& b) {
  const std::vector<io::Json>& modules = b.weights().checkpoint().dense_modules();
  if (modules.empty()) return;
  b.after_pooling([&](ModelBuilder& own, ValueId x) {
    for (std::size_t i = 0; i < modules.size(); ++i) {
      const Config config(modules[i]);
      config.refuse_if_set("use_residual");
      x = own.linear(x, {.name = io::Checkpoint::dense_folder(i) + ".linear",
                         .outputs = config.size("out_features"),
                         .bias = config["bias"].boolean(true),
                         .stays_as_stored = true});
      const std::string name = config["activation_function"].string("Tanh");
      const std::string function = name.substr(name.rfind('.') + 1);
      if (function != "Tanh" && function != "Identity")
        throw Unsupported(concat(config["activation_function"].describe(),
                                 ", but only Tanh and Identity are supported"));
      if (function == "Tanh") x = own.add(ops::SoftCap{.cap = 1}, {x});
    }
    return x;
  });
}

}  // namespace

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

std::vector<std::string> supported_architectures() {
  std::vector<std::string> names;
  for (const Architecture& architecture : kArchitectures) {
    if (std::ranges::find(names, architecture.model_type) == names.end())
      names.emplace_back(architecture.model_type);
  }
  return names;
}

bool builds_mtp_layer(const io::Json& config) {
  constexpr std::array kThose{build_qwen3_next, build_qwen3_5,      build_qwen3_5_moe,
                              build_qwen4,      build_qwen4_moe,    build_deepseek_v3,
                              build_glm4_moe,   build_glm4_moe_lite};
  return std::ranges::count(kThose, find_architecture(config).build) != 0;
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
  for (const char* key : {"add_cross_attention", "attention_chunk_size", "pruned_heads"})
    config.refuse_if_set(key);
  const std::string_view type = architecture.model_type;
  if (type != "gemma2") config.refuse_if_set("attn_logit_softcapping");
  if (!type.starts_with("gemma")) config.refuse_if_set("use_bidirectional_attention");
  if (!type.starts_with("gemma") && !type.starts_with("muse"))
    config.refuse_if_set("final_logit_softcapping");
  b.info().architecture = type;
  architecture.build(b);
  if (b.info().task == Task::embedding) add_dense_modules(b);
  if (config["is_causal"].boolean(!b.info().is_encoder) == b.info().is_encoder)
    throw Unsupported(concat(config["is_causal"].describe(), ", which is not supported"));
}

}  // namespace anybit::llm
