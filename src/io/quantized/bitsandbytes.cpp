#include "io/quantized/bitsandbytes.hpp"

#include <cmath>
#include <iomanip>

#include "anybit/ops/int8.hpp"
#include "core/elements.hpp"
#include "core/file.hpp"
#include "core/text.hpp"

namespace anybit::io {
namespace {

/// The quant state is written before its numbers are known, so it has a fixed size, padded with
/// spaces.
constexpr std::int64_t kStateBytes = 256;

std::string state_name(const std::string& layer, Quant4 type) {
  return concat(layer, ".weight.quant_state.bitsandbytes__", to_string(type));
}

const char* torch_name(DType dtype) {
  return dtype == DType::f32 ? "float32" : dtype == DType::f16 ? "float16" : "bfloat16";
}

class LayerReader {
 public:
  LayerReader(const Checkpoint& checkpoint, std::string name, const Shape& shape)
      : checkpoint_(checkpoint), name_(std::move(name)), shape_(shape) {}

  QuantizedLayer four_bit(Quant4 type) const {
    const Tensor text = checkpoint_.tensor(state_name(name_, type));
    const Json state = Json::parse({text.raw(), text.bytes()}, describe(state_name(name_, type)));
    if (!equal_ignoring_case(state["quant_type"].string(), to_string(type)))
      state["quant_type"].reject(std::string(to_string(type)));
    const std::vector<Json> dims = state["shape"].items();
    if (dims.size() != 2 || dims[0].number() != static_cast<double>(shape_[0]) ||
        dims[1].number() != static_cast<double>(shape_[1])) {
      state["shape"].reject(concat(shape_, ", which config.json calls for"));
    }
    const std::int64_t blocksize = state["blocksize"].integer(32, 4096);
    if ((blocksize & (blocksize - 1)) != 0) state["blocksize"].reject("a power of two");
    check_codebook(type);

    // Any quant_storage is the same bytes under another dtype.
    const Tensor stored = checkpoint_.tensor(name_ + ".weight");
    const TensorType packed{DType::u8, {ceil_div(shape_.size(), 2)}};
    if (stored.bytes() != packed.bytes())
      reject(".weight", stored, concat(packed.bytes(), " bytes"));
    const std::int64_t blocks = ceil_div(shape_.size(), blocksize);
    if (!state["nested_offset"])
      return as_it_is(to_string(type), format_of(type, blocksize),
                      {stored.part(0, packed), floats(".weight.absmax", blocks)});

    if (state["nested_blocksize"].number() != kNestedBlock)
      throw Unsupported(
          concat(state["nested_blocksize"].describe(), ", but only 256 is supported"));
    const Tensor absmax = checkpoint_.tensor(name_ + ".weight.absmax");
    if (absmax.dtype() != DType::u8 || absmax.size() != blocks)
      reject(".weight.absmax", absmax, concat(blocks, " of u8"));
    return as_it_is(
        to_string(type), format_of(type, blocksize, true),
        {stored.part(0, packed), absmax.reshape({blocks}),
         floats(".weight.nested_absmax", ceil_div(blocks, kNestedBlock)),
         floats(".weight.nested_quant_map", 256),
         Tensor::from(std::vector{static_cast<float>(state["nested_offset"].number())})});
  }

  QuantizedLayer int8() const {
    const Tensor codes = checkpoint_.tensor(name_ + ".weight");
    if (const TensorType type{DType::i8, shape_}; codes.type() != type)
      reject(".weight", codes, concat(type));
    if (checkpoint_.has(name_ + ".weight_format")) {
      const Tensor format = checkpoint_.tensor(name_ + ".weight_format");
      if (format.size() != 1 || load(format, 0) != 0) {
        throw Unsupported(concat(describe(name_ + ".weight_format"),
                                 " names a layout for one kind of GPU; load the model in "
                                 "transformers and save it again"));
      }
    }
    return as_it_is("int8", ops::int8_format(), {codes, floats(".SCB", shape_[0])});
  }

 private:
  QuantizedLayer as_it_is(std::string_view name, const WeightFormat& format,
                          const MatrixInputs<Tensor>& tensors) const {
    return {std::string(name), format, shape_, DType::f32, [tensors] { return tensors; }};
  }

  std::string describe(const std::string& tensor) const {
    return concat(checkpoint_.path().string(), ": tensor ", tensor);
  }

  [[noreturn]] void reject(const char* suffix, const Tensor& tensor,
                           const std::string& needs) const {
    throw FormatError(
        concat(describe(name_ + suffix), " is ", tensor.type(), ", but must be ", needs));
  }

