"""Answer a file of requests, one JSON object to a line. Run it again to go on after a stop."""

import argparse
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from anybit.cli.documents import file_argument
from anybit.cli.engine_options import add_engine_arguments, start_service
from anybit.cli.output import note
from anybit.files import expand
from anybit.progress import progress_bar
from anybit.terminal import tell

if TYPE_CHECKING:
    from anybit.batch.job import Answerer
    from anybit.server.service import Service

#: The job limits how many lines are begun, so no line should find the queue full.
_QUEUE = 2**20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_engine_arguments(parser)
    parser.add_argument(
        "requests",
        type=file_argument,
        metavar="IN.jsonl",
        help='lines in OpenAI\'s batch format, or such as {"prompt": "Hi"}; - is standard input',
    )
    parser.add_argument("out", type=expand, metavar="OUT.jsonl", help="a line for each, in order")
    parser.add_argument(
        "--ray",
        metavar="ADDRESS",
        help="run on this Ray cluster, with an engine for each node, or for each --threads CPUs",
    )


def _start_worker(args: argparse.Namespace, threads: int) -> "Service":
    args.threads = threads
    return start_service(args, _QUEUE)


def _answerer(args: argparse.Namespace) -> tuple["Answerer", int]:
    """And the number of its engines."""
    from anybit.batch import cluster, lines

    if args.ray is None:
        return partial(lines.answer, start_service(args, _QUEUE)), 1
    # A worker has another working directory.
    for name in ("model", "draft"):
        setattr(args, name, _absolute(getattr(args, name)))
    args.adapters = [_absolute(given, named=True) for given in args.adapters]
    workers = cluster.Cluster(args.ray, partial(_start_worker, args), args.threads)
    return workers.answer, len(workers.workers)


def _absolute(given: str | None, *, named: bool = False) -> str | None:
    if given and expand(given).exists():
        return str(expand(given).absolute())
    name, equals, path = (given or "").partition("=")
    return f"{name}={_absolute(path)}" if named and equals else given


def main(args: argparse.Namespace) -> int:
    import asyncio

    from anybit.batch.job import Job, read_requests

    read = partial(read_requests, args.requests, Path(args.model).name)
    # A pipe can be read only once. For a file that is missing, this gives the error.
    is_pipe = args.requests is None or args.requests.is_fifo()
    total = 0 if is_pipe else sum(1 for _ in read())
    with Job(read(), args.out) as job:
        if job.done:
            note(f"{args.out} already has {job.done} answers")
        if is_pipe or job.done < total:
            answer, engines = _answerer(args)
            with progress_bar("answering", enabled=not is_pipe) as report:
                # Some wait in each engine, so that it never runs short.
                at_once = engines * (args.parallel + 8)
                asyncio.run(job.run(answer, at_once, lambda: report and report(job.done, total)))
    tell(
        f"{job.done} lines in {args.out}" + (f", {job.failed} with an error" if job.failed else "")
    )
    return 0
