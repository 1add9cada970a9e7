// An adapter as llama.cpp's converter writes it. Each matrix W has `W.lora_a` and `W.lora_b`, whose
// product has its rows and columns where a model's file has those of W.
#include "backends/reference/kernels.hpp"
#include "core/elements.hpp"
#include "io/adapter_tensors.hpp"
#include "io/gguf/architectures.hpp"
#include "io/gguf/writer.hpp"

namespace anybit::io {
namespace {

/// In f32, with the order of transformers. It may have any type, and Q8_0 is common.
Tensor factor_of(const GgufPlace& place, bool transposed) {
  const Shape flat{place.shape.rows(), place.shape.columns()};
  const QuantizedLayer layer =
      place.rows(flat, place.stored_row ? place.stored_row : RowOrder(std::identity()));
  const MatrixInputs<Tensor> m = layer.read();
  const reference::StoredWeights weights(
      layer.format, flat[1],
      {m.codes, m.scales, m.nested_scales, m.nested_code, m.nested_offset, m.offsets});
  const Tensor out = Tensor::empty(DType::f32, transposed ? Shape{flat[1], flat[0]} : place.shape);
  for (std::int64_t row = 0; row < flat[0]; ++row) {
    for (std::int64_t i = 0; i < flat[1]; ++i) {
      const std::int64_t column = place.inputs.defined() ? place.inputs.data<std::int32_t>()[i] : i;
      store(out, transposed ? column * flat[0] + row : row * flat[1] + column, weights(row, i));
    }
  }
  return out;
}

Json of_text_model(const Json& config) {
  return config["text_config"] ? config["text_config"] : config;
}

const GgufArchitecture& written_for(const Json& config) {
  const std::string type = config["model_type"].string("");
  if (const GgufArchitecture* found = gguf_architecture_for(type)) return *found;
  throw Unsupported(
      concat("an adapter for ", type, " cannot be written as GGUF; write PEFT's folder"));
}

void check_keys(const GgufFile& file, const GgufArchitecture& architecture, const Json& config) {
  const Json& metadata = file.metadata();
  if (const Json kind = metadata["general.type"]; kind.string("model") != "adapter")
    throw FormatError(concat(file.source(), " is a model, and no adapter"));
  metadata["adapter.type"].refuse_unless_one_of({"lora"});
  metadata["adapter.alora.invocation_tokens"].refuse_if_set();
  const std::string type = config["model_type"].string("");
  if (const GgufArchitecture* own = gguf_architecture_for(type);
      own == nullptr || own->model_type != architecture.model_type) {
    throw FormatError(concat(metadata["general.architecture"].describe(), ", but the model is ",
                             io::quoted(type), "; is the adapter for another model?"));
  }
}

}  // namespace

AdapterTensors read_gguf_adapter(const std::filesystem::path& path, const Json& model_config) {
  const auto file = std::make_shared<const GgufFile>(path);
  const GgufArchitecture& architecture = find_gguf_architecture(*file);
  const Json config = of_text_model(model_config);
  check_keys(*file, architecture, config);

  AdapterTensors adapter{file};
  // Both by the name of their matrix.
  GgufPlaces first, second;
  for (const auto& [name, entry] : file->entries()) {
    const bool is_first = name.ends_with(".weight.lora_a");
    if (entry.shape.rank() < 2 || (!is_first && !name.ends_with(".weight.lora_b"))) {
      adapter.tensors["." + name] = {name, entry.shape};  // No model asks for that.
      continue;
    }
    (is_first ? first : second)[architecture.renamed(name.substr(0, name.rfind('.')))] = {
        file, name, entry.shape};
  }
  if (architecture.reorder != nullptr) architecture.reorder(config, second);

  const auto add = [&](const std::string& matrix, const GgufPlace& place, char which) {
    const bool is_table = place.name.starts_with("token_embd.");
    const bool transposed = is_table && which == 'A';
    const std::string name =
        concat(matrix.substr(0, matrix.rfind('.')), ".lora_",
               is_table ? concat("embedding_", which) : concat(which, ".weight"));
    const Shape shape = transposed ? Shape{place.shape.columns(), place.shape.rows()} : place.shape;
    adapter.tensors[name] = {place.name, shape, [=] { return factor_of(place, transposed); }};
  };
  for (auto& [matrix, place] : second) {
    if (first.contains(matrix)) first[matrix].inputs = place.inputs;
    place.inputs = {};
    add(matrix, place, 'B');
  }
  for (const auto& [matrix, place] : first) add(matrix, place, 'A');

  JsonMembers settings;
  // With an alpha of 0, llama.cpp scales by 1.
  if (const double alpha = file->metadata()["adapter.lora.alpha"].number(0); alpha != 0)
    settings.set("lora_alpha", alpha);
  adapter.config = Json::parse(bytes_of(settings.text()), file->source());
  return adapter;
}

std::string gguf_name_for_adapter(const Json& model_config) {
  return std::string(written_for(of_text_model(model_config)).name);
}

void write_gguf_adapter(const std::filesystem::path& path, const Json& model_config,
                        const LoraMatrices& matrices, double alpha) {
  const Json config = of_text_model(model_config);
  const GgufArchitecture& architecture = written_for(config);
  const auto weight_of = [](const std::string& module) {
    return text_model_name(module + ".weight");
  };
  GgufPlaces places;
  for (const auto& [module, both] : matrices) places[weight_of(module)].shape = both[1].shape();
  if (architecture.reorder != nullptr) architecture.reorder(config, places);

  std::map<std::string, Tensor> tensors;
  for (const auto& [module, both] : matrices) {
    const GgufPlace& place = places.at(weight_of(module));
    const std::string name = architecture.name_in_gguf(weight_of(module));
    const Tensor& a = tensors[name + ".lora_a"] = both[0].clone();
    const Tensor& b = tensors[name + ".lora_b"] = both[1].clone();
    if (place.inputs.defined()) reference::run(ops::GatherColumns{}, {both[0], place.inputs}, a);
    for (std::int64_t row = 0; place.stored_row && row < b.shape()[0]; ++row)
      copy(both[1].slice(row, 1), b.slice(place.stored_row(row), 1));
  }
  GgufWriter::Entries entries;
  for (const auto& [name, tensor] : tensors) entries[name] = {&gguf_type("F32"), tensor.shape()};
  const std::string keys = JsonMembers()
                               .set("general.architecture", '"', architecture.name, '"')
                               .set("general.type", R"("adapter")")
                               .set("adapter.type", R"("lora")")
                               .set("adapter.lora.alpha", std::scientific, alpha)
                               .text();
  GgufWriter file(path, {&keys, 1}, entries);
  for (const auto& [name, tensor] : tensors) file.write(name, tensor);
  file.commit();
}

}  // namespace anybit::io
