"""Answer OpenAI's and Anthropic's HTTP requests, many at once."""

import argparse
import ipaddress
import os
import signal
import socket

import anybit
from anybit.cli.cache_options import print_cache_notes
from anybit.cli.engine_options import add_engine_arguments, start_service
from anybit.cli.model_options import between
from anybit.cli.output import note
from anybit.terminal import tell

_DRAIN_SECONDS = 600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("server")
    group.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    group.add_argument(
        "--port", type=between(0, 65535), default=8000, help="0 is any (default: %(default)s)"
    )
    group.add_argument(
        "--api-key",
        default=os.environ.get("ANYBIT_API_KEY"),
        metavar="KEY",
        help="what clients must send (default: ANYBIT_API_KEY, or none)",
    )
    group.add_argument(
        "--allow-host",
        action="append",
        default=[],
        metavar="NAME",
        help="a further name by which clients call this machine; may be repeated",
    )
    group.add_argument(
        "--queue",
        type=between(1, 65536),
        default=256,
        metavar="N",
        help="the most unfinished answers; more get status 429 (default: %(default)s)",
    )
    add_engine_arguments(parser)


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address[:2], family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        raise anybit.InvalidArgument(f"cannot listen on {host} port {port}: {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def main(args: argparse.Namespace) -> int:
    import uvicorn

    from anybit.server.app import create_app
    from anybit.server.guard import Access

    if args.api_key == "":
        raise anybit.InvalidArgument("the API key is empty")
    with _listen(args.host, args.port) as listener:  # First, so that a taken port is told at once.
        address, port = listener.getsockname()[:2]
        public = not ipaddress.ip_address(address).is_loopback
        if public and args.api_key is None:
            note("whoever can reach this machine can use the server; --api-key prevents that")
        service = start_service(args, args.queue)
        hosts = [args.host, *args.allow_host, *([socket.gethostname()] if public else [])]
        config = uvicorn.Config(
            create_app(service, Access(args.api_key, hosts, public)),
            lifespan="off",
            ws="none",
            log_level="error",
            access_log=False,
            use_colors=False,
            timeout_graceful_shutdown=_DRAIN_SECONDS,
        )
        server = uvicorn.Server(config)
        # uvicorn drains at a signal, and then sends it again, which must not end the process.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: setattr(server, "should_exit", True))
        shown = f"[{address}]" if ":" in address else address
        tell(f"anybit: serving {args.model} at http://{shown}:{port}")
        server.run([listener])
    service.close()
    print_cache_notes(service.model)
    return 0
