// The contract between the runtime and whatever computes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "anybit/core/function_ref.hpp"
#include "anybit/core/tensor.hpp"
#include "anybit/runtime/graph.hpp"

#pragma GCC visibility push(default)
namespace anybit {

using Tokens = std::vector<std::int32_t>;

/// What flows into and out of `run_with_cache`.
using Value = std::variant<Tensor, Tokens>;

struct BackendCapabilities {
  bool tensor = false;           ///< Runs tensor ops.
  bool token = false;            ///< Runs `next_token`.
  bool cache = false;            ///< Continues from a prefix state.
  bool portable_state = false;   ///< Exports and imports that state as bytes.
  bool batch_dependent = false;  ///< A row's last bits may depend on how many rows there are.
  bool gpu = false;              ///< Runs on a GPU.
  bool replays = false;          ///< A series that has run before costs the host one call.
};

/// What a backend knows after a prefix of tokens. It is immutable and owns what it points to.
struct BackendState {
  std::shared_ptr<const void> data;
  std::int32_t prefix_len = 0;
  /// Names all that the state depends on. A backend refuses a state with another key.
  std::string key;
};

struct BackendRunResult {
  std::vector<Value> outputs;
  std::optional<BackendState> state;
  std::int32_t reused_prefix_len = 0;
  /// Tokens computed; 1 for a tensor node.
  std::int32_t compute_steps = 0;
  bool used_cached_state = false;
};

/// One call of a kernel, already validated. There is an entry for every input of the op; one that
/// is left out is undefined, and one that the kernel absorbed may be. All are on the backend's
/// device.
struct KernelArgs {
  std::span<const Tensor> inputs;
  std::span<const Tensor> outputs;
  /// `scratch_bytes()` of uninitialised memory, aligned to 64.
  std::byte* scratch = nullptr;
  /// The same for a backend with a device, where `scratch` is null.
  const Tensor* device_scratch = nullptr;
};

class Kernel;

/// Kernels of one backend that follow each other in a plan, with no copy between them. Not API.
struct Series {
  struct Call {
    const Kernel& kernel;
    KernelArgs args;
  };
  /// The same only if every call is, in all but what its tensors hold.
  Digest key;
  std::size_t count;
  /// Valid until it is called again.
  FunctionRef<Call(std::size_t)> call_at;
};

/// A node made ready to run, for the types it was prepared with or a smaller first dimension.
class Kernel {
 public:
  virtual ~Kernel() = default;
  /// Writes the outputs. Several threads may call it at once.
  virtual void run(const KernelArgs& args) const = 0;
  virtual std::size_t scratch_bytes() const { return 0; }
  /// Whether the kernel made its own form of this constant input, so the original can be freed.
  virtual bool absorbed(std::size_t /*input*/) const { return false; }
  /// A plan gives a series of kernels that say so to the first of them, in place of calling `run`
  /// on each. Not API.
  virtual bool joins_series() const { return false; }
  virtual void run_series(const Series& /*series*/) const {}
};

/// What a backend is told about a node when it prepares it.
struct KernelRequest {
  const ir::Node& node;
  InputTypes inputs;
  /// Per input, its data if that will never change. Empty when the kernel will run only once.
  std::span<const Tensor> constants;
  /// Per input, a digest that stands for the constant's contents, if one is at hand. May be empty.
  std::span<const std::optional<Digest>> fingerprints;

  /// The input's data if it is constant, else null.
  const Tensor* constant(std::size_t input) const {
    return input < constants.size() && constants[input].defined() ? &constants[input] : nullptr;
  }
  /// The type of an input that the op requires.
  const TensorType& type(std::size_t input) const;
  /// What `make` makes of these constant inputs, such as packed weights. While another kernel holds
  /// the same `form` of equal constants, it is that one's, and `make` is not called.
  std::shared_ptr<const Tensor> shared_form(const Digest& form,
                                            std::span<const std::size_t> sources,
                                            FunctionRef<Tensor()> make) const;
};

class Backend {
 public:
  virtual ~Backend() = default;

  /// What ANYBIT_TENSOR_BACKEND and `--backend` call it.
  virtual std::string name() const = 0;
  /// One line on what it runs on, such as `cpu (AVX2, 2 threads)`.
  virtual std::string runtime() const = 0;
  /// The part of that which can change the bits of a result, for the keys of caches.
  virtual std::string arithmetic() const { return runtime(); }
  virtual BackendCapabilities capabilities() const = 0;
  /// Where its kernels need their tensors; null for the host.
  virtual Device* device() const { return nullptr; }
  /// The tag on the tensors that it owns.
  virtual std::string tensor_backend_type() const;

  /// Whether it can run this valid node.
  virtual bool supports(const ir::Node& node, InputTypes inputs) const = 0;
  /// For a node that it does not support: the reason, in a few words.
  virtual std::string why_not(const ir::Node& node, InputTypes inputs) const;
  /// For a node that it supports: whether another backend does the work.
  virtual bool delegates(const ir::Node& /*node*/, InputTypes /*inputs*/) const { return false; }
  /// For a node that it supports, with constant weights: the device memory that those take once it
  /// has packed them, or 0 if it keeps them as they are.
  virtual std::size_t packed_bytes(const ir::Node& /*node*/, InputTypes /*inputs*/) const {
    return 0;
  }
  /// For tensor backends, and only for a node that they support.
  virtual std::unique_ptr<Kernel> prepare(const KernelRequest& request) const;

  /// Runs one node. `remaining_tokens` counts the prompt tokens that `prefix_state` does not
  /// cover. A tensor node has no state: it is validated, prepared and run once.
  virtual BackendRunResult run_with_cache(const ir::Node& node, const std::vector<Value>& inputs,
                                          const std::optional<BackendState>& prefix_state,
                                          std::int32_t remaining_tokens);

  /// Without `portable_state`, export throws Unsupported and import gives nothing.
  virtual std::vector<std::uint8_t> export_state(const BackendState& state) const;
  virtual std::optional<BackendState> import_state(const std::vector<std::uint8_t>& bytes);

 protected:
  /// Checks the arguments of `run_with_cache` for `next_token`, and gives the prompt.
  static const Tokens& check_token_run(const std::vector<Value>& inputs,
                                       const std::optional<BackendState>& prefix_state,
                                       std::int32_t remaining_tokens, const std::string& key);
};

}  // namespace anybit
#pragma GCC visibility pop
