"""A GPU earns the default on its owner's machine. The example plug-in stands in for one."""

import os

import pytest

from command import anybit_command, anybit_json
from plugin_builds import build_plugin

# It takes only the f32 products that are timed, which no case of the kit has. It is fast because it
# remembers their results.
TAKES = """
  if (strcmp(node->op, "quantized_matmul") == 0)
    return anybit_plugin_find(node, "shape")->integers[0] == 4096 &&
           anybit_plugin_input(node, "codes")->dtype == ANYBIT_PLUGIN_F32 && !getenv("NONE");
  if (strcmp(node->op, "rms_norm") != 0) {"""
PRODUCT = """#include <math.h>
#include <stdlib.h>
int usleep(unsigned);
typedef float Eight __attribute__((vector_size(32), aligned(4)));
static int multiply(const anybit_plugin_node* node) {
  static struct { float key, results[4096]; } known[4096];
  const float* x = node->inputs[0].buffer;
  const Eight* weights = anybit_plugin_input(node, "codes")->buffer;
  float* out = node->outputs[0].buffer;
  usleep(getenv("SLOW") ? 50000 : 0);
  for (int row = 0; row < node->inputs[0].shape[0]; ++row, x += 4096, out += 4096) {
    float key = 0;
    for (int k = 0; k < 16; ++k) key += x[k] / (k + 1.1f);
    int i = 0;
    while (known[i].key != 0 && known[i].key != key) ++i;
    for (int n = 0; known[i].key == 0 && !getenv("IDLE") && n < 4096; ++n) {
      Eight sums = {0};
      for (int k = 0; k < 512; ++k) sums += ((const Eight*)x)[k] * weights[512 * n + k];
      for (int j = 0; j < 8; ++j) known[i].results[n] += sums[j];
    }
    known[i].key = key;
    memcpy(out, known[i].results, sizeof(known[i].results));
  }
  return ANYBIT_PLUGIN_OK;
}"""
RUN = """
  if (strcmp(node->op, "quantized_matmul") == 0) return multiply(node);
  (void)context, (void)kernel, (void)error;"""


@pytest.fixture
def gpu(tmp_path, monkeypatch):
    plugin = build_plugin(
        tmp_path / "example.so",
        ("#include <math.h>", PRODUCT),
        ('\n  if (strcmp(node->op, "rms_norm") != 0) {', TAKES),
        ("\n  (void)context, (void)kernel, (void)error;", RUN),
        ("+ eps);", '+ eps) * (getenv("WRONG") ? 2 : 1);'),
        ("ANYBIT_PLUGIN_TENSOR,", "ANYBIT_PLUGIN_TENSOR | ANYBIT_PLUGIN_GPU,"),
        ("static const anybit_plugin table", "static anybit_plugin table"),
        ("  return &table;", '  table.driver = getenv("DRIVER");\n  return &table;'),
    )
    monkeypatch.setenv("ANYBIT_BACKEND_PLUGINS", str(plugin))
    return plugin


def default(**variables):
    return anybit_json("info", **variables)["default_backend"]


def test_a_command_says_once_that_a_gpu_was_found(gpu, tiny):
    def is_told(*options, **variables):
        result = anybit_command("run", tiny, "Hi", "--max-tokens", 1, *options, **variables)
        assert result.returncode == 0
        return b"`anybit check example`" in result.stderr

    assert not is_told("--backend", "cpu")
    assert [is_told(), is_told(), is_told(DRIVER="2")] == [True, False, True]
    assert default() == "cpu"


def test_a_gpu_that_passes_and_is_faster_is_the_default_for_its_driver_and_build(gpu):
    assert anybit_json("check", "example", "--op", "rms_norm")["verdict"] is None
    assert default() == "cpu"
    assert "is faster" in anybit_json("check", "example")["verdict"]
    assert [default(), default(DRIVER="2"), default(ANYBIT_TENSOR_BACKEND="cpu")] == [
        "example",
        "cpu",
        "cpu",
    ]

    built = gpu.stat().st_mtime_ns
    os.utime(gpu, ns=(0, 0))
    assert default() == "cpu"
    os.utime(gpu, ns=(built, built))
    assert default() == "example"

    assert (
        b"not the default, since it failed" in anybit_command("check", "example", WRONG="1").stdout
    )
    assert default() == "cpu"


@pytest.mark.parametrize(
    ("mode", "reason"), [("SLOW", "was not faster"), ("IDLE", "failed"), ("NONE", "takes none")]
)
def test_a_gpu_that_loses_is_not_the_default_and_is_not_offered_again(gpu, tiny, mode, reason):
    assert reason.encode() in anybit_command("check", "example", **{mode: "1"}).stdout
    assert default() == "cpu"
    assert b"GPU" not in anybit_command("run", tiny, "Hi", "--max-tokens", 1).stderr
