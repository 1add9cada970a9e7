// There are three layouts:
//
//   experts.0.gate_proj, experts.1.gate_proj, ...   a module each, in any format
//   experts.gate_proj                               [experts, outputs, inputs], in GGUF and MLX
//   experts.gate_up_proj                            [experts, 2 · outputs, inputs]
//
// Mixtral's and LFM2's modules are w1, w3 and w2, and Granite's stacks input_linear and
// output_linear.
#include "io/experts.hpp"

#include "core/allocator.hpp"
#include "core/elements.hpp"
#include "core/text.hpp"
#include "io/quantized/methods.hpp"

namespace anybit::io {
namespace {

/// Where a projection's rows are in the tensor that holds all experts.
struct Source {
  Source(const Checkpoint& checkpoint, const ExpertLayer& layer)
      : name(concat(layer.name, ".", to_string(layer.projection))),
        outputs(layer.shape[0]),
        rows(outputs) {
    const bool is_granite = checkpoint.has(layer.name + ".output_linear.weight");
    if (is_granite)
      name = layer.name + (layer.projection == Projection::down ? ".output_linear" : "");
    if (layer.projection == Projection::down || checkpoint.has(name + ".weight") ||
        checkpoint.has(name))
      return;
    const std::int64_t half = layer.projection == Projection::up ? 1 : 0;
    name = layer.name + (is_granite ? ".input_linear" : ".gate_up_proj");
    rows = 2 * outputs;
    step = layer.like_gpt_oss ? 2 : 1;
    first = layer.like_gpt_oss ? half : half * outputs;
  }

  /// Of a row of the stack.
  std::int64_t operator()(std::int64_t row) const {
    return row / outputs * rows + first + row % outputs * step;
  }

