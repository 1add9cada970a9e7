// anybit/plugin.h as C++, for the plug-ins in this folder: implement `Extension`, and pass it to
// `open_extension`. Exceptions become statuses here.
#pragma once

#include <anybit/plugin.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <new>
#include <stdexcept>
#include <string>
#include <string_view>

namespace anybit::ext {

using Tensor = anybit_plugin_tensor;

inline bool given(const Tensor& tensor) { return tensor.dtype != ANYBIT_PLUGIN_ABSENT; }
inline std::int64_t size(const Tensor& tensor) { return anybit_plugin_elements(&tensor); }
constexpr std::int64_t ceil_div(std::int64_t count, std::int64_t unit) {
  return (count + unit - 1) / unit;
}

/// The product of the dimensions in [first, last).
inline std::int64_t product(const Tensor& tensor, std::int64_t first, std::int64_t last) {
  std::int64_t result = 1;
  for (std::int64_t axis = first; axis < last; ++axis) result *= tensor.shape[axis];
  return result;
}

/// Seen as a matrix, the last dimension gives the columns and all others the rows.
inline std::int64_t rows(const Tensor& tensor) { return product(tensor, 0, tensor.rank - 1); }
inline std::int64_t columns(const Tensor& tensor) {
  return tensor.rank == 0 ? 1 : tensor.shape[tensor.rank - 1];
}

class Node {
 public:
  explicit Node(const anybit_plugin_node* node) : node_(node) {}

  std::string_view op() const { return node_->op; }
  const Tensor& in(const char* name) const {
    if (const Tensor* found = anybit_plugin_input(node_, name)) return *found;
    throw std::runtime_error(std::string("the node has no input ") + name);
  }
  /// The first output, or the one of this name.
  const Tensor& out() const { return *node_->outputs; }
  const Tensor& out(std::string_view name) const {
    for (std::size_t i = 0; i < node_->output_count; ++i) {
      if (node_->output_names[i] == name) return node_->outputs[i];
    }
    throw std::runtime_error("the node has no output " + std::string(name));
  }
  const Tensor& scratch() const { return node_->scratch; }
  /// It has no buffer unless the node's weights are packed.
  const Tensor& packed() const { return node_->packed; }
  const anybit_plugin_node& raw() const { return *node_; }

  bool has(const char* name) const { return anybit_plugin_find(node_, name) != nullptr; }
  const anybit_plugin_attribute& attribute(const char* name) const {
    if (const anybit_plugin_attribute* found = anybit_plugin_find(node_, name)) return *found;
    throw std::runtime_error(std::string("the node has no attribute ") + name);
  }
  std::int64_t integer(const char* name) const { return attribute(name).integer; }
  bool flag(const char* name) const { return integer(name) != 0; }
  double real(const char* name) const { return attribute(name).real; }
  std::string_view text(const char* name) const { return attribute(name).text; }

 private:
  const anybit_plugin_node* node_;
};

/// A node that is ready to run, for the types that it was prepared with or fewer rows.
class Kernel {
 public:
  virtual ~Kernel() = default;
  virtual void run(Node node) = 0;

  std::size_t scratch_bytes = 0;
  /// Bit i: it has made its own form of constant input i, such as packed weights, and needs the
  /// original no more.
  std::uint64_t absorbed = 0;
};

class Series {
 public:
  using Key = std::array<std::uint64_t, 2>;
  explicit Series(const anybit_plugin_series* series) : series_(series) {}

  Key key() const { return std::to_array(series_->key); }
  /// Calls `visit(kernel, node)` for each in turn. The node is valid during that call.
  template <class Visitor>
  void for_each(const Visitor& visit) const {
    for (std::size_t i = 0; i < series_->count; ++i) {
      void* kernel = nullptr;
      const anybit_plugin_node* node = series_->node_at(series_->host, i, &kernel);
      if (node == nullptr) throw std::runtime_error("anybit gave no node");
      visit(*static_cast<Kernel*>(kernel), Node(node));
    }
  }

 private:
  const anybit_plugin_series* series_;
};

constexpr std::uint32_t tensor_capabilities(bool on_gpu) {
  return ANYBIT_PLUGIN_TENSOR | (on_gpu ? std::uint32_t{ANYBIT_PLUGIN_GPU} : 0U);
}

struct Description {
  std::string name;
  std::string runtime;
  std::uint64_t capacity = 0;
  std::uint64_t largest_buffer = 0;
  std::uint32_t capabilities = ANYBIT_PLUGIN_TENSOR;
  /// The version of the device's driver.
  std::string driver;
};

/// A device, and its memory.
class Device {
 public:
  virtual ~Device() = default;
  virtual Description describe() const = 0;
  /// Throws if there is no room.
  virtual void* allocate(std::size_t bytes) = 0;
  virtual void free(void* buffer) noexcept = 0;
  virtual void upload(const void* from, void* buffer, std::size_t offset, std::size_t bytes) = 0;
  virtual void download(void* buffer, std::size_t offset, void* to, std::size_t bytes) = 0;
  virtual void copy(void* from, std::size_t from_offset, void* to, std::size_t to_offset,
                    std::size_t bytes) = 0;
  virtual void get_memory(anybit_plugin_memory& /*memory*/) {}
  virtual void control_memory(std::int32_t /*request*/, std::uint64_t /*limit*/) {}

  /// Null unless the plug-in was loaded from a file.
  const anybit_plugin_notes* notes = nullptr;
};

class Extension {
 public:
  virtual ~Extension() = default;
  virtual Device& device() = 0;
  /// The table's `state_key`, which must change when the kernels' bits do.
  virtual const char* revision() const { return nullptr; }
  /// Why it declines the node; null if it takes it.
  virtual const char* objection(Node node) const = 0;
  /// These three are as in the table.
  virtual const char* const* additions() const { return nullptr; }
  virtual std::size_t packed_bytes(Node /*node*/) { return 0; }
  virtual void pack(Node /*node*/) {}
  /// The inputs that never change have their buffers.
  virtual std::unique_ptr<Kernel> prepare(Node node) = 0;
  virtual void run(Kernel& kernel, Node node) { kernel.run(node); }
  virtual void run_series(const Series& series) {
    series.for_each([](Kernel& kernel, Node node) { kernel.run(node); });
  }
};

template <class Body>
int guard(anybit_plugin_message* message, const Body& body) noexcept {
  anybit_plugin_message unread;
  if (message == nullptr) message = &unread;
  try {
    body();
    return ANYBIT_PLUGIN_OK;
  } catch (const std::bad_alloc&) {
    anybit_plugin_say(message, "out of memory");
    return ANYBIT_PLUGIN_OUT_OF_MEMORY;
  } catch (const std::exception& error) {
    anybit_plugin_say(message, error.what());
  } catch (...) {
    anybit_plugin_say(message, "an unknown exception");
  }
  return ANYBIT_PLUGIN_ERROR;
}

/// The body of `anybit_plugin_open`. `make` throws if there is no device.
const anybit_plugin* open_extension(std::unique_ptr<Extension> (*make)(),
                                    anybit_plugin_message* message);

}  // namespace anybit::ext
