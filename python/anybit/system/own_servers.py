"""How a user's commands reach that user's servers: by Unix sockets, in a private folder."""

import contextlib
import json
import os
import socket
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from anybit._core import FileError, __version__

#: For a server to answer what takes it no work.
_PATIENCE = 5


def _folder() -> Path:
    usual = os.environ.get("XDG_RUNTIME_DIR")
    return Path(usual, "anybit") if usual else Path(f"/tmp/anybit-{os.getuid()}")


def _is_private(folder: Path) -> bool:
    status = folder.lstat()
    is_own = stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid()
    return is_own and not status.st_mode & 0o077


def environment() -> dict[str, str]:
    """What could make two processes answer differently."""
    names = [name for name in os.environ if name.startswith("ANYBIT_") or name == "TZ"]
    own = {name: os.environ[name] for name in names if name != "ANYBIT_API_KEY"}
    return own | {"version": __version__}


@contextlib.contextmanager
def listening() -> Iterator[socket.socket]:
    """Raises OSError."""
    _folder().mkdir(0o700, exist_ok=True)
    if not _is_private(_folder()):
        raise FileError(f"{_folder()} is not a folder that only you can open")
    path = _folder() / f"{os.getpid()}.socket"
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            # Under its own name it is listening already, so one that refuses is dead.
            path.with_suffix("").unlink(missing_ok=True)
            listener.bind(str(path.with_suffix("")))
            listener.listen()
            path.with_suffix("").chmod(0o600)
            path.with_suffix("").replace(path)
            yield listener
        finally:
            path.unlink(missing_ok=True)


class Declined(Exception):
    """A server has refused a request, or is gone."""


@dataclass(frozen=True)
class OwnServer:
    path: Path

    def send(self, route: str, body: object = None, timeout: float | None = None) -> Iterator[Any]:
        """Gives the lines of JSON that it answers. Closing those ends the request."""
        import http.client

        def lines() -> Iterator[Any]:
            connection = http.client.HTTPConnection("localhost")
            try:
                connection.sock = socket.socket(socket.AF_UNIX)
                connection.sock.settimeout(timeout)
                connection.sock.connect(str(self.path))
                data = None if body is None else json.dumps(body)
                connection.request("POST" if data else "GET", route, data)
                with connection.getresponse() as response:
                    if response.status != 200:
                        raise Declined(response.read().decode())
                    yield None
                    yield from map(json.loads, response)
            except (OSError, ValueError, http.client.HTTPException) as error:
                if isinstance(error, ConnectionRefusedError):
                    self.path.unlink(missing_ok=True)
                raise Declined(f"the server is gone: {error}") from None
            finally:
                connection.close()

        next(started := lines())
        return started

    def ask(self, route: str, body: object = None, timeout: float | None = None) -> Any:
        return next(self.send(route, body, timeout))


def own_servers() -> Iterator[tuple[OwnServer, list[Any]]]:
    """Those that answer, each with the models that it has loaded."""
    with contextlib.suppress(OSError):
        for path in sorted(_folder().glob("*.socket")) if _is_private(_folder()) else ():
            with contextlib.suppress(Declined):
                yield OwnServer(path), OwnServer(path).ask("/api/ps", timeout=_PATIENCE)["models"]
