"""A GPU earns the default on its owner's machine. The example plug-in stands in for one."""

import os

import pytest

from command import anybit_command, anybit_json
from plugin_builds import build_plugin

# It takes only the products that are timed, which no case of the kit has, and leaves them undone.
PRODUCTS = """
  if (strcmp(node->op, "quantized_matmul") == 0)
    return anybit_plugin_find(node, "shape")->integers[0] == 4096;
  if (strcmp(node->op, "rms_norm") != 0) {"""
RUN = """
  if (strcmp(node->op, "quantized_matmul") == 0) return usleep(getenv("SLOW") ? 5000 : 0), 0;
  (void)context, (void)kernel, (void)error;"""


@pytest.fixture
def gpu(tmp_path, monkeypatch):
    plugin = build_plugin(
        tmp_path / "example.so",
        ("#include <math.h>", "#include <math.h>\n#include <stdlib.h>\nint usleep(unsigned);"),
        ('\n  if (strcmp(node->op, "rms_norm") != 0) {', PRODUCTS),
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


def test_a_gpu_that_is_slower_is_not_the_default_and_is_not_offered_again(gpu, tiny):
    assert "not faster" in anybit_json("check", "example", SLOW="1")["verdict"]
    assert default() == "cpu"
    assert b"GPU" not in anybit_command("run", tiny, "Hi", "--max-tokens", 1).stderr
