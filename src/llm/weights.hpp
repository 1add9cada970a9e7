#pragma once

#include <map>
#include <optional>
#include <string>

#include "io/adapter.hpp"
#include "io/bitsandbytes.hpp"
#include "io/checkpoint.hpp"

namespace anybit::llm {

/// A model's tensors under the names that transformers gives them: the checkpoint's, unless the
/// adapter has its own.
class Weights {
 public:
  /// `adapter` may be null.
  Weights(const io::Checkpoint& checkpoint, io::Adapter* adapter)
      : checkpoint_(checkpoint), adapter_(adapter) {}

  const io::Json& config() const { return checkpoint_.config(); }
  /// A model that was saved without its head has names without `prefix`. Its tensor `probe` tells.
  void allow_missing_prefix(const std::string& prefix, const std::string& probe);
  /// What the checkpoint calls it.
  std::string stored_name(const std::string& name) const;
  bool is_stored(const std::string& name) const { return checkpoint_.has(stored_name(name)); }

  /// The adapter's own version of a tensor, if it has one.
  std::optional<Tensor> replacement(const std::string& name, const Shape& shape,
                                    io::Adapter::Saved where = io::Adapter::Saved::anywhere) const;
  std::optional<std::int64_t> replacement_rows(const std::string& name) const {
    return adapter_ != nullptr ? adapter_->replacement_rows(name) : std::nullopt;
  }
  /// The checkpoint's, whatever the adapter has.
  Tensor stored(const std::string& name, const Shape& shape) const {
    return checkpoint_.weights(stored_name(name), shape);
  }
  DType stored_dtype(const std::string& name, const Shape& shape) const {
    return checkpoint_.weights_type(stored_name(name), shape).dtype;
  }

  /// For both, `shape` is [outputs, inputs].
  std::optional<io::QuantizedLayer> quantized(const std::string& layer, const Shape& shape) const {
    return io::read_quantized(checkpoint_, stored_name(layer), shape);
  }
  std::optional<io::Lora> lora(const std::string& module, const Shape& shape) const {
    return adapter_ != nullptr ? adapter_->lora(module, shape) : std::nullopt;
  }

 private:
  const io::Checkpoint& checkpoint_;
  io::Adapter* adapter_;
  std::string missing_prefix_;
};

}  // namespace anybit::llm
