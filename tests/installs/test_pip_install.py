"""Installs into an empty environment outside the checkout. Each one compiles anybit."""

import json
import sys
from pathlib import Path

import pytest

from checkpoints import ROOT, SMOLLM
from command import run


def sdist(folder):
    build = f"from scikit_build_core import build; build.build_sdist({str(folder)!r})"
    run(sys.executable, "-c", build, cwd=ROOT)
    return next(folder.glob("*.tar.gz"))


def wheel(folder):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", sdist(folder), cwd=folder)
    return next(folder.glob("*.whl"))


def git_url(_folder):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, sdist, git_url])
def test_the_installed_command_generates_text(source, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    if source is not wheel:  # One build with every instruction set is enough.
        skipped = "HWY_AVX3|HWY_AVX3_DL|HWY_SSE4|HWY_SSSE3"
        monkeypatch.setenv("SKBUILD_CMAKE_DEFINE", f"ANYBIT_SKIP_CPU_TARGETS={skipped}")
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    run("env/bin/pip", "install", source(tmp_path), cwd=tmp_path)
    prompt = "What is the capital of France?"
    answer = json.loads(run("env/bin/anybit", "run", SMOLLM, prompt, "--json", cwd=tmp_path))
    assert "Paris" in answer["text"]

    if sys.platform != "linux":
        return
    module = next((tmp_path / "env").rglob("anybit/_core*.so"))
    for line in run("ldd", module, cwd=tmp_path).splitlines():
        name, *rest = line.split()
        if not Path(name).name.startswith(
            ("linux-", "ld-", "libc.", "libm.", "libstdc++", "libgcc")
        ):
            assert Path(rest[1]).is_relative_to(module.parent), line
