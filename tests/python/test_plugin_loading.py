"""Finding, loading and checking plug-ins. None of this needs an SDK."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import anybit
from checkpoints import ROOT
from command import anybit_command, anybit_json, assert_one_line_error
from plugin_builds import build_plugin, install

ACCELERATED = (".run = run,", ".run = run, .accelerator_rank = 99,")
GREEDY = ("--precision", "exact", "--max-tokens", 12)


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    return build_plugin(tmp_path_factory.mktemp("plug ins é") / "example.so")


def plugin_status(report, name):
    return next(plugin for plugin in report["plugins"] if plugin["name"] == name)


def test_the_example_runs_the_default_model_through_fallback(example, smollm):
    arguments = ("run", smollm, "What is a computer?", *GREEDY, "--explain")
    result = anybit_json(*arguments, "--backend", "example", ANYBIT_BACKEND_PLUGINS=str(example))
    assert result["tokens"] == anybit_json(*arguments, "--backend", "cpu")["tokens"]
    assert len(result["tokens"]) == 12
    by_op = {place["op"]: place for place in result["placements"]}
    assert (by_op["rms_norm"]["backend"], by_op["rms_norm"]["nodes"]) == ("example", 61)
    assert by_op["paged_attention"]["backend"] == "cpu"
    assert by_op["paged_attention"]["declined"] == ["example: it has only rms_norm"]
    assert result["copied"]["output"] == {"to_device": 0, "to_host": 0}


def test_explain_is_a_table_on_standard_error(example, tiny):
    variables = {"ANYBIT_BACKEND_PLUGINS": str(example.parent), "ANYBIT_TENSOR_BACKEND": "EXAMPLE"}
    result = anybit_command("run", tiny, "Hi", "--explain", **variables)
    rows = [line.split(maxsplit=3) for line in result.stderr.decode().splitlines()]
    assert ["rms_norm", "3", "example"] in rows
    assert ["rope_table", "1", "cpu", "example: it has only rms_norm"] in rows
    assert b"bytes copied" in result.stderr
    assert result.stdout == anybit_command("run", tiny, "Hi", **variables).stdout


def test_check_counts_only_what_the_plugin_ran(example):
    report = anybit_json("check", example)
    assert report["ok"]
    assert {op for op, counts in report["ops"].items() if counts["passed"]} == {"rms_norm"}
    assert report["ops"]["rms_norm"]["declined"] > 0
    assert anybit_command("check", example, "--op", "relu").returncode == 1
    assert b"rms_norm(x, weight; eps)" in anybit_command("check", "--list").stdout


def test_check_fails_a_wrong_plugin_also_without_python(tmp_path, example):
    wrong = build_plugin(tmp_path / "wrong.so", ("(double)width + eps", "(double)width"))
    ours = anybit_command("check", wrong)
    native = install(tmp_path, "tools") / "bin/anybit-check"
    theirs = subprocess.run([native, wrong], capture_output=True, check=False)
    assert (ours.returncode, ours.stdout) == (theirs.returncode, theirs.stdout)
    assert ours.returncode == 1
    assert b"rms_norm(x f32[2, 9], weight f32[9]): result 0 has" in ours.stdout
    assert subprocess.run([native, example], capture_output=True, check=False).returncode == 0


def test_only_a_real_accelerator_becomes_the_default(tmp_path, example):
    info = anybit_json("info", ANYBIT_BACKEND_PLUGINS=str(example))
    assert plugin_status(info, "example")["failure"] is None
    assert info["default_backend"] != "example"
    variables = {"ANYBIT_BACKEND_PLUGINS": str(build_plugin(tmp_path / "gpu.so", ACCELERATED))}
    assert anybit_json("info", **variables)["default_backend"] == "example"
    assert anybit_json("info", **variables, ANYBIT_TENSOR_BACKEND="cpu")["default_backend"] == "cpu"


def test_a_plugin_loads_by_a_call(tmp_path, example):
    failing = ("return ANYBIT_PLUGIN_OK;", 'anybit_plugin_say(error, "on fire"); return 1;')
    file = build_plugin(tmp_path / "gpu.so", ACCELERATED, failing)
    script = f"""
