#pragma once

#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "anybit/runtime/backend.hpp"

namespace anybit {

/// Backends in order of priority. Each node goes to the first one that supports it.
///
/// A registry is a value: changing a copy affects nobody else, and a const one is thread-safe.
class Registry {
 public:
  struct Entry {
    std::shared_ptr<Backend> backend;
    int priority;
  };

  /// A higher priority is asked sooner; among equals, the backend added first. Names are unique.
  void add(std::shared_ptr<Backend> backend, int priority);
  /// A copy that starts at the tensor backend `name`: those ranked above it are left out, and
  /// those below it remain as its fallback. `source` is how an error message refers to the name.
  Registry preferring(std::string_view name, std::string_view source = "backend") const;

  const std::vector<Entry>& entries() const { return entries_; }
  /// Throws InvalidArgument, listing the names.
  const std::shared_ptr<Backend>& find(std::string_view name,
                                       std::string_view source = "backend") const;
  /// The backend for a valid node. Throws Unsupported.
  const std::shared_ptr<Backend>& select(const ir::Node& node, InputTypes inputs) const;

  /// Validates one op and runs it. `outputs` may be given; then they must have the right types and
  /// must not overlap the inputs.
  std::vector<Tensor> run(const ops::Op& op, std::span<const Tensor> inputs,
                          std::span<const Tensor> outputs = {}) const;

 private:
  std::vector<Entry> entries_;
};

/// All the backends that this platform really has, best first, with `reference` last.
const Registry& platform_registry();
/// What ops and models use unless told otherwise: the platform's backends, starting at
/// ANYBIT_TENSOR_BACKEND if that is set. The environment is read once.
const Registry& default_registry();

}  // namespace anybit
