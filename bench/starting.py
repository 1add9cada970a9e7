"""The time to a first token, from a server's start and after a switch of models.

Beside Ollama and llama-server, on the same two GGUF files, which the system has in its cache.
Each server listens on loopback, with an environment of its own, and has room for one of the files.
"""

import argparse
import http.client
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import anybit
from comparison import Comparison
from servers import free_port

NAMES = ("first", "second")
ROUNDS = 5


@dataclass(frozen=True)
class Server:
    command: Sequence[object]
    environment: dict[str, str]
    port: int

    @contextmanager
    def running(self) -> Iterator[None]:
        quiet = subprocess.DEVNULL
        with subprocess.Popen(
            list(map(str, self.command)), env=self.environment, stdout=quiet, stderr=quiet
        ) as process:
            try:
                yield
            finally:
                process.terminate()

    def ask(self, model: str, prompt: str, **options: object) -> Any:
        """It asks again for as long as the server is not ready."""
        messages = [{"role": "user", "content": prompt}]
        body = json.dumps({"model": model, "messages": messages, **options})
        for _ in range(6000):
            connection = http.client.HTTPConnection("127.0.0.1", self.port)
            try:
                connection.request(
                    "POST", "/v1/chat/completions", body, {"content-type": "application/json"}
                )
                response = connection.getresponse()
            except ConnectionError:
                time.sleep(0.005)
                continue
            if response.status == 200:
                return json.load(response)
            if response.status != 503:
                raise SystemExit(f"{self.command[0]}: {response.read().decode()}")
            time.sleep(0.005)
        raise SystemExit(f"{self.command[0]} does not answer")


def _servers(args: argparse.Namespace, home: Path) -> dict[str, Server]:
    port = free_port()
    (folder := home / "files").mkdir()
    links = [folder / f"{name}.gguf" for name in NAMES]
    for link, file in zip(links, args.files, strict=True):
        link.symlink_to(file.resolve())
    own = {"HOME": str(home), "XDG_RUNTIME_DIR": str(home), "PATH": os.defpath}
    of_ollama = own | {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
    ollama = Server([args.ollama, "serve"], of_ollama | {"OLLAMA_MAX_LOADED_MODELS": "1"}, port)
    with ollama.running():
        time.sleep(3)
        for name, file in zip(NAMES, args.files, strict=True):
            (home / "Modelfile").write_text(f"FROM {file.resolve()}\n")
            create = [args.ollama, "create", name, "-f", home / "Modelfile"]
            subprocess.run(create, env=of_ollama, check=True, capture_output=True)

    threads = anybit.get_num_threads()
    room = max(file.stat().st_size for file in args.files) * 5 // 4 + 10**9
    memory = ["--memory", "800MB", "--total-memory", f"{room // 10**6}MB"]
    # It finds the files among Ollama's, by the same names.
    ours = [sys.executable, "-m", "anybit", "serve", "--port", port, "--no-cache", *memory]
    routing = ["--models-dir", folder, "--models-max", 1, "--offline", "--no-warmup"]
    theirs = [args.llama_server, "--port", port, "-t", threads, "-c", 4096, *routing]
    return {
        "anybit": Server(ours, own, port),
        "Ollama": ollama,
        "llama-server": Server(theirs, own, port),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs=2, type=Path, metavar="GGUF", help="of a similar size")
    parser.add_argument("--ollama", type=Path, required=True)
    parser.add_argument("--llama-server", type=Path, required=True)
    args = parser.parse_args()
    seconds = defaultdict[tuple[str, str], list[float]](list)
    with tempfile.TemporaryDirectory() as home:
        servers = _servers(args, Path(home))
        os.sync()
        for _ in range(ROUNDS):
            for name, server in servers.items():
                start = time.perf_counter()
                with server.running():
                    for work, model in zip(("start", "switch"), NAMES, strict=True):
                        server.ask(model, "Hi", max_tokens=1)
                        seconds[work, name].append(time.perf_counter() - start)
                        start = time.perf_counter()
    for (work, name), theirs in seconds.items():
        if name != "anybit":
            print(Comparison(work, name, "s", seconds[work, "anybit"], theirs, 2))


if __name__ == "__main__":
    main()