import anybit, numpy as np, pytest
x = np.ones(3, np.float32)
anybit.rms_norm(x, x)
assert anybit.load_plugin({str(file)!r}) == anybit.load_plugin({str(file)!r}) == "example"
with pytest.raises(anybit.Error, match="rms_norm: backend 'example' failed: on fire"):
    anybit.rms_norm(x, x)
with pytest.raises(anybit.Error, match="already is a backend 'example'"):
    anybit.load_plugin({str(example)!r})
assert anybit.relu(x).tolist() == [1, 1, 1]
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        ((".abi = ANYBIT_PLUGIN_ABI", ".abi = 7"), "ABI 7"),
        (("return &table;", 'anybit_plugin_say(message, "no card"); return NULL;'), "no card"),
        (("return &table;", "extern int gone; return gone ? &table : NULL;"), "does not load"),
        (("anybit_plugin_open", "another_name"), "does not export"),
        ((".run = run,", ""), "lacks supports or run"),
        (('.name = "example"', '.name = "CPU"'), "already is a backend"),
        ("text", "does not load"),
        ("cut", "cut off" if sys.platform == "linux" else "does not load"),
        (None, "no such file"),
    ],
)
def test_a_plugin_that_fails_is_reported_and_harms_nothing(tmp_path, example, tiny, edit, cause):
    file = tmp_path / "broken.so"
    if edit == "text":
        file.write_text("not a library")
    elif edit == "cut":
        file.write_bytes(example.read_bytes()[:3000])
    elif edit:
        build_plugin(file, edit)
    variables = {"ANYBIT_BACKEND_PLUGINS": f"{file}:{example}"}
    info = anybit_command("info", **variables).stdout.decode()
    assert cause in next(line for line in info.splitlines() if line.startswith("plug-in broken:"))
    assert anybit_json("run", tiny, "Hi", "--backend", "example", **variables)["tokens"]
    assert_one_line_error(
        anybit_command("run", tiny, "Hi", "--backend", "broken", **variables), cause
    )
    if "already" not in cause:
        assert_one_line_error(anybit_command("check", file), cause)


def test_a_moved_install_finds_its_plugins_and_none_in_the_working_directory(tmp_path, example):
    install(tmp_path / "first", "tools", "plugins")
    package = tmp_path / "first/site/anybit"
    shutil.copytree(Path(anybit.__file__).parent, package)
    for folder in (tmp_path / "first").glob("*/**/anybit-plugins"):
        shutil.copy(example, folder)
    moved = (tmp_path / "first").rename(tmp_path / "moved é")
    work = tmp_path / "work/bin"
    stray = build_plugin(tmp_path / "stray.so", ('"example"', '"stray"'))
    for folder in (work, work / "anybit-plugins", work.parent / "lib/anybit-plugins"):
        folder.mkdir(parents=True)
        shutil.copy(stray, folder)

    def run(*command):
        variables = os.environ | {"ANYBIT_BACKEND_PLUGINS": ":", "PATH": str(moved / "bin")}
        return subprocess.run(command, cwd=work, env=variables, capture_output=True, check=False)

    assert run("anybit-check", "example").returncode == 0
    assert b"must be one of" in run("anybit-check", "stray").stderr
    script = f"import sys; sys.path.insert(0, {str(moved / 'site/anybit')!r}); import _core; "
    found = run(sys.executable, "-S", "-c", script + "print(_core.plugins())").stdout.decode()
    assert str(moved / "site/anybit/anybit-plugins/example.so") in found
    assert "stray" not in found


def test_mlx_without_mlx_runs_on_the_reference(tmp_path, tiny):
    source = ROOT / "ext/mlx/without_mlx.c"
    stub = tmp_path / "anybit_mlx.so"
    subprocess.run(["cc", "-shared", "-fPIC", f"-I{ROOT}/include", source, "-o", stub], check=True)
    variables = {"ANYBIT_BACKEND_PLUGINS": str(stub), "ANYBIT_TENSOR_BACKEND": "mlx"}
    result = anybit_json("run", tiny, "Hi", *GREEDY, **variables)
    assert result["runtime"] == "reference (built without MLX)"
    assert result["tokens"] == anybit_json("run", tiny, "Hi", *GREEDY, "--backend", "cpu")["tokens"]
    assert b"FAILED: 0 cases passed on mlx itself" in anybit_command("check", stub).stdout
