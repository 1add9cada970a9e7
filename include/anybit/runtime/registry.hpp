#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "anybit/runtime/backend.hpp"

#pragma GCC visibility push(default)
namespace anybit {

/// Backends in order of priority. Each node goes to the first one that supports it.
///
/// A registry is a value: changing a copy affects nobody else, and a const one is thread-safe.
class Registry {
 public:
  /// `when_named` backends get nodes only in a registry that is `preferring` them.
  enum class Use : std::uint8_t { always, when_named };

  struct Entry {
    std::shared_ptr<Backend> backend;
    int priority;
    Use use = Use::always;
  };

  /// A higher priority is asked sooner; among equals, the backend added first. Names are unique.
  void add(std::shared_ptr<Backend> backend, int priority, Use use = Use::always);
  /// A copy that starts at the tensor backend `name`: those ranked above it are left out, and
  /// those below it remain as its fallback. `source` is how an error message refers to the name.
  Registry preferring(std::string_view name, std::string_view source = "backend") const;

  const std::vector<Entry>& entries() const { return entries_; }
  /// The backend that is asked first. Throws Unsupported if there is none.
  const Backend& first() const;
  bool contains(std::string_view name) const;
  /// Throws InvalidArgument, listing the names.
  const std::shared_ptr<Backend>& find(std::string_view name,
                                       std::string_view source = "backend") const;
  /// The backend for a valid node. Throws Unsupported. `declined` gets the name and the reason of
  /// each backend that was asked before it.
  const std::shared_ptr<Backend>& select(const ir::Node& node, InputTypes inputs,
                                         std::vector<std::string>* declined = nullptr) const;

  /// Validates one op and runs it. `outputs` may be given; then they must have the right types and
  /// must not overlap the inputs. Otherwise they are made where the first input is. Tensors that
  /// are not where the backend computes are copied there and back.
  std::vector<Tensor> run(const ops::Op& op, std::span<const Tensor> inputs,
                          std::span<const Tensor> outputs = {}) const;

 private:
  std::vector<Entry> entries_;
};

}  // namespace anybit
#pragma GCC visibility pop
