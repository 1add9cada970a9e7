#include "runtime/weight_store.hpp"

#include <map>

#include "core/process_wide.hpp"
#include "runtime/plugin/node_view.hpp"

namespace anybit {
namespace {

struct Entries : std::map<Digest, std::weak_ptr<const Tensor>> {};

/// Takes its key out of the store when the last holder lets go.
struct Entry {
  Digest key;
  Tensor tensor;

  ~Entry() {
    const ProcessWide<Entries> entries;
    const auto found = entries->find(key);
    if (found != entries->end() && found->second.expired()) entries->erase(found);
  }
};

std::shared_ptr<const Tensor> look_up(const Digest& key) {
  const ProcessWide<Entries> entries;
  const auto found = entries->find(key);
  return found == entries->end() ? nullptr : found->second.lock();
}

}  // namespace

std::shared_ptr<const Tensor> share_weights(const Digest& key, FunctionRef<Tensor()> make) {
  if (std::shared_ptr<const Tensor> known = look_up(key)) return known;
  // Without the lock, since it takes long. Of two threads that get here, the first to finish wins.
  const auto entry = std::make_shared<Entry>();
  entry->key = key;
  entry->tensor = make();
  std::shared_ptr<const Tensor> made(entry, &entry->tensor);

  const ProcessWide<Entries> entries;
  std::weak_ptr<const Tensor>& place = (*entries)[key];
  if (std::shared_ptr<const Tensor> other = place.lock()) return other;
  place = made;
  return made;
}

Digest fingerprint_of(const ops::Op& op) {
  Digest result = Digest::of(ops::name(op));
  const auto add = [&](auto values) { result = result.then(Digest::of(std::as_bytes(values))); };
  for (const anybit_plugin_attribute& attribute : plugin::attributes_of(op)) {
    result = result.then(Digest::of(attribute.name));
    add(std::span(&attribute.integer, 1));
    add(std::span(&attribute.real, 1));
    if (attribute.text != nullptr) result = result.then(Digest::of(attribute.text));
    if (attribute.integers != nullptr) add(std::span(attribute.integers, attribute.count));
    if (attribute.reals != nullptr) add(std::span(attribute.reals, attribute.count));
  }
  return result;
}

Digest fingerprint_of(const Tensor& tensor, const std::optional<Digest>& known) {
  const std::span dimensions(tensor.shape().begin(), tensor.shape().end());
  const Digest type =
      Digest::of(to_string(tensor.dtype())).then(Digest::of(std::as_bytes(dimensions)));
  if (known) return type.then(*known);
  const Tensor here = tensor.to(nullptr);
  return type.then(Digest::of(std::span<const std::byte>(here.raw(), here.bytes())));
}

}  // namespace anybit
