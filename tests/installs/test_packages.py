"""What `make wheel` writes, where there is no compiler."""

import json
import platform
import sys

import pytest

from checkpoints import ROOT, SMOLLM
from command import run
from serving import serve

pytestmark = pytest.mark.only_on("linux")
VERSION = "{}.{}".format(*sys.version_info)
TOOLS = ROOT / f"build/manylinux-{VERSION}"


def venv(folder):
    run(sys.executable, "-m", "venv", folder)


def conda(folder):
    run(sys.executable, ROOT / "scripts/conda_environment.py", folder, f"python={VERSION}", "pip")


@pytest.mark.parametrize("make", [venv, conda])
def test_the_wheel_serves_a_request(make, tmp_path, monkeypatch):
    [wheel] = (ROOT / "build/dist").glob("*manylinux_2_28*.whl")
    make(tmp_path / "env")
    programs = tmp_path / "env/bin"
    with monkeypatch.context() as bare:
        bare.setenv("PATH", str(programs))
        bare.delenv("PYTHONPATH", raising=False)
        run(programs / "python", "-m", "pip", "install", "--only-binary", ":all:", wheel)
        with serve(SMOLLM, program=programs / "anybit") as server:
            question = [{"role": "user", "content": "What is the capital of France?"}]
            answer = server.openai.chat.completions.create(
                model="any", messages=question, temperature=0
            )
    assert "Paris" in answer.choices[0].message.content
    # OpenCL's own compiler, here PoCL's, needs the system's linker.
    assert json.loads(run(programs / "anybit", "check", "opencl", "--op", "relu", "--json"))["ok"]
    for library in (tmp_path / "env").glob("lib/python*/site-packages/anybit/**/*.so*"):
        assert str(ROOT) not in run("readelf", "--dynamic", library)


def test_only_the_kernels_for_avx2_have_avx_vnni():
    """Some CPUs with AVX-512 lack it."""
    code = run("objdump", "--disassemble", "--demangle", ROOT / "build/packages/bin/anybit-check")
    users = [function.partition("\n")[0] for function in code.split("\n\n") if "{vex}" in function]
    assert bool(users) == (platform.machine() == "x86_64")
    assert [name for name in users if "N_AVX2" not in name] == []


def test_the_rpm_runs_on_the_c_library_of_an_old_distribution(tmp_path):
    [rpm] = (ROOT / "build/dist").glob("*.rpm")
    run("rpm", "--install", "--nodeps", "--dbpath", tmp_path / "db", "--prefix", tmp_path, rpm)
    system = TOOLS / f"{platform.machine()}-conda-linux-gnu/sysroot/lib64"
    [loader] = system.glob("ld-linux*")
    # The last two have Highway, and the C++ library that it needs.
    libraries = f"{system}:{tmp_path}/lib64:{TOOLS}/lib/{platform.machine()}-linux-gnu:{TOOLS}/lib"
    command = (loader, "--library-path", libraries)
    assert f"{system}/libc.so.6" in run(*command, "--list", tmp_path / "bin/anybit-check")
    assert ", 0 failed" in run(*command, tmp_path / "bin/anybit-check", "cpu")
    for program in ("bin/anybit-check", "lib64/libanybit.so"):
        assert str(ROOT) not in run("readelf", "--dynamic", tmp_path / program)
