// The ops that multiply rows by weights: `quantized_matmul`, `routed_matmul` and `fused_linear`.
#pragma once

#include <vector>

#include "gpu/matrix.hpp"

namespace anybit::ext::gpu {

/// As in kernels/products.cl.
struct Stack {
  std::int64_t first = 0, count = 1, sharing = 1;
};

/// Any of the three, as one to three layers that read the same rows. Most of a model's nodes are of
/// these ops, so it reads their many attributes once. It runs them in float32.
class Linear final : public Kernel {
 public:
  struct Layer {
    /// With the tensors that it was prepared with.
    Matrix matrix;
    /// Which input its bias is. Its matrix follows.
    std::size_t bias;
    /// Whether its precision allows f16 for its rows and weights.
    bool allows_halves;
  };

  Linear(Driver& gpu, Node n);
  void run(Node n) override;

  const std::vector<Layer>& layers() const { return layers_; }
  /// Whether the first layer's output is multiplied by the second's.
  bool is_gated() const { return gated_; }
  const Stack& stack() const { return stack_; }
  const Tensor& experts(Node n) const { return routed_ ? n.in("experts") : kAbsent; }
  Normed input(Node n) const;
  /// The second layer of a gated pair writes to `gate`, and so has to run first.
  Ending ending(Node n, std::size_t layer, const Tensor& gate) const;

  /// The parts of `run`. The first writes the input to the start of the scratch memory.
  void spread(Node n) const;
  void multiply(Node n, std::size_t layer, const Tensor& gate) const;

 private:
  Driver& gpu_;
  bool fused_, routed_, backward_;
  bool centres_ = false, gated_ = false;
  double eps_ = 0;
  Function activation_ = Function::unchanged;
  Stack stack_;
  std::vector<Layer> layers_;
};

}  // namespace anybit::ext::gpu
