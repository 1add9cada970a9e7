import subprocess
import sys

import pytest

from checkpoints import SMOLLM
from command import anybit_command, anybit_json


@pytest.fixture(scope="module")
def newest_tokenizers(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("packages"))
    install = ["install", "--quiet", "--no-deps", "--target", folder, "tokenizers>=1,<2"]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    return folder


def test_a_first_run_downloads_only_what_it_needs(tmp_path):
    result = anybit_command("run", SMOLLM, "Hi", "--max-tokens", 2, HF_HUB_CACHE=str(tmp_path))
    assert result.returncode == 0, result.stderr
    assert result.stderr.startswith(b"downloading " + SMOLLM.encode())
    names = {file.name for file in tmp_path.glob("*/snapshots/*/*")}
    assert {name for name in names if not name.endswith(".json")} == {"model.safetensors"}


def test_the_newest_tokenizers_gives_the_same_text(real_checkpoint, newest_tokenizers):
    """A plain install gets it, but transformers holds the tests' environment to an older one."""
    command = ["run", real_checkpoint, "Grüße 🙂 from", "--max-tokens", 20]
    newest = anybit_json(*command, PYTHONPATH=newest_tokenizers)
    assert newest["text"] == anybit_json(*command)["text"]


def test_a_model_without_a_template_needs_no_network_once_it_is_cached(tmp_path):
    command = ("run", "distilbert/distilgpt2", "Hi", "--max-tokens", 2)
    first = anybit_command(*command, HF_HUB_CACHE=str(tmp_path))
    second = anybit_command(*command, HF_HUB_CACHE=str(tmp_path), HF_HUB_OFFLINE="1")
    assert (first.returncode, second.returncode, second.stdout) == (0, 0, first.stdout)
    assert b"template" not in second.stderr
