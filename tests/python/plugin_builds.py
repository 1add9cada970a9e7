"""Plug-ins built as a porter builds them: by the C compiler, from the installed header alone."""

import os
import subprocess
import sys

from checkpoints import ROOT

BUILD = ROOT / "build/dev"
EXAMPLE = (ROOT / "examples/plugin/example.c").read_text()


def install(prefix, *components):
    for component in components:
        command = ["cmake", "--install", BUILD, "--prefix", prefix, "--component", component]
        subprocess.run(command, check=True, capture_output=True)
    return prefix


def build_plugin(file, *edits):
    """The example, with each (old, new) replaced in its source."""
    source = EXAMPLE
    for old, new in edits:
        assert old in source
        source = source.replace(old, new)
    include = install(file.parent / "sdk", "headers") / "include"
    for header in include.rglob("*.h*"):
        if header.name != "plugin.h":
            header.unlink()
    command = [os.environ.get("CC", "cc"), "-std=c99", "-O2", "-shared", "-fPIC", f"-I{include}"]
    if sys.platform == "darwin":  # As on Linux, a missing symbol is found when loading.
        command += ["-undefined", "dynamic_lookup"]
    subprocess.run([*command, "-xc", "-", "-o", file, "-lm"], input=source.encode(), check=True)
    return file
