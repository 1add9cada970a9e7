"""Decides whether a request is looked at: who sent it, with which key, and how large it is."""

import hmac
import ipaddress
import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from anybit.protocols.errors import Refusal
from anybit.server.answers import BODY, SENDER, refuse

#: It may hold pictures or a recording.
LARGEST_BODY = 64 * 2**20
#: The routes that only the owner's socket has begin so.
OWN = "/own/"
#: It is set in the ASGI state of a connection to that socket.
IS_OWNER = "anybit.owner"


@dataclass(frozen=True)
class Access:
    api_keys: Collection[str] = ()
    #: The names by which the server may be called, besides `localhost` and its addresses.
    hosts: Collection[str] = ()
    #: Whether it listens on more than the loopback address.
    public: bool = False
    #: The other sites whose pages may use it. A `*` stands for any characters.
    origins: Collection[str] = ()
    may_pull: bool = False
    may_delete: bool = False

    @cached_property
    def origin_pattern(self) -> str:
        return "|".join(re.escape(one).replace(r"\*", ".*") for one in self.origins)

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
        if scope.get("state", {}).get(IS_OWNER):
            return "the owner"
        if scope["path"].startswith(OWN):
            raise Refusal(404, f"{scope['method']} {scope['path']:.80}: Not Found")
        host = headers.get("host", "")
        if not self.knows(host):
            raise Refusal(403, f"the Host {host!r:.80} is not allowed; see --allow-host")
        origin = headers.get("origin")
        # No site can learn another's prompts from the cache.
        site = "" if origin in (None, f"http://{host}", f"https://{host}") else f" at {origin}"
        if site and not (self.origins and re.fullmatch(self.origin_pattern, origin or "")):
            raise Refusal(403, f"the Origin {origin!r:.80} is another site; see --allow-origin")
        is_file = scope["method"] == "GET" and scope["path"].startswith("/page/")
        if not self.api_keys or is_file or scope["path"] in ("/", "/health"):
            # A proxy names its client. Anyone can write that header, so it only splits a scope.
            address, _ = scope.get("client") or ("", 0)
            return f"address {address} for {headers.getlist('x-forwarded-for')}{site}"
        sent = (headers.get("x-api-key", ""), headers.get("authorization", "").partition(" ")[2])
        for key in self.api_keys:
            right = key.encode(errors="surrogateescape")
            if any(hmac.compare_digest(one.encode("latin-1"), right) for one in sent):
                return f"key {key}{site}"
        raise Refusal(401, "the API key is missing or wrong")


def _check_size(size: int) -> None:
    if size > LARGEST_BODY:
        raise Refusal(413, f"the body is too large: the limit is {LARGEST_BODY:,} bytes")


class _Guard:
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


def guard(app: ASGIApp, access: Access) -> ASGIApp:
    guarded = _Guard(app, access)
    if not access.origins:
        return guarded
    return CORSMiddleware(
        guarded,
        allow_origin_regex=access.origin_pattern,
        allow_methods=["GET", "HEAD", "POST", "DELETE"],
        allow_headers=["*"],
        expose_headers=["retry-after"],
    )
