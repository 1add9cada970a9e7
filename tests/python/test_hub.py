from checkpoints import SMOLLM
from command import anybit_command


def test_a_first_run_downloads_only_what_it_needs(tmp_path):
    result = anybit_command("run", SMOLLM, "Hi", "--max-tokens", 2, HF_HUB_CACHE=str(tmp_path))
    assert result.returncode == 0, result.stderr
    assert result.stderr.startswith(b"downloading " + SMOLLM.encode())
    names = {file.name for file in tmp_path.glob("*/snapshots/*/*")}
    assert {name for name in names if not name.endswith(".json")} == {"model.safetensors"}
