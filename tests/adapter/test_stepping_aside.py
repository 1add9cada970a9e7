"""Whatever is wrong, `import bitsandbytes` works, with at most one warning."""

import json
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from command import anybit_json

PROBE = """
import json, sys, warnings
import torch
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always", UserWarning)
    warnings.simplefilter("always", RuntimeWarning)
    import bitsandbytes
_, state = bitsandbytes.functional.quantize_4bit(torch.full((64,), 3.0))
assert state.absmax.tolist() == [3]
status = getattr(sys.modules.get("anybit.bnb"), "status", None)
ours = [str(w.message) for w in caught if w.category in (UserWarning, RuntimeWarning)]
print(json.dumps([ours, status.ops + status.patches if status else []]))
"""


def probe(first_on_path=None, **environment):
    """The warnings, and what the adapter serves."""
    if first_on_path:
        environment["PYTHONPATH"] = f"{first_on_path}:{os.environ.get('PYTHONPATH', '')}"
    result = subprocess.run(
        [sys.executable, "-c", PROBE],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    assert "Overriding" not in result.stderr
    return json.loads(result.stdout)


def test_it_is_active_and_silent():
    warnings, served = probe()
    assert warnings == []
    report = anybit_json("info")["bitsandbytes"]
    assert report["active"]
    assert served == report["ops"] + report["patches"]


def test_it_can_be_switched_off():
    assert probe(ANYBIT_DISABLE="1") == [[], []]
    report = anybit_json("info", ANYBIT_DISABLE="1")["bitsandbytes"]
    assert (report["active"], report["reason"]) == (False, "ANYBIT_DISABLE is set")


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        (
            "bitsandbytes-0.48.0.dist-info/METADATA",
            "Name: bitsandbytes\nVersion: 0.48.0\n",
            "not 0.48.0",
        ),
        ("sitecustomize.py", "import sys; sys.modules['anybit._core'] = None", "anybit._core"),
    ],
)
def test_it_steps_aside_wholly(tmp_path, file, content, cause):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text(content)
    (warning,), served = probe(tmp_path)
    assert cause in warning
    assert not served


def test_it_steps_aside_for_a_bad_setting():
    (warning,), served = probe(ANYBIT_CPU_TARGET="Z80")
    assert "ANYBIT_CPU_TARGET" in warning
    assert not served


def release(folder, version, *changes):
    """A copy of bitsandbytes, with some texts replaced."""
    package = folder / "bitsandbytes"
    shutil.copytree(
        Path(find_spec("bitsandbytes").origin).parent,
        package,
        ignore=shutil.ignore_patterns("*_cuda*", "*_rocm*", "__pycache__"),
    )
    for file, old, new in changes:
        text = (package / file).read_text()
        assert old in text
        (package / file).write_text(text.replace(old, new))
    about = folder / f"bitsandbytes-{version}.dist-info"
    about.mkdir()
    (about / "METADATA").write_text(f"Name: bitsandbytes\nVersion: {version}\n")
    return folder


def test_it_leaves_what_has_changed_and_serves_the_rest(tmp_path):
    changes = [
        ("_ops.py", "(Tensor A, Tensor stats)", "(Tensor A, Tensor stats, int axis=0)"),
        ("autograd/_functions.py", "ctx.grad_shape = A.shape", "ctx.grad_shape = A.size()"),
        ("nn/modules.py", "cpu = has_avx512bf16()", "cpu = bool(has_avx512bf16())"),
    ]
    (warning,), served = probe(release(tmp_path, "0.51.0", *changes))
    for name in ("int8_vectorwise_dequant", "MatMul8bitFp", "gemv_4bit"):
        assert name in warning
        assert name not in served
    assert {"quantize_4bit", "MatMul4Bit"} <= set(served)


def test_a_newer_version_is_served_where_it_computes_the_same(tmp_path):
    release(tmp_path, "1.2.0", ("backends/default/ops.py", "6.200124e-05", "3.1e-05"))
    report = anybit_json("info", PYTHONPATH=f"{tmp_path}:{os.environ.get('PYTHONPATH', '')}")
    adapter = report["bitsandbytes"]
    assert (adapter["version"], adapter["self_checked"]) == ("1.2.0", True)
    assert adapter["causes"] == dict.fromkeys(
        ("int8_mm_dequant", "int8_scaled_mm", "int8_mixed_scaled_mm"),
        "it gave other results in the self-check",
    )
    assert {"quantize_4bit", "optimizer_update_32bit"} <= set(adapter["ops"])
    assert "MatMul4Bit" in adapter["patches"]
