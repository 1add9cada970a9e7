#include "anybit/llm/quantize.hpp"

#include "anybit/backends/platform.hpp"
#include "core/elements.hpp"
#include "core/text.hpp"
#include "io/new_folder.hpp"
#include "llm/architectures/architectures.hpp"
#include "llm/quantization.hpp"

namespace anybit::llm {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kWeight = ".weight";

constexpr const char* kTemplates = "additional_chat_templates";

/// What goes along, besides those templates. Code, other weights and the model card do not.
constexpr std::array kCompanions{"generation_config.json",
                                 "tokenizer.json",
                                 "tokenizer_config.json",
                                 "special_tokens_map.json",
                                 "added_tokens.json",
                                 "chat_template.jinja",
                                 "tokenizer.model",
                                 "vocab.json",
                                 "merges.txt",
                                 "LICENSE",
                                 "LICENSE.txt",
                                 "LICENSE.md",
                                 "NOTICE",
                                 "USE_POLICY.md"};

io::LayerFormat format_for(const QuantizeOptions& options) {
  constexpr std::array kInBitsandbytes{Quantization::nf4, Quantization::fp4, Quantization::int8};
  parse_choice<Quantization>("quant", to_string(options.quantization), kInBitsandbytes);
  return layer_format(options.quantization, options.double_quant);
}

std::string layer_of(const std::string& weight) {
  return weight.substr(0, weight.size() - kWeight.size());
}

/// As [outputs, inputs].
TensorType matrix_type(const SurveyedTensor& tensor) {
  const auto& [dtype, shape] = tensor.type;
  return {dtype, tensor.role == Role::transposed_linear ? Shape{shape[1], shape[0]} : shape};
}

std::vector<Tensor> quantize(const std::string& name, const Tensor& weight,
                             const io::LayerFormat& format) {
  const auto run = [&](const ops::Op& op, const std::vector<Tensor>& inputs) {
    std::vector<Tensor> outputs = host_registry().run(op, inputs);
    for (const float absmax : outputs[1].span<float>()) {  // Each quantizer gives those second.
      if (!std::isfinite(absmax))
        throw FormatError(concat("tensor ", name, " holds a NaN or an infinity"));
    }
    return outputs;
  };
  return quantize_matrix(format, weight, run, [](const Tensor& code) { return code; });
}

void write_durably(const fs::path& path, std::span<const std::byte> bytes) {
  NewFile file(path, NewFile::Access::usual);
  file.append(bytes);
  file.commit(NewFile::Flush::durable);
}

void copy_companions(const fs::path& from, const fs::path& to) {
  std::vector<fs::path> names(kCompanions.begin(), kCompanions.end());
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(from / kTemplates, ignored)) {
    if (entry.path().extension() == ".jinja") names.push_back(kTemplates / entry.path().filename());
  }
  for (const fs::path& name : names) {
    if (!fs::exists(from / name, ignored)) continue;
    fs::create_directories((to / name).parent_path(), ignored);
    const MappedFile file(from / name);
    // transformers cannot read a file that starts with a byte-order mark.
    const std::string_view text(reinterpret_cast<const char*>(file.bytes().data()),
                                file.bytes().size());
    write_durably(to / name, file.bytes().subspan(text.starts_with("\xEF\xBB\xBF") ? 3 : 0));
  }
}

}  // namespace

void quantize_checkpoint(const fs::path& folder, const fs::path& out,
                         const QuantizeOptions& options) {
  const io::LayerFormat format = format_for(options);
  check_config(folder);
  const io::Checkpoint checkpoint(folder);
  if (const io::Method method = io::quantization_method(checkpoint); method != io::Method::none) {
    throw Unsupported(concat(folder.string(),
                             method == io::Method::gguf ? " is GGUF" : " is already quantized",
                             "; it runs as it is, and another "
                             "format has to be made from the original"));
  }
  Survey survey;
  ModelBuilder builder({checkpoint, nullptr, &survey}, host_registry(), {Quantization::none});
  build_architecture(builder);
  if (builder.info().task != Task::generation)
    throw Unsupported(
        concat(folder.string(), " generates no text; such a model is quantized as it loads"));
  if (builder.info().has_experts || checkpoint.config()["text_config"]) {
    throw Unsupported(concat(folder.string(),
                             builder.info().has_experts
                                 ? " has experts, for which bitsandbytes' format has no place"
                                 : " is multimodal, and anybit would keep only its text model",
                             "; run it as it is, which quantizes it while it loads"));
  }
  builder.weights().note_unused(options.note);

  io::SafetensorsWriter::Types types;
  std::size_t total = 0;
  DType compute = DType::f32;
  for (const auto& [name, tensor] : survey) {
    total += tensor.type.bytes();
    if (tensor.role == Role::plain) {
      types[name] = tensor.type;
    } else {
      format.declare(types, layer_of(name), matrix_type(tensor));
      compute = tensor.type.dtype;
    }
  }

  io::NewFolder target(out);
  io::SafetensorsWriter file(target.partial() / "model.safetensors", types);
  std::size_t done = 0;
  for (const auto& [name, tensor] : survey) {
    Tensor data = checkpoint.weights(builder.weights().stored_name(name), tensor.type.shape);
    if (tensor.role == Role::transposed_linear)
      data = host_registry().run(ops::Transpose{}, {&data, 1})[0];
    if (tensor.role == Role::plain) {
      file.write(name, data);
    } else {
      format.write(file, layer_of(name), data.type(), quantize(name, data, format));
    }
    if (options.progress) options.progress(done += tensor.type.bytes(), total);
  }
  file.commit();
  copy_companions(folder, target.partial());
  // Last, so that a folder which a crash leaves behind is either no checkpoint or a whole one.
  const std::string changes = concat(R"({"transformers_weights": null, "quantization_config": )",
                                     format.quantization_config(compute), "}");
  write_durably(target.partial() / "config.json", bytes_of(checkpoint.config().patched(changes)));
  target.commit("config.json");
}

}  // namespace anybit::llm
