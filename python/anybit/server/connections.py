"""Accepts connections, and closes those whose clients keep the server waiting."""

import asyncio
import resource
import socket
import time
from collections.abc import Sequence
from typing import Any

import h11
import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from anybit.server.guard import IS_OWNER

#: How long a client may take over a request's headers, or pause within its body.
SENDING_SECONDS = 10
#: How long it may leave an answer unread.
READING_SECONDS = 60
#: How long a stop waits for open requests.
_DRAIN_SECONDS = 600
_MOST_CONNECTIONS = 4096
#: The file descriptors that connections leave to the model, the cache and the chat template.
_OTHER_FILES = 64


class _Connection(H11Protocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        #: Since when the server has waited for a request, or for more of its body.
        self.waiting_since = time.monotonic()
        self._unread_since: float | None = None
        super().connection_made(transport)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self.conn.their_state is h11.SEND_BODY and self.conn.our_state is not h11.DONE:
            self.waiting_since = time.monotonic()

    def on_response_complete(self) -> None:
        self.waiting_since = time.monotonic()
        super().on_response_complete()

    def pause_writing(self) -> None:
        self._unread_since = time.monotonic()
        super().pause_writing()

    def resume_writing(self) -> None:
        self._unread_since = None
        super().resume_writing()

    @property
    def awaits_request(self) -> bool:
        sending = self.conn.their_state in (h11.IDLE, h11.SEND_BODY)
        return sending and not self.transport.get_write_buffer_size()

    def is_overdue(self, now: float) -> bool:
        if self.awaits_request:
            return now - self.waiting_since > SENDING_SECONDS
        return self._unread_since is not None and now - self._unread_since > READING_SECONDS


class Server(uvicorn.Server):
    """uvicorn's own accepting goes on until no file descriptor is left, and then floods the log."""

    def __init__(self, app: ASGIApp, listeners: Sequence[socket.socket]) -> None:
        """Whoever comes through a Unix socket is the owner."""
        super().__init__(
            uvicorn.Config(
                app,
                lifespan="off",
                ws="none",
                proxy_headers=False,
                log_level="error",
                access_log=False,
                use_colors=False,
                timeout_graceful_shutdown=_DRAIN_SECONDS,
            )
        )
        self._listeners = listeners
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._most = _MOST_CONNECTIONS
        if files != resource.RLIM_INFINITY:
            self._most = min(self._most, max(files - _OTHER_FILES, files // 2))
        self._open: set[Any] = self.server_state.connections

    async def _make_room(self) -> None:
        """The connection that has waited longest for its request gives way to a new one."""
        while len(self._open) >= self._most:
            waiting = (one for one in self._open if one.awaits_request)
            oldest = min(waiting, key=lambda one: one.waiting_since, default=None)
            if oldest and time.monotonic() - oldest.waiting_since > 0.5:  # It has had its chance.
                oldest.transport.abort()
                await asyncio.sleep(0)
            else:
                await asyncio.sleep(0.05)

    async def _accept(self, listener: socket.socket) -> None:
        def connect() -> _Connection:
            return _Connection(
                self.config, self.server_state, {IS_OWNER: listener.family == socket.AF_UNIX}
            )

        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        while True:
            try:
                client, _ = await loop.sock_accept(listener)
                await self._make_room()
                await loop.connect_accepted_socket(connect, client)
            except OSError:  # The client has left already, or the system is short of something.
                await asyncio.sleep(0.05)

    async def on_tick(self, counter: int) -> bool:
        if counter % 10 == 0:  # Once a second.
            now = time.monotonic()
            for connection in [one for one in self._open if one.is_overdue(now)]:
                connection.transport.abort()
        return await super().on_tick(counter)

    async def main_loop(self) -> None:
        accepting = asyncio.gather(*map(self._accept, self._listeners))
        try:
            await super().main_loop()
        finally:
            accepting.cancel()
            await asyncio.gather(accepting, return_exceptions=True)
            for listener in self._listeners:
                listener.close()
            for connection in [one for one in self._open if one.awaits_request]:
                connection.transport.abort()

    def serve_until_stopped(self) -> None:
        self.run(sockets=[])