  Tensor floats(const char* suffix, std::int64_t count) const {
    const Tensor stored = checkpoint_.tensor(name_ + suffix);
    if (!is_floating(stored.dtype()) || stored.size() != count)
      reject(suffix, stored, concat(count, " floats"));
    if (stored.dtype() == DType::f32) return stored.reshape({count});
    Tensor wide = Tensor::empty(DType::f32, {count});
    for (std::int64_t i = 0; i < count; ++i) store(wide, i, load(stored, i));
    return wide;
  }

  void check_codebook(Quant4 type) const {
    const Tensor map = floats(".weight.quant_map", 16);
    for (std::size_t i = 0; i < 16; ++i) {
      // It may have been saved in 16 bits.
      if (!(std::fabs(map.data<float>()[i] - codebook(type).values[i]) < 4e-3F)) {
        throw Unsupported(concat(describe(name_ + ".weight.quant_map"), " is not the codebook of ",
                                 to_string(type)));
      }
    }
  }

  const Checkpoint& checkpoint_;
  std::string name_;
  Shape shape_;
};

}  // namespace

std::optional<QuantizedLayer> read_bitsandbytes(const Checkpoint& checkpoint,
                                                const std::string& name, const Shape& shape) {
  const LayerReader reader(checkpoint, name, shape);
  for (const Quant4 type : quant4_types()) {
    if (checkpoint.has(state_name(name, type))) return reader.four_bit(type);
  }
  if (checkpoint.has(name + ".SCB")) return reader.int8();
  return std::nullopt;
}

std::string LayerFormat::quantization_config(DType compute) const {
  return concat(std::boolalpha, R"({"quant_method": "bitsandbytes", "load_in_4bit": )",
                type.has_value(), R"(, "load_in_8bit": )", !type, R"(, "llm_int8_threshold": 6.0)",
                R"(, "bnb_4bit_quant_type": ")", to_string(type.value_or(Quant4::fp4)),
                R"(", "bnb_4bit_use_double_quant": )", double_quant,
                R"(, "bnb_4bit_quant_storage": "uint8", "bnb_4bit_compute_dtype": ")",
                torch_name(compute), R"("})");
}

void LayerFormat::declare(SafetensorsWriter::Types& types, const std::string& name,
                          const TensorType& weight) const {
  const std::string base = name + ".weight";
  if (!type) {
    types[base] = {DType::i8, weight.shape};
    types[name + ".SCB"] = {DType::f32, {weight.shape[0]}};
    types[name + ".weight_format"] = {DType::u8, {}};
    return;
  }
  const std::int64_t blocks = ceil_div(weight.shape.size(), kBlocksize);
  types[base] = {DType::u8, {ceil_div(weight.shape.size(), 2), 1}};
  types[base + ".absmax"] = {double_quant ? DType::u8 : DType::f32, {blocks}};
  types[base + ".quant_map"] = {DType::f32, {16}};
  types[state_name(name, *type)] = {DType::u8, {kStateBytes}};
  if (!double_quant) return;
  types[base + ".nested_absmax"] = {DType::f32, {ceil_div(blocks, kNestedBlock)}};
  types[base + ".nested_quant_map"] = {DType::f32, {256}};
}

void LayerFormat::write(SafetensorsWriter& file, const std::string& name, const TensorType& weight,
                        const std::vector<Tensor>& tensors) const {
  const std::string base = name + ".weight";
  file.write(base, tensors[0]);
  if (!type) {
    file.write(name + ".SCB", tensors[1]);
    file.write(name + ".weight_format", bytes_of(std::uint8_t{0}));
    return;
  }
  file.write(base + ".absmax", tensors[1]);
  file.write(base + ".quant_map", bytes_of(codebook(*type).values));
  std::string state =
      concat(R"({"quant_type": ")", to_string(*type), R"(", "blocksize": )", kBlocksize,
             R"(, "dtype": ")", torch_name(weight.dtype), R"(", "shape": )", weight.shape);
  if (double_quant) {
    file.write(base + ".nested_absmax", tensors[2]);
    file.write(base + ".nested_quant_map", tensors[3]);
    state += concat(R"(, "nested_blocksize": )", kNestedBlock,
                    R"(, "nested_dtype": "float32", "nested_offset": )", std::scientific,
                    std::setprecision(17), load(tensors[4], 0));
  }
  state += '}';
  state.resize(kStateBytes, ' ');
  file.write(state_name(name, *type), bytes_of(state));
}

}  // namespace anybit::io
