"""Decides whether a request is looked at: who sent it, with which key, and how large it is."""

import hmac
import ipaddress
from collections.abc import Collection
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from anybit.protocols.errors import Refusal
from anybit.server.answers import BODY, SENDER, refuse

LARGEST_BODY = 8 * 2**20
_OPEN_PATHS = ("/", "/health")


@dataclass(frozen=True)
class Access:
    api_keys: Collection[str] = ()
    #: The names by which the server may be called, besides `localhost` and its addresses.
    hosts: Collection[str] = ()
    #: Whether it listens on more than the loopback address.
    public: bool = False

    def knows(self, host: str) -> bool:
        """A web page can point a name of its own at this machine, but never an address."""
        try:
            name = urlsplit(f"//{host}").hostname or ""
            if name == "localhost" or name in map(str.lower, self.hosts):
                return True
            return ipaddress.ip_address(name).is_loopback or self.public
        except ValueError:
            return False

    def sender(self, scope: Scope, headers: Headers) -> str:
        """Who has sent the request: a key, or else an address. Raises if they may not."""
        host = headers.get("host", "")
        if not self.knows(host):
            raise Refusal(403, f"the Host {host!r:.80} is not allowed; see --allow-host")
        origin = headers.get("origin")
        if origin is not None and origin not in (f"http://{host}", f"https://{host}"):
            raise Refusal(403, f"the Origin {origin!r:.80} is another site, which is not allowed")
        if not self.api_keys or scope["path"] in _OPEN_PATHS:
            # A proxy names its client. Anyone can write that header, so it only splits a scope.
            address, _ = scope.get("client") or ("", 0)
            return f"address {address} for {headers.getlist('x-forwarded-for')}"
        sent = (headers.get("x-api-key", ""), headers.get("authorization", "").partition(" ")[2])
        for key in self.api_keys:
            right = key.encode(errors="surrogateescape")
            if any(hmac.compare_digest(one.encode("latin-1"), right) for one in sent):
                return f"key {key}"
        raise Refusal(401, "the API key is missing or wrong")


def _check_size(size: int) -> None:
    if size > LARGEST_BODY:
        raise Refusal(413, f"the body is too large: the limit is {LARGEST_BODY:,} bytes")


class Guard:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, body = Headers(scope=scope), bytearray()
        try:
            sender = self._access.sender(scope, headers)
            _check_size(int(headers.get("content-length", 0)))
            while (message := await receive())["type"] == "http.request":
                body += message["body"]
                _check_size(len(body))
                if not message["more_body"]:
                    break
            else:
                return  # The client has gone.
        except Refusal as refusal:
            await refuse(scope, refusal)(scope, receive, send)
            return
        await self._app({**scope, BODY: body, SENDER: sender}, receive, send)
