"""Serve models to OpenAI's, Anthropic's and Ollama's clients, and to a browser."""

import argparse
import contextlib
import ipaddress
import os
import re
import signal
import socket

import anybit
from anybit.cli.hosting import add_hosting_arguments, host_models
from anybit.cli.model_options import between
from anybit.cli.output import note_once
from anybit.system import own_servers
from anybit.system.terminal import tell


def _origin(text: str) -> str:
    """As a browser writes it."""
    if not (found := re.fullmatch(r"(\*|[a-z][a-z\d+.-]*://[^/\s]*)/?", text.lower())):
        raise argparse.ArgumentTypeError(f"must be such as http://localhost:3000, not {text}")
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", lambda m: m[1] or m[2], found[1])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("server")
    group.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    group.add_argument(
        "--port", type=between(0, 65535), default=8000, help="0 is any (default: %(default)s)"
    )
    group.add_argument(
        "--api-key",
        action="append",
        metavar="KEY",
        help="what clients must send; may be repeated, and keys share no cached prompts "
        "(default: ANYBIT_API_KEY, or none)",
    )
    group.add_argument(
        "--open", action="store_true", help="let other machines use the server without a key"
    )
    group.add_argument(
        "--allow-host",
        action="append",
        default=[],
        metavar="NAME",
        help="a further name by which clients call this machine; may be repeated",
    )
    group.add_argument(
        "--allow-origin",
        type=_origin,
        action="append",
        default=[],
        metavar="ORIGIN",
        help="a site whose pages may use the server, such as http://localhost:3000; * stands for "
        "any characters; may be repeated",
    )
    group.add_argument("--allow-pull", action="store_true", help="let clients download models")
    group.add_argument("--allow-delete", action="store_true", help="let clients remove models")
    group.add_argument(
        "--queue",
        type=between(1, 65536),
        default=256,
        metavar="N",
        help="the most unfinished answers of a model; more get status 429 (default: %(default)s)",
    )
    group.add_argument("--quiet", action="store_true", help="print no line for each request")
    add_hosting_arguments(parser)


def _listen(host: str, port: int, *, beyond_loopback: bool) -> socket.socket:
    """It comes before the model is loaded, so that a taken port is told at once."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not (beyond_loopback or ipaddress.ip_address(address[0]).is_loopback):
            raise anybit.InvalidArgument(
                f"other machines could use a server on {host}; give it an --api-key, or --open "
                "to let everyone in"
            )
        listener = socket.create_server(address[:2], family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        raise anybit.InvalidArgument(f"cannot listen on {host} port {port}: {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def main(args: argparse.Namespace) -> int:
    from anybit.server.app import create_app
    from anybit.server.connections import Server
    from anybit.server.guard import Access
    from anybit.server.log import Log

    usual = os.environ.get("ANYBIT_API_KEY")
    keys = args.api_key or ([] if usual is None else [usual])
    if "" in keys:
        raise anybit.InvalidArgument("the API key is empty")
    if args.models and (args.allow_pull or args.allow_delete):
        raise anybit.InvalidArgument("--allow-pull and --allow-delete need a server without MODEL")
    with contextlib.ExitStack() as stack:
        beyond = bool(keys or args.open)
        listeners = [stack.enter_context(_listen(args.host, args.port, beyond_loopback=beyond))]
        address, port = listeners[0].getsockname()[:2]
        public = not ipaddress.ip_address(address).is_loopback
        models, notes = host_models(args)
        try:
            listeners.append(stack.enter_context(own_servers.listening()))
        except OSError as error:
            notes.append(f"`anybit run`, `chat`, `ps` and `stop` cannot reach this server: {error}")
        hosts = [args.host, *args.allow_host, *([socket.gethostname()] if public else [])]
        access = Access(keys, hosts, public, args.allow_origin, args.allow_pull, args.allow_delete)
        log = None if args.quiet else Log()
        server = Server(create_app(models, access, log), listeners)
        # uvicorn drains at a signal, and then sends it again, which must not end the process.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: setattr(server, "should_exit", True))
        shown = f"[{address}]" if ":" in address else address
        what = ", ".join(args.models) or "the models of `anybit list`"
        tell(f"anybit: serving {what} at http://{shown}:{port}")
        for text in notes:
            note_once(text)
        server.serve_until_stopped()
    models.close()
    if log:
        log.close()
    return 0
