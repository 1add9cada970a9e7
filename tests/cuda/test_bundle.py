"""The parts of the GPU bundle that are only for `cuda`."""

import json

from checkpoints import ROOT
from command import run


def test_the_first_parts_check_the_kernels_and_give_shares_of_the_limits(tmp_path):
    parts = ["kernels", "pieces", "limits", "8b", "bounds"]
    only = [word for part in parts for word in ("--only", part)]
    run(ROOT / "build/gpu-bundle/run.sh", tmp_path / "report.json", "--quick", *only)
    report = json.loads((tmp_path / "report.json").read_text())["cuda"]
    assert list(report) == parts
    assert list(report["pieces"]["same_bits"].values()) == [True] * 5
    for work in ("prompt", "1 stream", "32 streams"):
        assert set(report["8b"][work]) == {"tokens_per_s", "share_of_reading", "share_of_mma"}
