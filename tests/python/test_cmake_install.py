"""What `cmake --install` and CPack give to someone who embeds anybit."""

import re
import shutil
import sys

import pytest
from tokenizers import Tokenizer

import anybit
from checkpoints import ROOT
from command import run
from plugin_builds import BUILD

OUTPUTS = {"quantize": "16384 bytes became 2304", "train": "reached 1.00 -2.00 3.00"}


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """An install that has been moved since."""
    folder = tmp_path_factory.mktemp("install")
    run("cmake", "--install", BUILD, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


@pytest.fixture(scope="module")
def library(prefix):
    return next(prefix.rglob("libanybit.dylib" if sys.platform == "darwin" else "libanybit.so"))


def test_cmake_builds_cpp_and_c_programs_against_the_install_alone(prefix, smollm, tmp_path):
    lines = ["cmake_minimum_required(VERSION 3.22)", "project(user C CXX)"]
    lines.append(f"find_package(anybit {anybit.__version__} REQUIRED)")
    for source in ("generate.cpp", "quantize.cpp", "train.c"):
        name = source.split(".")[0]
        shutil.copy(ROOT / "examples" / source, tmp_path)
        lines.append(f"add_executable({name} {source})")
        lines.append(f"target_link_libraries({name} anybit::anybit)")
    (tmp_path / "CMakeLists.txt").write_text("\n".join(lines))
    run("cmake", "-S", tmp_path, "-B", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", tmp_path / "build")
    for name, output in OUTPUTS.items():
        assert output in run(tmp_path / "build" / name)
    tokenizer = Tokenizer.from_file(str(smollm / "tokenizer.json"))
    prompt = tokenizer.encode("The capital of France is").ids
    answer = run(tmp_path / "build/generate", smollm, *map(str, prompt))
    assert "Paris" in tokenizer.decode([int(token) for token in answer.split()])
    for file in [*prefix.rglob("*.cmake"), *prefix.rglob("*.pc")]:
        assert str(ROOT) not in file.read_text()


def test_pkg_config_builds_a_c_program(library, tmp_path):
    folder = library.parent
    flags = run("pkg-config", "--cflags", "--libs", "anybit", PKG_CONFIG_PATH=f"{folder}/pkgconfig")
    flags = [*flags.split(), f"-Wl,-rpath,{folder}"]
    run("cc", ROOT / "examples/train.c", *flags, "-o", tmp_path / "train")
    assert OUTPUTS["train"] in run(tmp_path / "train")


@pytest.mark.only_on("linux")
def test_the_library_is_versioned_and_exports_the_public_api_and_no_more(prefix, library):
    abi = anybit.__version__.rsplit(".", 1)[0]
    assert f"[libanybit.so.{abi}]" in run("readelf", "--dynamic", library)
    readable = ["--demangle", "--no-recurse-limit"]  # A name that lists every op is a long one.
    symbols = run("nm", "--dynamic", "--defined-only", "--just-symbols", *readable, library)
    symbols = set(symbols.splitlines())

    declared = set(re.findall(r"\b(anybit_\w+)\(", (prefix / "include/anybit.h").read_text()))
    assert {symbol for symbol in symbols if "::" not in symbol} == declared

    headers = "".join(file.read_text() for file in prefix.rglob("*.hpp"))
    words = set(re.findall(r"\w+", re.sub("//.*", "", headers)))
    for symbol in symbols - declared:
        name = re.search(r"anybit(::\w+)+", symbol)
        assert name, symbol
        assert set(name[0].split("::")) <= words, symbol
        assert not re.match(r"anybit::(cache|Routes)\b", name[0]), symbol


@pytest.mark.only_on("linux")
def test_cpack_makes_a_deb_and_an_rpm(tmp_path):
    run("cpack", "--config", BUILD / "CPackConfig.cmake", "-B", tmp_path)
    [deb], [rpm] = tmp_path.glob("anybit*.deb"), tmp_path.glob("anybit*.rpm")
    for listing in (run("dpkg-deb", "--contents", deb), run("rpm", "-qlp", rpm)):
        for name in (
            "libanybit.so.",
            "anybit.h",
            "anybitConfig.cmake",
            "anybit.pc",
            "anybit-check",
        ):
            assert name in listing
        assert "anybit-plugins" not in listing
    assert "libhwy" in run("rpm", "-qp", "--requires", rpm)
