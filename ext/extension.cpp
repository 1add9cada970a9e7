#include "extension.hpp"

namespace anybit::ext {
namespace {

using Message = anybit_plugin_message;

struct Opened {
  std::unique_ptr<Extension> extension;
  Description description;
  anybit_plugin table;
};

Extension& self(void* context) { return *static_cast<Extension*>(context); }
Device& device(void* context) { return self(context).device(); }

void add_kernels(anybit_plugin& table) {
  table.supports = [](void* context, const anybit_plugin_node* node, Message* message) -> int {
    const char* objection = nullptr;
    const int status = guard(message, [&] { objection = self(context).objection(Node(node)); });
    if (objection != nullptr) anybit_plugin_say(message, objection);
    return status == ANYBIT_PLUGIN_OK && objection == nullptr ? ANYBIT_PLUGIN_SUPPORTED
                                                              : ANYBIT_PLUGIN_DECLINED;
  };
  table.prepare = [](void* context, const anybit_plugin_node* node, anybit_plugin_kernel* kernel,
                     Message* message) {
    return guard(message, [&] {
      std::unique_ptr<Kernel> made = self(context).prepare(Node(node));
      kernel->scratch_bytes = made->scratch_bytes;
      kernel->absorbed = made->absorbed;
      kernel->data = made.release();
    });
  };
  table.packed_bytes = [](void* context, const anybit_plugin_node* node) {
    std::size_t bytes = 0;
    guard(nullptr, [&] { bytes = self(context).packed_bytes(Node(node)); });
    return bytes;
  };
  table.pack = [](void* context, const anybit_plugin_node* node, Message* message) {
    return guard(message, [&] { self(context).pack(Node(node)); });
  };
  table.take_notes = [](void* context, const anybit_plugin_notes* notes) {
    device(context).notes = notes;
  };
  table.release_kernel = [](void* /*context*/, void* kernel) {
    delete static_cast<Kernel*>(kernel);
  };
  table.run = [](void* context, void* kernel, const anybit_plugin_node* node, Message* message) {
    return guard(message, [&] { self(context).run(*static_cast<Kernel*>(kernel), Node(node)); });
  };
  table.run_series = [](void* context, const anybit_plugin_series* series, Message* message) {
    return guard(message, [&] { self(context).run_series(Series(series)); });
  };
}

void add_memory(anybit_plugin& table) {
  table.allocate = [](void* context, size_t bytes) {
    void* buffer = nullptr;
    guard(nullptr, [&] { buffer = device(context).allocate(bytes); });
    return buffer;
  };
  table.free_buffer = [](void* context, void* buffer) { device(context).free(buffer); };
  table.upload = [](void* context, const void* from, void* buffer, size_t offset, size_t bytes,
                    Message* message) {
    return guard(message, [&] { device(context).upload(from, buffer, offset, bytes); });
  };
  table.download = [](void* context, void* buffer, size_t offset, void* to, size_t bytes,
                      Message* message) {
    return guard(message, [&] { device(context).download(buffer, offset, to, bytes); });
  };
  table.copy = [](void* context, void* from, size_t from_offset, void* to, size_t to_offset,
                  size_t bytes, Message* message) {
    return guard(message, [&] { device(context).copy(from, from_offset, to, to_offset, bytes); });
  };
  table.get_memory = [](void* context, anybit_plugin_memory* memory) {
    guard(nullptr, [&] { device(context).get_memory(*memory); });
  };
  table.control_memory = [](void* context, int32_t request, uint64_t limit) {
    guard(nullptr, [&] { device(context).control_memory(request, limit); });
  };
}

}  // namespace

const anybit_plugin* open_extension(std::unique_ptr<Extension> (*make)(), Message* message) {
  // Never destroyed: the driver may be gone by the time static destructors run.
  static Opened* opened = nullptr;
  const int status = guard(message, [&] {
    std::unique_ptr<Extension> extension = make();
    Description description = extension->device().describe();
    opened = new Opened{std::move(extension), std::move(description), {}};
  });
  if (status != ANYBIT_PLUGIN_OK) return nullptr;
  opened->table = {.abi = ANYBIT_PLUGIN_ABI,
                   .capabilities = opened->description.capabilities,
                   .size = sizeof(anybit_plugin),
                   .context = opened->extension.get(),
                   .name = opened->description.name.c_str(),
                   .runtime = opened->description.runtime.c_str(),
                   .accelerator_rank = 0,  // A GPU earns the default on its owner's machine.
                   .capacity = opened->description.capacity,
                   .state_key = opened->extension->revision(),
                   .largest_buffer = opened->description.largest_buffer,
                   .additions = opened->extension->additions(),
                   .driver = opened->description.driver.c_str()};
  add_kernels(opened->table);
  add_memory(opened->table);
  return &opened->table;
}

}  // namespace anybit::ext
