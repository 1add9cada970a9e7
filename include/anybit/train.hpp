// Training a LoRA adapter on a model as it is run. Not API: Python's `anybit.Trainer` is.
#pragma once

#include "anybit/llm/model.hpp"

#pragma GCC visibility push(default)
namespace anybit {

struct TrainerOptions {
  std::int64_t rank = 16;
  /// The adapter's output is scaled by alpha / rank.
  double alpha = 32;
  /// The most tokens of a pass, from 128 to 16,384.
  std::int64_t length = 512;
  /// For the matrices A. Those B begin as zeros.
  std::uint64_t seed = 0;
  /// Whether a layer's activations are computed again for its gradients. It changes no bit. By
  /// default they are if they would take over 3 GiB, or over half of the memory that is left.
  std::optional<bool> recompute;
};

struct TrainingExample {
  Tokens tokens;
  /// The loss is -Σ weights[i] · log P(tokens[i] | those before). The first weight must be 0.
  std::vector<float> weights;
};

/// It runs on the CPU, for one thread at a time. Every linear layer gets an adapter, but for
/// routers, experts and the output head.
class Trainer {
 public:
  /// With `ModelOptions::adapter`, that one's layers, rank, scale and matrices are the start.
  /// A `registry` must have only backends of the host.
  Trainer(const std::filesystem::path& path, llm::ModelOptions model,
          const TrainerOptions& options);
  Trainer(const Trainer&) = delete;
  Trainer& operator=(const Trainer&) = delete;
  ~Trainer();

  /// One pass, over at most `Model::kBatchSequences` examples that do not see each other. It gives
  /// the log probability of each token whose weight is not 0, with the bits that serving gives. If
  /// `gradient` is defined, it gets that of the summed losses, laid out as the parameters are.
  std::vector<double> run(std::span<const TrainingExample> examples, const Tensor& gradient,
                          const Progress& progress = {});

  struct Update {
    /// Counts from 1.
    std::int64_t step;
    double learning_rate, weight_decay;
    /// A longer gradient is shortened to this, unless it is 0.
    double most_norm;
  };
  /// A step of AdamW with its state in 8 bits. It gives the gradient's norm. If that is not finite,
  /// nothing changes.
  double update(const Tensor& gradient, const Update& how);
  /// The parameters, as one f32 vector, and then the optimizer's state. They may be overwritten.
  std::vector<Tensor> state() const;

  /// PEFT's adapter_model.safetensors, and a whole adapter for llama.cpp. Either appears at once.
  void write_safetensors(const std::filesystem::path& file) const;
  void write_gguf(const std::filesystem::path& file) const;
  /// Throws what `write_gguf` would for this architecture.
  void check_gguf() const;

  struct Info {
    std::vector<std::string> modules;
    std::int64_t rank = 0;
    double alpha = 0;
    bool recomputes = false;
    /// Of the weights, the adapter with its gradient and its optimizer, and a pass.
    std::size_t bytes = 0;
    /// Of the weights, and of how they are computed with.
    Digest key;
  };
  const Info& info() const;

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace anybit
#pragma GCC visibility pop
