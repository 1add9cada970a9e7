#include "anybit/runtime/registry.hpp"

#include <algorithm>
#include <utility>

#include "core/text.hpp"
#include "runtime/run_once.hpp"

namespace anybit {

void Registry::add(std::shared_ptr<Backend> backend, int priority, Use use) {
  if (!backend) throw InvalidArgument("registry: the backend is null");
  if (contains(backend->name()))
    throw InvalidArgument(concat("registry: there already is a backend '", backend->name(), "'"));
  const auto place = std::find_if(entries_.begin(), entries_.end(),
                                  [&](const Entry& entry) { return entry.priority < priority; });
  entries_.insert(place, {std::move(backend), priority, use});
}

const Backend& Registry::first() const {
  const auto found = std::ranges::find(entries_, Use::always, &Entry::use);
  if (found == entries_.end()) throw Unsupported("registry: it has no backend");
  return *found->backend;
}

bool Registry::contains(std::string_view name) const {
  return std::any_of(entries_.begin(), entries_.end(), [&](const Entry& entry) {
    return equal_ignoring_case(entry.backend->name(), name);
  });
}

const std::shared_ptr<Backend>& Registry::find(std::string_view name,
                                               std::string_view source) const {
  std::vector<std::string> names;
  for (const Entry& entry : entries_) {
    if (equal_ignoring_case(names.emplace_back(entry.backend->name()), name)) return entry.backend;
  }
  throw InvalidArgument(concat(source, " is '", name, "', but must be one of: ", join(names)));
}

Registry Registry::preferring(std::string_view name, std::string_view source) const {
  const std::shared_ptr<Backend>& first = find(name, source);
  if (!first->capabilities().tensor) {
    throw InvalidArgument(concat(source, " is '", name, "', which runs no tensor ops"));
  }
  Registry result;
  for (const Entry& entry : entries_) {
    if (entry.backend == first || (!result.entries_.empty() && entry.use == Use::always))
      result.entries_.push_back({entry.backend, entry.priority});
  }
  return result;
}

const std::shared_ptr<Backend>& Registry::select(const ir::Node& node, InputTypes inputs,
                                                 std::vector<std::string>* declined) const {
  for (const auto& [backend, priority, use] : entries_) {
    if (use != Use::always) continue;
    if (backend->supports(node, inputs)) return backend;
    if (declined != nullptr)
      declined->push_back(concat(backend->name(), ": ", backend->why_not(node, inputs)));
  }
  throw Unsupported(concat(node.name(), ": no registered backend supports this node"));
}

std::vector<Tensor> Registry::run(const ops::Op& op, std::span<const Tensor> inputs,
                                  std::span<const Tensor> outputs) const {
  const ir::Node node(op);
  return run_once(node, inputs, outputs,
                  [&](InputTypes types) -> const Backend& { return *select(node, types); });
}

}  // namespace anybit
