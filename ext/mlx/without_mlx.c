/* The `mlx` backend in a build without MLX. It hands every tensor op to the reference, so that a
 * program which asks for `mlx` runs anywhere. */
#include <anybit/plugin.h>

static int supports(void* context, const anybit_plugin_node* node, anybit_plugin_message* message) {
  (void)context, (void)node, (void)message;
  return ANYBIT_PLUGIN_ON_REFERENCE;
}

static int run(void* context, void* kernel, const anybit_plugin_node* node,
               anybit_plugin_message* message) {
  (void)context, (void)kernel, (void)node;
  anybit_plugin_say(message, "it was built without MLX");
  return ANYBIT_PLUGIN_ERROR;
}

const anybit_plugin* anybit_plugin_open(uint32_t host_abi, anybit_plugin_message* message) {
  static const anybit_plugin table = {
      .abi = ANYBIT_PLUGIN_ABI,
      .size = sizeof(anybit_plugin),
      .capabilities = ANYBIT_PLUGIN_TENSOR,
      .name = "mlx",
      .runtime = "reference (built without MLX)",
      .tensor_type = "mlx",
      .supports = supports,
      .run = run,
  };
  (void)host_abi, (void)message;
  return &table;
}
