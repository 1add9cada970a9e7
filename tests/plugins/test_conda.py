"""conda has a newer C++ library than the system, and whichever is loaded first serves everybody."""

import json
import shutil
import sys
import sysconfig
from importlib.metadata import version as installed
from pathlib import Path

import pytest

from checkpoints import ROOT
from command import run
from plugin_builds import install

pytestmark = pytest.mark.only_on("linux")


@pytest.fixture(scope="module")
def python():
    """An environment with conda-forge's PyTorch, and anybit laid out as in a wheel."""
    folder = ROOT / "build/conda"
    version = "{}.{}".format(*sys.version_info)
    python, packages = folder / "bin/python", folder / f"lib/python{version}/site-packages"
    if not (packages / "bitsandbytes").exists():
        script = ROOT / "scripts/conda_environment.py"
        run(sys.executable, script, folder, f"python={version}", "pytorch-cpu", "numpy", "pip")
        wheels = [f"{name}=={installed(name)}" for name in ("mlx", "mlx-cpu", "bitsandbytes")]
        run(python, "-m", "pip", "install", "--no-deps", "packaging", *wheels)
    for name in ("anybit", "_anybit_entry"):
        shutil.rmtree(packages / name, ignore_errors=True)
        built = shutil.ignore_patterns("*.so", "anybit-plugins")
        shutil.copytree(ROOT / "python" / name, packages / name, ignore=built)
    metadata = next(Path(sysconfig.get_path("purelib")).glob("anybit-*.dist-info"))
    shutil.copytree(metadata, packages / metadata.name, dirs_exist_ok=True)
    install(packages, "python")
    return python


@pytest.mark.parametrize(
    "imports",
    [
        "import anybit, torch",
        "import torch, anybit",
        "from anybit.torch import accelerate",
        "import anybit; assert len(anybit.backends()) > 3; import torch",
        "import anybit, numpy, bitsandbytes",
    ],
)
def test_every_import_order_works(python, imports):
    script = f"{imports}\nimport anybit, torch\nprint(anybit.relu(torch.ones(1)).item())"
    assert run(python, "-I", "-c", script) == "1.0\n"


def test_info_finds_the_adapter_and_the_plugins(python):
    info = json.loads(run(python, "-I", "-m", "anybit", "info", "--json"))
    assert info["bitsandbytes"]["active"]
    assert {"mlx", "opencl"} < {backend["name"] for backend in info["backends"]}
