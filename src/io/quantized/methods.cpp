#include "io/quantized/methods.hpp"

#include "core/text.hpp"
#include "io/quantized/bitsandbytes.hpp"
#include "io/quantized/grouped.hpp"

namespace anybit::io {
namespace {

struct MethodRow {
  /// Its `quant_method`.
  std::string_view name;
  Method method;
  void (*check)(const Json& settings) = nullptr;
  std::optional<GroupedLayer> (*read)(const LayerTensors& layer) = nullptr;
};

constexpr std::array kMethods{
    MethodRow{"bitsandbytes", Method::bitsandbytes},
    MethodRow{"gptq", Method::gptq, check_gptq, read_gptq},
    MethodRow{"awq", Method::awq, check_awq, read_awq},
    MethodRow{"compressed-tensors", Method::compressed_tensors, check_compressed_tensors,
              read_compressed_tensors},
    MethodRow{"fp8", Method::fp8, nullptr, read_compressed_tensors},
    MethodRow{"fbgemm_fp8", Method::fp8, nullptr, read_compressed_tensors},
    MethodRow{"modelopt", Method::modelopt, check_modelopt, read_compressed_tensors},
    MethodRow{"auto-round", Method::auto_round, check_auto_round, read_auto_round},
    MethodRow{"mlx", Method::mlx, check_mlx, read_mlx},
    MethodRow{"mxfp4", Method::mxfp4},  // Only experts are stored so.
};

/// MLX names no method, and neither did the first versions of the others.
std::string stated_method(const Json& settings) {
  if (settings["quant_method"]) return settings["quant_method"].string();
  if (settings["load_in_4bit"] || settings["load_in_8bit"]) return "bitsandbytes";
  if (settings["quant_algo"]) return "modelopt";
  if (settings["w_bit"]) return "awq";
  if (settings["desc_act"] || settings["damp_percent"]) return "gptq";
  return settings["bits"] && settings["group_size"] ? "mlx" : "";
}

const MethodRow& find_method(const Json& settings) {
  std::vector<std::string_view> supported;
  for (const MethodRow& row : kMethods) {
    if (equal_ignoring_case(stated_method(settings), row.name)) return row;
    supported.push_back(row.name);
  }
  throw Unsupported(
      concat((settings["quant_method"] ? settings["quant_method"] : settings).describe(),
             ", but the supported methods are: ", join(supported),
             "; use the original model, which anybit quantizes itself, or one in those formats"));
}

}  // namespace

std::string_view name_of(Method method) {
  const auto* row = std::ranges::find(kMethods, method, &MethodRow::method);
  return row != kMethods.end() ? row->name : method == Method::gguf ? "gguf" : "none";
}

Method quantization_method(const Checkpoint& checkpoint) {
  if (checkpoint.gguf() != nullptr) return Method::gguf;
  if (!checkpoint.quantization()) return Method::none;
  const MethodRow& row = find_method(checkpoint.quantization());
  if (row.check != nullptr) row.check(checkpoint.quantization());
  return row.method;
}

bool has_layer(const Checkpoint& checkpoint, const std::string& name) {
  return checkpoint.has(name + ".weight") || checkpoint.has(name + ".qweight") ||
         checkpoint.has(name + ".weight_packed");
}

std::optional<QuantizedLayer> read_quantized(const Checkpoint& checkpoint, const std::string& name,
                                             const Shape& shape) {
  if (!has_layer(checkpoint, name)) return std::nullopt;
  if (const GgufModel* gguf = checkpoint.gguf()) {
    checkpoint.expect_shape(name + ".weight", shape);
    return gguf->tensors().at(name + ".weight").matrix();
  }
  const auto read =
      checkpoint.quantization() ? find_method(checkpoint.quantization()).read : nullptr;
  if (read == nullptr) return read_bitsandbytes(checkpoint, name, shape);
  std::optional<GroupedLayer> layer = read({checkpoint, name, shape});
  if (!layer) return std::nullopt;
  return with_regular_groups(std::move(*layer), shape);
}

}  // namespace anybit::io
