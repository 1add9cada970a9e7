"""What `make wheel` writes, where there is no compiler."""

import json
import platform
import sys

import pytest

from checkpoints import ROOT, SMOLLM
from command import run
from serving import serve

pytestmark = pytest.mark.only_on("linux")
TOOLS = ROOT / "build/manylinux-3.12"


def with_pip(programs, wheel):
    return [programs / "python", "-m", "pip", "install", "--only-binary", ":all:", wheel]


def with_uv(programs, wheel):
    return [
        programs / "uv",
        "tool",
        "install",
        "--no-build",
        "--python",
        programs / "python",
        wheel,
    ]


def with_pipx(programs, wheel):
    return [programs / "pipx", "install", wheel]


@pytest.mark.parametrize(
    ("install", "packages"),
    [(with_pip, "python=3.12 pip"), (with_uv, "python=3.14 uv"), (with_pipx, "python=3.13 pipx")],
)
def test_the_wheel_serves_a_request(install, packages, tmp_path, monkeypatch):
    [wheel] = (ROOT / "build/dist").glob("*-abi3-*manylinux_2_28*.whl")
    run(sys.executable, ROOT / "scripts/conda_environment.py", tmp_path / "env", *packages.split())
    programs = tmp_path / "env/bin"
    for name in ("UV_TOOL_DIR", "PIPX_HOME"):
        monkeypatch.setenv(name, str(tmp_path / "env/tools"))
    for name in ("UV_TOOL_BIN_DIR", "PIPX_BIN_DIR"):
        monkeypatch.setenv(name, str(programs))
    with monkeypatch.context() as bare:
        bare.setenv("PATH", str(programs))
        bare.delenv("PYTHONPATH", raising=False)
        run(*install(programs, wheel))
        with serve(SMOLLM, program=programs / "anybit") as server:
            question = [{"role": "user", "content": "What is the capital of France?"}]
            answer = server.openai.chat.completions.create(
                model="any", messages=question, temperature=0
            )
            assert server.http.get("/page/main.js").status_code == 200
    plugins = json.loads(run(programs / "anybit", "info", "--json"))["plugins"]
    assert {"opencl", "cuda"} <= {plugin["name"] for plugin in plugins}
    assert list(tmp_path.glob("env/**/anybit/text/templates/*.jinja"))
    assert "Paris" in answer.choices[0].message.content
    # OpenCL's own compiler, here PoCL's, needs the system's linker.
    assert json.loads(run(programs / "anybit", "check", "opencl", "--op", "relu", "--json"))["ok"]
    for library in (tmp_path / "env").glob("**/site-packages/anybit/**/*.so*"):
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
