// Checkpoints as transformers saves them with bitsandbytes.
#include "core/elements.hpp"
#include "core/text.hpp"
#include "io/gguf/architectures.hpp"
#include "io/new_folder.hpp"
#include "llm/quantization.hpp"
#include "quantize/calibration.hpp"
#include "quantize/outputs.hpp"
#include "quantize/rounding.hpp"

namespace anybit::quantizer {
namespace {

namespace fs = std::filesystem;
using llm::Quantization;
using llm::Role;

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

io::LayerFormat format_for(const llm::QuantizeOptions& options) {
  constexpr std::array kInBitsandbytes{Quantization::nf4, Quantization::fp4, Quantization::int8};
  parse_choice<Quantization>("quant", to_string(options.quantization), kInBitsandbytes);
  if (options.quantization == Quantization::int8 && !options.calibration.empty())
    throw InvalidArgument("tuning is for 4 bits; int8 loses next to nothing without it");
  return llm::layer_format(options.quantization, options.double_quant);
}

/// Saves its codes and scales. A scale may be negative, which mirrors the codebook.
Tensor tune_matrix(const std::string& name, const Tensor& weight, Inputs& inputs,
                   const io::LayerFormat& format, const WorkFolder& work) {
  constexpr std::int64_t kBlock = io::LayerFormat::kBlocksize;
  const Tensor pairs = Tensor::empty(DType::u8, {weight.size() / 2});
  const Tensor scales = Tensor::empty(DType::f32, {weight.size() / kBlock});
  const WeightFormat plain = format_of(format.type.value_or(Quant4::nf4), kBlock, false);
  const Inputs::Result result =
      inputs.round(weight, {{plain}, {groups_of(plain)}}, [&](const Rounded& rows) {
        const std::int64_t first = rows.first * weight.shape()[1];
        const std::uint8_t* codes = rows.stored.codes.data<std::uint8_t>();
        for (std::uint8_t& pair :
             pairs.slice(first / 2, rows.weights.size() / 2).span<std::uint8_t>()) {
          pair = static_cast<std::uint8_t>(codes[0] << 4 | codes[1]);
          codes += 2;
        }
        copy(rows.stored.scales, scales.slice(first / kBlock, rows.stored.scales.size()));
      });
  work.save(name, {{"codes", pairs}, {"scales", scales}});
  return result.weights;
}

/// The same tensors as `nearest_codes` gives.
std::vector<Tensor> tuned_codes(const std::string& name, const io::LayerFormat& format,
                                const WorkFolder& work) {
  const std::vector<Tensor> stored{work.tensor(name, "codes"), work.tensor(name, "scales")};
  const auto run = [](const ops::Op& op, const std::vector<Tensor>& inputs) {
    return host_registry().run(op, inputs);
  };
  return format.double_quant ? ops::double_quantize(stored, dynamic_codebook(), run) : stored;
}

std::vector<Tensor> nearest_codes(const std::string& name, const Tensor& weight,
                                  const io::LayerFormat& format) {
  const auto run = [&](const ops::Op& op, const std::vector<Tensor>& inputs) {
    std::vector<Tensor> outputs = host_registry().run(op, inputs);
    for (const float absmax : outputs[1].span<float>()) {  // Each quantizer gives those second.
      if (!std::isfinite(absmax))
        throw FormatError(concat("tensor ", name, " holds a NaN or an infinity"));
    }
    return outputs;
  };
  return llm::quantize_matrix(format, weight, run, [](const Tensor& code) { return code; });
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

void expect_dense_text_model(Source& source) {
  const char* obstacle = source.info().has_experts
                             ? "has experts, which bitsandbytes has no format for"
                         : source.checkpoint().config()["text_config"]
                             ? "is multimodal, and a folder would keep only its text model"
                             : nullptr;
  if (obstacle == nullptr) return;
  const bool has_gguf = io::gguf_architecture_for(source.info().architecture) != nullptr;
  throw Unsupported(concat(source.checkpoint().path().string(), " ", obstacle, "; ",
                           has_gguf ? "write a GGUF file, or " : "", "run it as it is"));
}

bool is_tuned(const Source& source, const std::string& name) {
  return source.survey().at(name).role != Role::plain &&
         source.type_of(name).shape[1] % io::LayerFormat::kBlocksize == 0;
}

/// Gives the size of the file with the weights. `work` has the tuned ones, if any are.
std::size_t write_folder(Source& source, io::NewFolder& target, const llm::QuantizeOptions& options,
                         const WorkFolder* work) {
  const io::LayerFormat format = format_for(options);
  io::SafetensorsWriter::Types types;
  std::size_t total = 0;
  DType computes_in = DType::f32;
  for (const auto& [name, tensor] : source.survey()) {
    total += tensor.type.bytes();
    if (tensor.role == Role::plain) {
      types[name] = tensor.type;
    } else {
      format.declare(types, module_of(name), source.type_of(name));
      computes_in = tensor.type.dtype;
    }
  }
  const fs::path weights = target.partial() / "model.safetensors";
  io::SafetensorsWriter file(weights, types);

  std::size_t done = 0;
  for (const auto& [name, tensor] : source.survey()) {
    if (work != nullptr && is_tuned(source, name)) {
      format.write(file, module_of(name), source.type_of(name), tuned_codes(name, format, *work));
      continue;
    }
    const Tensor data = source.read(name);
    if (tensor.role != Role::plain) {
      if (work != nullptr && options.note)
        options.note(concat(name, " is not tuned, since its rows are no whole blocks of 64"));
      format.write(file, module_of(name), source.type_of(name), nearest_codes(name, data, format));
    } else {
      file.write(name, data.dtype() == tensor.type.dtype
                           ? data
                           : compute(ops::Cast{tensor.type.dtype}, data));
    }
    if (options.progress && work == nullptr) options.progress(done += tensor.type.bytes(), total);
  }
  source.check_unchanged();
  file.commit();
  copy_companions(source.checkpoint().path(), target.partial());
  if (!options.adapter.empty()) copy_companions(options.adapter, target.partial());
  // Last, so that a folder which a crash leaves behind is either no checkpoint or a whole one.
  const std::string changes = concat(R"({"transformers_weights": null, "quantization_config": )",
                                     format.quantization_config(computes_in), "}");
  write_durably(target.partial() / "config.json",
                bytes_of(source.checkpoint().config().patched(changes)));
  const std::size_t bytes = InputFile(weights).size();
  target.commit("config.json");
  return bytes;
}

}  // namespace

void check_bitsandbytes(Source& source, const fs::path& out, const llm::QuantizeOptions& options) {
  format_for(options);
  expect_dense_text_model(source);
  const io::NewFolder trial(out);
}

llm::QuantizeReport write_bitsandbytes(const fs::path& folder, const fs::path& out,
                                       const llm::QuantizeOptions& options) {
  const io::LayerFormat format = format_for(options);
  Source source(folder, options);
  expect_dense_text_model(source);
  io::NewFolder target(out);
  if (options.calibration.empty())
    return {write_folder(source, target, options, nullptr), source.weight_count()};

  Calibration calibration(source, options.calibration, out);
  const WorkFolder& work = calibration.work();
  const auto tune = [&](const Use& use, Inputs& inputs) {
    return is_tuned(source, use.name)
               ? tune_matrix(use.name, source.read(use.name), inputs, format, work)
               : Tensor();
  };
  return calibration.finish([&] {
    calibration.tune(
        concat(to_string(options.quantization)), tune,
        options.progress ? options.progress : [](std::size_t, std::size_t) {});
    return write_folder(source, target, options, &work);
  });
}

}  // namespace anybit::quantizer
