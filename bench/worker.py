"""Talking to a process that does the timed work."""

import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any


class Worker(subprocess.Popen[str]):
    """A script of this folder that answers each line of input with a line of JSON."""

    def __init__(self, script: str, *arguments: object, env: dict[str, str] | None = None) -> None:
        command = [sys.executable, str(Path(__file__).with_name(script)), *map(str, arguments)]
        super().__init__(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env)

    def ask(self, *words: object) -> Any:
        assert self.stdin
        assert self.stdout
        time.sleep(0.05)  # Lets another worker's threads stop spinning.
        print(*words, file=self.stdin, flush=True)
        answer = self.stdout.readline()
        if not answer:
            raise subprocess.CalledProcessError(self.wait(), self.args)
        return json.loads(answer)
