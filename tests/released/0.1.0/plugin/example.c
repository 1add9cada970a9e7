/* A whole backend: rms_norm in float32. Every other node falls back to the CPU.
 * docs/porting.md walks through it. */
#include <anybit/plugin.h>
#include <math.h>

static int supports(void* context, const anybit_plugin_node* node, anybit_plugin_message* why_not) {
  (void)context;
  if (strcmp(node->op, "rms_norm") != 0) {
    anybit_plugin_say(why_not, "it has only rms_norm");
    return ANYBIT_PLUGIN_DECLINED;
  }
  if (node->inputs[0].dtype != ANYBIT_PLUGIN_F32 || node->inputs[1].dtype != ANYBIT_PLUGIN_F32) {
    anybit_plugin_say(why_not, "it takes only f32");
    return ANYBIT_PLUGIN_DECLINED;
  }
  return ANYBIT_PLUGIN_SUPPORTED;
}

/* The node is valid, and is one that `supports` took. So nothing can go wrong here. */
static int run(void* context, void* kernel, const anybit_plugin_node* node,
               anybit_plugin_message* error) {
  (void)context, (void)kernel, (void)error;
  const float* x = node->inputs[0].buffer;
  const float* weight = node->inputs[1].buffer;
  float* out = node->outputs[0].buffer;
  const int64_t size = anybit_plugin_elements(&node->inputs[0]);
  const int64_t width = anybit_plugin_elements(&node->inputs[1]);
  const double eps = anybit_plugin_find(node, "eps")->real;

  for (int64_t row = 0; row < size; row += width) {
    double squares = 0;
    for (int64_t i = 0; i < width; ++i) squares += (double)x[row + i] * x[row + i];
    const double scale = 1 / sqrt(squares / (double)width + eps);
    for (int64_t i = 0; i < width; ++i) out[row + i] = (float)(x[row + i] * scale * weight[i]);
  }
  return ANYBIT_PLUGIN_OK;
}

const anybit_plugin* anybit_plugin_open(uint32_t host_abi, anybit_plugin_message* message) {
  static const anybit_plugin table = {
      .abi = ANYBIT_PLUGIN_ABI,
      .size = sizeof(anybit_plugin),
      .capabilities = ANYBIT_PLUGIN_TENSOR,
      .name = "example",
      .runtime = "example (plain C)",
      .supports = supports,
      .run = run,
  };
  (void)host_abi, (void)message;
  return &table;
}
