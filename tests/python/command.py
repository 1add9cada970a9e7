"""Running the `anybit` command as a user does."""

import json
import os
import subprocess
import sys
from pathlib import Path

ANYBIT = Path(sys.executable).with_name("anybit")


def anybit_command(*args, stdin=b"", **environment):
    return subprocess.run(
        [ANYBIT, *map(str, args)],
        input=stdin,
        capture_output=True,
        env=os.environ | environment,
        timeout=300,
        check=False,
    )


def anybit_json(*args, **options):
    result = anybit_command(*args, "--json", **options)
    assert result.returncode == 0, result.stderr.decode()
    return json.loads(result.stdout)


def assert_one_line_error(result, *causes):
    lines = result.stderr.decode().splitlines()
    assert result.returncode in (1, 2)
    assert result.stdout == b""
    assert len(lines) == 1, lines
    assert lines[0].startswith("anybit: error: ")
    for cause in causes:
        assert cause in lines[0], lines[0]


def run(*command, cwd=None, **environment):
    """Any other program, which must succeed. Gives its output."""
    result = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
