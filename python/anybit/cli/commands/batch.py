"""Answer a file of requests, one JSON object to a line. Run it again to go on after a stop."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from anybit.cli.cache_options import open_cache, print_cache_notes
from anybit.cli.documents import file_argument
from anybit.cli.engine_options import add_engine_arguments, named_adapters, service_of
from anybit.cli.model_options import MODEL_FORMS, load_model
from anybit.cli.output import note, note_once
from anybit.system.files import expand
from anybit.system.progress import progress_bar
from anybit.system.terminal import tell

if TYPE_CHECKING:
    from anybit.batch.job import Answerer
    from anybit.host.service import Service

#: The job limits how many lines are begun, so no line should find the queue full.
_QUEUE = 2**20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_FORMS)
    add_engine_arguments(parser)
    parser.add_argument(
        "requests",
        type=file_argument,
        metavar="IN.jsonl",
        help='lines in OpenAI\'s batch format, or such as {"prompt": "Hi"}; - is standard input',
    )
    parser.add_argument("out", type=expand, metavar="OUT.jsonl", help="a line for each, in order")
    parser.add_argument(
        "--resume-unchecked",
        action="store_true",
        help="go on with an output whose lines have no fingerprint of their weights and options",
    )
    parser.add_argument(
        "--ray",
        metavar="ADDRESS",
        help="run on this Ray cluster, with an engine for each node, or for each --threads CPUs",
    )


def _start(args: argparse.Namespace, threads: int, note: Callable[[str], None]) -> "Service":
    adapters = named_adapters(args, args.model)
    args.threads, args.adapter = threads, adapters.pop("", None)
    return service_of(load_model(args, open_cache(args), adapters), args.model, args, _QUEUE, note)


def _answerer(args: argparse.Namespace) -> tuple["Answerer", int, str]:
    """And the number of its engines, and its model's fingerprint."""
    from anybit.batch import cluster, lines
    from anybit.system.cluster import Cluster

    if args.ray is None:
        service = _start(args, args.threads, note_once)
        print_cache_notes(service.model)
        return partial(lines.answer, service), 1, service.fingerprint
    # A worker has another working directory.
    for name in ("model", "draft"):
        setattr(args, name, _absolute(getattr(args, name)))
    args.adapters = [_absolute(given, named=True) for given in args.adapters]
    start = partial(_start, args)
    workers = Cluster(args.ray, cluster.Worker, start, args.threads)
    return partial(cluster.answer, workers, note_once), len(workers.workers), workers.fingerprint()


def _absolute(given: str | None, *, named: bool = False) -> str | None:
    if given and expand(given).exists():
        return str(expand(given).absolute())
    name, equals, path = (given or "").partition("=")
    return f"{name}={_absolute(path)}" if named and equals else given


def main(args: argparse.Namespace) -> int:
    import asyncio

    from anybit.batch.job import Job, read_requests

    # A pipe can be read only once. For a file that is missing, this gives the error.
    is_pipe = args.requests is None or args.requests.is_fifo()
    total = 0 if is_pipe else sum(1 for _ in read_requests(args.requests))
    name = Path(args.model).name
    with Job(read_requests(args.requests), args.out, name, unchecked=args.resume_unchecked) as job:
        answer, engines, fingerprint = _answerer(args)
        job.expect(fingerprint)
        if job.done:
            note(f"{args.out} already has {job.done - job.unanswered} answers")
        with progress_bar("answering", enabled=not is_pipe) as report:
            # Some wait in each engine, so that it never runs short.
            at_once = engines * (args.parallel + 8)
            asyncio.run(job.run(answer, at_once, lambda: report and report(job.done, total)))
    tell(
        f"{job.done} lines in {args.out}" + (f", {job.failed} with an error" if job.failed else "")
    )
    if job.unanswered:
        tell(
            f"anybit: error: {job.unanswered} of them failed by no fault of their own; run the job "
            f"again to retry those. The last reason: {job.reason}"
        )
    return 1 if job.unanswered else 0
