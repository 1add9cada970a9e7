// LoRA on a layer's experts. With E experts and rank r, it is stored in one of three ways:
//
//                        for                   A                  B
//   a module each        experts.0.gate_proj   [r, inputs]        [outputs, r]
//   GGUF                 experts.gate_proj     [E, r, inputs]     [E, outputs, r]
//   target_parameters    experts               [E · r, inputs]    [outputs, r · E]
//
// The last two may have gate and up as one matrix, whose A they share.
#include <algorithm>

#include "core/text.hpp"
#include "io/adapter.hpp"

namespace anybit::io {
namespace {

/// For each of the layer's experts, its rows of B. `place(expert, row, k)` is where an element is.
template <class Place>
Tensor stacked_outputs(const Tensor& b, const ExpertLayer& layer, std::int64_t rank, bool fused,
                       const Place& place) {
  const std::int64_t outputs = layer.shape[0];
  const std::int64_t half = layer.projection == Projection::up ? 1 : 0;
  const std::int64_t size = size_of(b.dtype());
  const Tensor stack = Tensor::empty(b.dtype(), {layer.count * outputs, rank});
  for (std::int64_t i = 0; i < stack.size(); ++i) {
    const std::int64_t own = i / rank % outputs;
    const std::int64_t row = !fused               ? own
                             : layer.like_gpt_oss ? 2 * own + half
                                                  : half * outputs + own;
    std::copy_n(b.raw() + place(i / rank / outputs, row, i % rank) * size, size,
                stack.raw() + i * size);
  }
  return stack;
}

}  // namespace

std::optional<Lora> Adapter::lora_of_modules(const ExpertLayer& layer) {
  std::optional<Lora> all;
  for (std::int64_t i = 0; i < layer.count; ++i) {
    const std::string module = concat(layer.name, ".", i, ".", to_string(layer.projection));
    const std::optional<Lora> own = lora(module, layer.shape);
    if (!own) continue;
    const std::int64_t rank = own->a.shape()[0];
    if (!all) {
      all = {Tensor::zeros(own->a.dtype(), {layer.count * rank, layer.shape[1]}),
             Tensor::zeros(own->b.dtype(), {layer.count * layer.shape[0], rank}),
             {},
             own->scale};
    }
    if (own->bias.defined() || own->magnitude.defined() || own->scale != all->scale ||
        rank != all->b.shape()[1]) {
      throw Unsupported(
          concat(path_.string(), ": ", module,
                 " has a bias, DoRA, or another rank or alpha than the other experts"));
    }
    copy(own->a, all->a.slice(i * rank, rank));
    copy(own->b, all->b.slice(i * layer.shape[0], layer.shape[0]));
  }
  return all;
}

std::optional<Lora> Adapter::lora(const ExpertLayer& layer) {
  const std::int64_t count = layer.count;
  const std::int64_t inputs = layer.shape[1];
  const bool may_be_fused = layer.projection != Projection::down;
  const std::string joined = may_be_fused ? ".gate_up_proj" : ".down_proj";

  for (const std::string& matrix : {concat(".", to_string(layer.projection)), joined}) {
    const std::string module = layer.name + matrix;
    const AdapterTensors::Stored* first = find(module + ".lora_A.weight");
    if (first == nullptr) continue;
    const auto [rank, scale] = rank_and_scale(*first);
    const bool fused = matrix == ".gate_up_proj";
    const std::int64_t rows = (fused ? 2 : 1) * layer.shape[0];
    const Tensor a = require(module + ".lora_A.weight", {count, rank, inputs});
    const Tensor b = require(module + ".lora_B.weight", {count, rows, rank});
    const auto place = [rows, r = rank](std::int64_t expert, std::int64_t row, std::int64_t k) {
      return (expert * rows + row) * r + k;
    };
    return Lora{a.reshape({count * rank, inputs}),
                stacked_outputs(b, layer, rank, fused, place),
                {},
                scale};
  }

  // PEFT wraps the module once for each parameter, so only their shapes tell which is which.
  const std::int64_t rows = (may_be_fused ? 2 : 1) * layer.shape[0];
  for (const std::string& module : {layer.name, layer.name + ".base_layer"}) {
    const AdapterTensors::Stored* first = find(module + ".lora_A.weight");
    const AdapterTensors::Stored* second = find(module + ".lora_B.weight");
    if (first == nullptr || second == nullptr || first->shape.columns() != inputs ||
        second->shape.rows() != rows)
      continue;
    const auto [rank, scale] = rank_and_scale(*first, joined);
    const Tensor a = require(module + ".lora_A.weight", {count * rank, inputs});
    const Tensor b = require(module + ".lora_B.weight", {rows, rank * count});
    const auto place = [count, r = rank](std::int64_t expert, std::int64_t row, std::int64_t k) {
      return (row * r + k) * count + expert;
    };
    return Lora{a, stacked_outputs(b, layer, rank, may_be_fused, place), {}, scale};
  }
  return lora_of_modules(layer);
}

}  // namespace anybit::io
