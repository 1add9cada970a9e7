"""Running anybit's server or llama-server for a while."""

import contextlib
import socket
import subprocess
import time
from collections.abc import Iterator

import httpx


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextlib.contextmanager
def running(*command: object) -> Iterator[httpx.Client]:
    port = free_port()
    words = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False)
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                time.sleep(0.2)
                with contextlib.suppress(httpx.TransportError):
                    if client.get("/health").is_success:
                        break
            yield client
        finally:
            process.terminate()
