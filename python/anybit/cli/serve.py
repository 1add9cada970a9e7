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
from anybit.system.terminal import tell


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
        "--queue",
        type=between(1, 65536),
        default=256,
        metavar="N",
        help="the most unfinished answers; more get status 429 (default: %(default)s)",
    )
    group.add_argument("--quiet", action="store_true", help="print no line for each request")
    add_engine_arguments(parser)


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
    with _listen(args.host, args.port, beyond_loopback=bool(keys or args.open)) as listener:
        address, port = listener.getsockname()[:2]
        public = not ipaddress.ip_address(address).is_loopback
        service = start_service(args, args.queue, converses=True)
        hosts = [args.host, *args.allow_host, *([socket.gethostname()] if public else [])]
        log = None if args.quiet else Log()
        server = Server(create_app(service, Access(keys, hosts, public), log), listener)
        # uvicorn drains at a signal, and then sends it again, which must not end the process.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: setattr(server, "should_exit", True))
        shown = f"[{address}]" if ":" in address else address
        tell(f"anybit: serving {args.model} at http://{shown}:{port}")
        print_cache_notes(service.model)
        server.serve_until_stopped()
    service.close()
    if log:
        log.close()
    return 0
