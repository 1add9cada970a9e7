#include "quantize/source.hpp"

#include <numeric>

#include "core/text.hpp"
#include "llm/architectures/architectures.hpp"
#include "llm/architectures/heads.hpp"

namespace anybit::quantizer {
namespace {

io::Checkpoint open_original(const std::filesystem::path& folder) {
  llm::check_config(folder);
  io::Checkpoint checkpoint(folder);
  if (const io::Method method = io::quantization_method(checkpoint);
      method != io::Method::none && method != io::Method::mxfp4) {
    throw Unsupported(concat(folder.string(),
                             method == io::Method::gguf ? " is GGUF" : " is already quantized",
                             "; it runs as it is, and another "
                             "format has to be made from the original"));
  }
  return checkpoint;
}

Tensor merged(const Tensor& stored, const io::Lora& lora) {
  const Tensor weight = compute(ops::Cast{DType::f32}, stored);
  const Tensor b = compute(ops::Cast{DType::f32}, lora.b);
  for (float& element : b.span<float>()) element = static_cast<float>(element * lora.scale);
  Tensor sum = compute(ops::Add{}, weight,
                       compute(ops::Matmul{}, b, compute(ops::Cast{DType::f32}, lora.a)));
  if (!lora.magnitude.defined()) return sum;
  const Tensor factors = llm::dora_factors(host_registry(), weight, lora);
  for (std::int64_t row = 0; row < factors.size(); ++row) {
    for (float& element : sum.slice(row, 1).span<float>()) element *= factors.data<float>()[row];
  }
  return sum;
}

}  // namespace

Source::Source(const std::filesystem::path& folder, const llm::QuantizeOptions& options)
    : checkpoint_(open_original(folder)),
      builder_({checkpoint_, nullptr, &survey_}, host_registry(), {llm::Quantization::none}) {
  llm::refuse_if_head(checkpoint_);
  llm::build_architecture(builder_);
  if (options.note && llm::has_mtp_layer(checkpoint_)) options.note("its MTP layer is left out");
  if (info().task != llm::Task::generation || info().architecture == "whisper")
    throw Unsupported(
        concat(folder.string(),
               " is no language model; run it as it is, and it is quantized as it loads"));
  for (const auto& [name, tensor] : survey_) {
    if (tensor.experts) builder_.weights().experts(*tensor.experts);  // It checks their shapes.
  }
  builder_.weights().note_unused(options.note);
  graph_ = std::move(builder_.graph());
  if (options.adapter.empty()) return;
  const io::Adapter& adapter = adapter_.emplace(options.adapter, checkpoint_.config());
  for (const auto& named : survey_) change_of(named.first);
  adapter.check_all_used(
      "it is for another model, or changes an embedding or a tied head, which cannot be merged");
}

std::int64_t Source::weight_count() const {
  std::int64_t count = 0;
  for (const auto& named : survey_) count += named.second.type.shape.size();
  return count;
}

Digest Source::digest() const {
  const Digest own = checkpoint_.digest().then(Digest::of(checkpoint_.config().text()));
  return adapter_ ? own.then(adapter_->digest()) : own;
}

TensorType Source::type_of(const std::string& name) const {
  const auto& [type, role, experts] = survey_.at(name);
  return {type.dtype,
          role == llm::Role::transposed_linear ? Shape{type.shape[1], type.shape[0]} : type.shape};
}

Source::Change Source::change_of(const std::string& name) {
  const auto& [type, role, experts] = survey_.at(name);
  const bool is_layer = role != llm::Role::plain || name == concat(llm::kHead, kWeight);
  if (!adapter_ || (!is_layer && type.shape.rank() > 1)) return {};
  if (experts) return {{}, is_layer ? adapter_->lora(*experts) : std::nullopt};
  Change change{adapter_->replacement(name, type.shape)};
  if (is_layer) change.lora = adapter_->lora(module_of(name), type_of(name).shape);
  if (change.lora && change.lora->bias.defined())
    throw Unsupported("lora_bias is set, and such an adapter cannot be merged");
  return change;
}

std::optional<io::QuantizedLayer> Source::in_mxfp4(const std::string& name) {
  const std::optional<io::ExpertLayer>& experts = survey_.at(name).experts;
  if (!experts || !name.ends_with(kWeight) || change_of(name).lora) return std::nullopt;
  const io::QuantizedLayer layer = builder_.weights().experts(*experts).first.front().layer;
  return layer.format == io::kMxfp4 ? std::optional(layer) : std::nullopt;
}

Tensor Source::read_experts(const std::string& name, const std::optional<io::Lora>& lora) {
  const auto& [type, role, experts] = survey_.at(name);
  const auto [stacks, biases] =
      builder_.weights().experts(experts.value());  // NOLINT(bugprone-unchecked-optional-access)
  if (role == llm::Role::plain) return biases;
  const io::QuantizedLayer& first = stacks.front().layer;
  if (stacks.size() == 1 && first.format.family == Family::floats && !lora)
    return first.read().codes;

  const Tensor all = Tensor::empty(DType::f32, type.shape);
  for (const auto& [start, count, layer] : stacks) {
    const MatrixInputs<Tensor> m = layer.read();
    std::vector<std::int32_t> rows(static_cast<std::size_t>(layer.shape[0] / count));
    for (std::int64_t expert = start; expert < start + count; ++expert) {
      const auto own = [&, total = type.shape[0] / std::ssize(rows)](const Tensor& stack) {
        return stack.slice(expert * stack.shape()[0] / total, stack.shape()[0] / total);
      };
      std::iota(rows.begin(), rows.end(), (expert - start) * std::ssize(rows));
      const Tensor weight =
          layer.format.family == Family::floats
              ? compute(ops::Cast{DType::f32}, m.codes.slice(rows.front(), std::ssize(rows)))
              : compute(ops::QuantizedEmbedding{layer.format, layer.shape}, Tensor::from(rows),
                        m.codes, m.scales);
      copy(lora ? merged(weight, {.a = own(lora->a), .b = own(lora->b), .scale = lora->scale})
                : weight,
           own(all));
    }
  }
  return all;
}

Tensor Source::read(const std::string& name) {
  const auto& [type, role, experts] = survey_.at(name);
  const auto [whole, lora] = change_of(name);
  if (experts) return read_experts(name, lora);
  Tensor data =
      whole ? *whole : checkpoint_.weights(builder_.weights().stored_name(name), type.shape);
  if (role == llm::Role::transposed_linear) data = compute(ops::Transpose{}, data);
  return lora ? merged(data, *lora) : data;
}

}  // namespace anybit::quantizer
