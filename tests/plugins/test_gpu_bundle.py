"""What `make gpu-bundle` writes, moved elsewhere and run with next to no environment."""

import json
import shutil
import subprocess

import pytest

from checkpoints import ROOT

pytestmark = pytest.mark.only_on("linux")


@pytest.fixture
def bundle(tmp_path):
    return shutil.copytree(ROOT / "build/gpu-bundle", tmp_path / "moved bundle")


def report_of(bundle, *options, **environment):
    folder = bundle.parent / "elsewhere"
    folder.mkdir()
    command = [bundle / "run.sh", "--quick", *options]
    environment |= {"TMPDIR": folder, "CUDA_VISIBLE_DEVICES": ""}
    status = subprocess.run(command, cwd=folder, env=environment, check=False).returncode
    assert [file.name for file in folder.iterdir()] == ["anybit-report.json"]
    return status, json.loads((folder / "anybit-report.json").read_text())


def test_checks_and_times_the_cpu_and_the_devices_that_there_are(bundle, tmp_path_factory):
    assert sum(file.stat().st_size for file in bundle.rglob("*")) < 50e6
    status, report = report_of(bundle, POCL_CACHE_DIR=tmp_path_factory.getbasetemp() / "pocl")
    assert (status, report["ok"]) == (0, True)
    assert "there is no CUDA device" in report["machine"]["devices"]["unavailable"]["cuda"]
    assert list(report["opencl"]) == ["kit", "atomics", "models", "products", "speed"]
    assert report["opencl"]["kit"]["passed"] > 0
    assert report["opencl"]["atomics"]["tests"] > 0
    assert {model["quantization"] for model in report["opencl"]["models"]["models"]} > {"gguf"}
    assert report["cpu"]["threads"]["threads"]["1"]["new_tokens_per_s"] > 0


def test_goes_on_past_a_crash(bundle):
    (bundle / "bin/opencl_atomics_test").write_text("#!/bin/sh\nkill -SEGV $$\n")
    status, report = report_of(bundle, "--only", "atomics", "--only", "threads")
    assert (status, report["ok"]) == (1, False)
    assert report["opencl"]["atomics"]["error"] == "Segmentation fault"
    assert report["cpu"]["threads"]["ok"]


def test_an_unknown_part_is_refused(bundle):
    result = subprocess.run([bundle / "run.sh", "--only", "kid"], capture_output=True, check=False)
    assert result.returncode == 2
    assert b"parts: kernels" in result.stderr
