"""The set-up behind `make`, on a make-believe RPM-based machine."""

import shutil
import subprocess

from checkpoints import ROOT


def test_dnf_is_asked_for_what_is_missing_and_no_more(tmp_path):
    programs = {
        "dnf": 'echo "dnf $*"',
        "rpm": 'case "$*" in *highway-devel | *gmock-devel) exit 1 ;; esac',
        "sudo": 'exec "$@"',
        **dict.fromkeys(["c++", "cmake", "git", "python3"], "true"),
    }
    for name, text in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    for name in ("env", "bash"):
        (tmp_path / name).symlink_to(shutil.which(name))

    def set_up(job):
        script = ROOT / "scripts/system-packages.sh"
        return subprocess.check_output([script, job], env={"PATH": str(tmp_path)}, text=True)

    assert set_up("build") == "dnf install -y -q ninja-build highway-devel gmock-devel\n"
    assert set_up("plugins") == ""