  std::string name;
  std::int64_t outputs;
  /// What each expert has in the tensor, and which of those are this projection's.
  std::int64_t rows, first = 0, step = 1;
};

Shape stacked(const Shape& one, std::int64_t count) { return {count * one[0], one[1]}; }

QuantizedLayer stack_of_floats(const Checkpoint& checkpoint, const ExpertLayer& experts,
                               const Source& source) {
  const std::int64_t depth = experts.shape[1];
  const bool is_module = checkpoint.has(source.name + ".weight");
  const std::string name = is_module ? source.name + ".weight" : source.name;
  // As in transformers, the shape tells whether Qwen3-VL's are.
  const Shape turned{experts.count, depth, source.rows};
  const bool transposed =
      !is_module &&
      (experts.like_gpt_oss || (depth != source.rows && checkpoint.entry(name).shape == turned));
  const Shape shape = transposed ? turned : Shape{experts.count, source.rows, depth};
  const DType dtype = checkpoint.weights_type(name, shape).dtype;
  QuantizedLayer layer{concat(dtype), {}, stacked(experts.shape, experts.count), dtype};
  layer.read_with(
      [=, file = checkpoint.bytes_lazily(name)](const QuantizedLayer& part, std::int64_t first) {
        const Tensor stored = file();
        const std::int64_t size = size_of(dtype);
        return rearrange(part, [&](std::int64_t row, std::span<const RowOut> rows) {
          for (const RowOut& out : rows) {
            const std::int64_t from = source(first + row++);
            if (!transposed)
              std::copy_n(bytes_in(stored) + from * depth * size, depth * size, out.codes);
            for (std::int64_t k = 0; transposed && k < depth; ++k) {
              const std::int64_t i =
                  (from / source.rows * depth + k) * source.rows + from % source.rows;
              std::copy_n(bytes_in(stored) + i * size, size, out.codes + k * size);
            }
          }
        });
      });
  return layer;
}

/// Each group of 32 has 16 bytes in `_blocks`, the low nibble first, and one in `_scales`.
QuantizedLayer stack_of_mxfp4(const Checkpoint& checkpoint, const ExpertLayer& experts,
                              const Source& source) {
  const std::int64_t depth = experts.shape[1];
  const std::int64_t groups = depth / kMxfp4.group;
  const std::string blocks = source.name + "_blocks";
  const std::string scales = source.name + "_scales";
  checkpoint.expect_shape(blocks, {experts.count, source.rows, groups, 16});
  checkpoint.expect_shape(scales, {experts.count, source.rows, groups});
  if (depth % kMxfp4.group != 0 || checkpoint.entry(blocks).dtype != DType::u8 ||
      checkpoint.entry(scales).dtype != DType::u8) {
    throw FormatError(concat(checkpoint.path().string(), ": tensors ", blocks, " and ", scales,
                             " must be u8, for whole groups of 32"));
  }
  QuantizedLayer layer{"MXFP4", kMxfp4, stacked(experts.shape, experts.count)};
  layer.read_with([=, files = std::pair(checkpoint.lazily(blocks), checkpoint.lazily(scales))](
                      const QuantizedLayer& part, std::int64_t first) {
    const Tensor codes = files.first();
    const Tensor powers = files.second();
    return rearrange(part, [&](std::int64_t row, std::span<const RowOut> rows) {
      for (const RowOut& out : rows) {
        const std::int64_t from = source(first + row++);
        unpack_stream(bytes_in(codes) + from * depth / 2, 4,
                      {out.codes, static_cast<std::size_t>(depth)});
        std::copy_n(bytes_in(powers) + from * groups, groups, out.scales);
      }
    });
  });
  return layer;
}

/// The scales of double quantization differ in their offset from layer to layer. So they are worked
/// out, which rounds nothing again.
QuantizedLayer with_plain_scales(const QuantizedLayer& nested) {
  QuantizedLayer layer = nested;
  layer.format.scale_storage = ScaleStorage::plain;
  layer.floats = DType::f32;
  layer.read = [nested] {
    const MatrixInputs<Tensor> m = nested.read();
    const BlockScales stored(nested.format, referring_to(m));
    const Tensor scales = Tensor::empty(DType::f32, {m.scales.size()});
    for (std::int64_t i = 0; i < scales.size(); ++i) scales.data<float>()[i] = stored[i];
    return MatrixInputs<Tensor>{.codes = m.codes, .scales = scales, .offsets = m.offsets};
  };
  return layer;
}

QuantizedLayer one_expert(const Checkpoint& checkpoint, const std::string& name,
                          const Shape& shape) {
  if (const std::optional<QuantizedLayer> layer = read_quantized(checkpoint, name, shape))
    return layer->format.scale_storage == ScaleStorage::nested ? with_plain_scales(*layer) : *layer;
  const DType dtype = checkpoint.weights_type(name + ".weight", shape).dtype;
  return {concat(dtype), {}, shape, dtype, [file = checkpoint.lazily(name + ".weight")] {
            return MatrixInputs<Tensor>{file()};
          }};
}

/// Whether the tensors of both, each joined end to end, are those of the two stacked.
bool can_stack(const QuantizedLayer& a, const QuantizedLayer& b) {
  const auto order = [](const QuantizedLayer& layer) {
    return layer.inputs.defined() ? layer.inputs.span<std::int32_t>() : std::span<std::int32_t>();
  };
  const bool whole_groups =
      a.format.family != Family::lookup || a.shape.size() % a.format.group == 0;
  return a.format == b.format && a.shape == b.shape && a.floats == b.floats && whole_groups &&
         std::ranges::equal(order(a), order(b));
}

QuantizedLayer stack_of_layers(std::vector<QuantizedLayer> parts) {
  QuantizedLayer layer = parts.front();
  layer.shape = stacked(layer.shape, std::ssize(parts));
  layer.read_part = [parts](std::int64_t first, std::int64_t count) {
    return parts.at(static_cast<std::size_t>(first / count)).read();
  };
  layer.read = [types = ops::storage_types(layer.format, layer.shape, layer.floats),
                parts = std::move(parts)] {
    const auto all = transformed(types, [](const std::optional<TensorType>& type) {
      return type ? allocate_tensor(*type, WhenFreed::release, nullptr) : Tensor();
    });
    for (std::size_t i = 0; i < parts.size(); ++i) {
      const auto own = in_order(parts[i].read());
      for (std::size_t j = 0; j < own.size(); ++j) {
        if (own[j].defined())
          std::copy_n(own[j].raw(), own[j].bytes(), in_order(all)[j].raw() + i * own[j].bytes());
      }
    }
    return all;
  };
  return layer;
}

std::vector<ExpertStack> stacks_of_modules(const Checkpoint& checkpoint,
                                           const ExpertLayer& experts) {
  constexpr std::array kNumbered{"w1", "w3", "w2"};
  const std::string_view module = has_layer(checkpoint, experts.name + ".0.w2")
                                      ? kNumbered.at(static_cast<std::size_t>(experts.projection))
                                      : to_string(experts.projection);
  std::vector<QuantizedLayer> all;
  for (std::int64_t i = 0; i < experts.count; ++i) {
    const std::string name = concat(experts.name, ".", i, ".", module);
    all.push_back(one_expert(checkpoint, name, experts.shape));
  }
  std::vector<ExpertStack> stacks;
  for (auto first = all.begin(), end = first; first != all.end(); first = end) {
    end = std::find_if_not(first + 1, all.end(),
                           [&](const auto& next) { return can_stack(*first, next); });
    stacks.push_back({first - all.begin(), end - first, stack_of_layers({first, end})});
  }
  return stacks;
}

}  // namespace

std::vector<ExpertStack> read_experts(const Checkpoint& checkpoint, const ExpertLayer& layer) {
  if (has_layer(checkpoint, layer.name + ".0.down_proj") ||
      has_layer(checkpoint, layer.name + ".0.w2"))
    return stacks_of_modules(checkpoint, layer);
  const Source source(checkpoint, layer);
  if (const GgufModel* gguf = checkpoint.gguf()) {
    const std::string name = source.name + ".weight";
    checkpoint.expect_shape(name, {layer.count, source.rows, layer.shape[1]});
    return {
        {0, layer.count, gguf->tensors().at(name).rows(stacked(layer.shape, layer.count), source)}};
  }
  if (auto all = read_quantized(checkpoint, source.name, stacked(layer.shape, layer.count)))
    return {{0, layer.count, std::move(*all)}};
  const auto read = checkpoint.has(source.name + "_blocks") ? stack_of_mxfp4 : stack_of_floats;
  return {{0, layer.count, read(checkpoint, layer, source)}};
}

Tensor read_expert_biases(const Checkpoint& checkpoint, const ExpertLayer& layer) {
  const Source source(checkpoint, layer);
  const Tensor stored =
      checkpoint.weights(source.name + (checkpoint.has(source.name + ".bias") ? ".bias" : "_bias"),
                         {layer.count, source.rows});
  const Tensor biases = Tensor::empty(DType::f32, {layer.count * source.outputs});
  for (std::int64_t i = 0; i < biases.size(); ++i) store(biases, i, load(stored, source(i)));
  return biases;
}

}  // namespace anybit::io
