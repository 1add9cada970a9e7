// The model that is to be quantized: its graph, and its tensors one at a time.
#pragma once

#include "anybit/backends/platform.hpp"
#include "anybit/llm/quantize.hpp"
#include "llm/model_builder.hpp"

namespace anybit::quantizer {

template <class... Tensors>
Tensor compute(const ops::Op& op, const Tensors&... inputs) {
  return host_registry().run(op, std::array<Tensor, sizeof...(inputs)>{inputs...})[0];
}

/// x · yᵀ with y in 12 bits, which is plenty for measuring, and faster.
inline Tensor rough_product(const Tensor& x, const Tensor& y) {
  return compute(
      ops::QuantizedMatmul{.shape = y.shape(), .precision = Precision::fast, .rounds_floats = true},
      x, Tensor(), y);
}

class Source {
 public:
  /// Throws Unsupported for a model that cannot be written again.
  Source(const std::filesystem::path& folder, const llm::QuantizeOptions& options);

  const io::Checkpoint& checkpoint() const { return checkpoint_; }
  const llm::Config& config() { return builder_.config(); }
  const llm::ModelInfo& info() { return builder_.info(); }
  /// Its tensors are inputs of the graph, under these names.
  const llm::Survey& survey() const { return survey_; }
  const ir::Graph& graph() const { return graph_; }
  /// What the names of a decoder's tensors begin with.
  const std::string& prefix() const { return builder_.prefix(); }
  std::int64_t weight_count() const;
  /// Of the weights, the config and the adapter.
  Digest digest() const;

  /// Of a linear layer as [outputs, inputs], however it is stored.
  TensorType type_of(const std::string& name) const;
  /// With the adapter merged into it, which makes it f32.
  Tensor read(const std::string& name);
  /// Experts that come in MXFP4, as gpt-oss's do, unless the adapter changes them.
  std::optional<io::QuantizedLayer> in_mxfp4(const std::string& name);
  /// Throws FileError if a file has been overwritten since it was opened.
  void check_unchanged() const {
    anybit::check_unchanged(checkpoint_.files());
    if (adapter_) anybit::check_unchanged(std::array{adapter_->file()});
  }

 private:
  /// What the adapter has for a tensor.
  struct Change {
    std::optional<Tensor> whole;
    std::optional<io::Lora> lora;
  };
  Change change_of(const std::string& name);
  Tensor read_experts(const std::string& name, const std::optional<io::Lora>& lora);

  io::Checkpoint checkpoint_;
  std::optional<io::Adapter> adapter_;
  llm::Survey survey_;
  llm::ModelBuilder builder_;
  ir::Graph graph_;
};

inline constexpr std::string_view kWeight = ".weight";
inline std::string module_of(const std::string& weight) {
  return weight.substr(0, weight.size() - kWeight.size());
}

}  // namespace anybit::quantizer
