"""The rules of docs/architecture.md, checked from the #include lines and the imports."""

import ast
import graphlib
import re
from collections import Counter
from pathlib import Path

from checkpoints import ROOT

LAYERS = ["core", "ops", "runtime", "backends/reference", "backends/cpu", "backends", "io", "llm"]
LAYERS += ["quantize"]
SOURCES = [
    file
    for folder in ("src", "include/anybit")
    for file in (ROOT / folder).rglob("*")
    if file.suffix in (".cpp", ".hpp", ".h")
]


def layer(path):
    """The rank of a path. The API, and the headers that gather it, come last."""
    path = re.sub(r"^(src/|include/)?(anybit/)?", "", str(path))
    if path == "backends/builtin.hpp":  # Declares what the two built-in backends define.
        path = "backends/reference/"
    if path == "plugin.h":
        path = "runtime/"
    return next((i for i, name in enumerate(LAYERS) if path.startswith(name + "/")), len(LAYERS))


def includes(file, brackets='""'):
    return re.findall(rf"^#include {brackets[0]}(.*){brackets[1]}", file.read_text(), re.MULTILINE)


def test_a_layer_includes_only_those_before_it():
    assert len(SOURCES) > 50
    for file in SOURCES:
        for header in includes(file):
            assert layer(header) <= layer(file.relative_to(ROOT)), (file, header)


def test_public_headers_need_no_private_ones():
    for file in (ROOT / "include").rglob("*.h*"):
        assert all(header.startswith("anybit/") for header in includes(file)), file
        assert not any("/" in header for header in includes(file, "<>")), file


def test_the_model_runner_has_no_private_path_to_kernels():
    for file in (*(ROOT / "src/llm").rglob("*.?pp"), *(ROOT / "src/quantize").iterdir()):
        backends = {header for header in includes(file) if "backends/" in header}
        assert backends <= {"anybit/backends/platform.hpp"}, file  # That has only registries.


def test_libraries_stay_in_their_layers_and_no_sdk_is_included():
    homes = {"hwy/": "src/backends/cpu/", "nlohmann/": "src/io/", "xxhash": "src/core/"}
    for file in SOURCES:
        for header in includes(file, "<>") + includes(file):
            assert not re.search(
                r"(?i)mlx|cuda|sycl|opencl|\bCL/|metal|intrin\.h|arm_neon", header
            ), file
            for library, home in homes.items():
                assert not header.startswith(library) or file.is_relative_to(ROOT / home), file


def test_plugins_see_only_the_public_headers_and_the_core_none_of_theirs():
    for file in (ROOT / "ext").rglob("*.[ch]*"):
        for header in includes(file):
            assert (ROOT / "ext" / header).exists() or (file.parent / header).exists(), file
            assert ".." not in header, file
    for file in SOURCES:
        for header in includes(file):
            assert (ROOT / "src" / header).exists() or (ROOT / "include" / header).exists(), file
    header = ROOT / "include/anybit/plugin.h"
    assert not includes(header)
    assert all(name.startswith("std") or name == "string.h" for name in includes(header, "<>"))


PACKAGE = ROOT / "python/anybit"
PYTHON_LAYERS = ["choices", "_core", "system", "ops", "bnb", "torch", "media", "text", "hub", "llm"]
PYTHON_LAYERS += [
    "quantizing",
    "training",
    "__init__",
    "protocols",
    "host",
    "server",
    "batch",
    "cli",
    "__main__",
]


def python_imports():
    """By module, the package's modules that it imports anywhere, for types too."""
    files = {
        ".".join(file.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): file
        for file in PACKAGE.rglob("*.py*")
        if file.suffix in (".py", ".pyi")
    }

    def module(name):
        name = name.removeprefix("anybit").lstrip(".")
        return name if name in files else name.rpartition(".")[0] or "__init__"

    def imported(node):
        prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        names = (prefix + alias.name for alias in node.names)
        return {module(name) for name in names if name.partition(".")[0] == "anybit"}

    return {
        name: {
            other
            for node in ast.walk(ast.parse(file.read_text()))
            if isinstance(node, ast.Import | ast.ImportFrom)
            for other in imported(node)
        }
        for name, file in files.items()
    }


def test_python_imports_only_from_the_layers_before_it_and_never_in_a_circle():
    imports = python_imports()
    assert "llm.engine" in imports["llm.model"]
    for name, others in imports.items():
        for other in others:
            own, its = (PYTHON_LAYERS.index(one.partition(".")[0]) for one in (name, other))
            assert its <= own, (name, other)
    graphlib.TopologicalSorter(imports).prepare()


def private_names(file):
    """Its constants, and the functions and types in its unnamed namespaces."""
    text = file.read_text()
    unnamed = "".join(re.findall(r"(?ms)^namespace \{$(.*?)^\}  // namespace$", text))
    constants = re.findall(r"(?m)^const[^(\n]*? (k[A-Z]\w*)", text)
    types = re.findall(r"(?m)^(?:class|struct) (\w+)", unnamed)
    functions = re.findall(r"(?m)^\w[^=({\n]* (\w+)\(", unnamed)
    return {*constants, *types, *functions}


def test_private_names_differ_within_a_folder():
    """The quick build compiles a folder as one file, in which one name could hide another."""
    for folder in (*filter(Path.is_dir, (ROOT / "src").iterdir()), ROOT / "python/bindings"):
        files = [file for file in folder.rglob("*.cpp") if "backends/cpu/" not in str(file)]
        counts = Counter(name for file in files for name in private_names(file))
        assert counts
        assert [name for name, count in counts.items() if count > 1] == [], folder


def test_a_protocol_knows_no_family_and_no_server():
    """It has only the conversation's tools and the answer's parts in common with the dialects."""
    imports = python_imports()
    used = {
        one for name, others in imports.items() if name.startswith("protocols") for one in others
    }
    assert {name for name in used if "dialect" in name} == {
        "text.dialect.parts",
        "text.dialect.tools",
    }
