"""The same job on a Ray cluster, with an engine in each worker."""

from collections.abc import Callable

from anybit.batch import lines
from anybit.host.service import Service
from anybit.system.cluster import Cluster
from anybit.text.dialect.tools import Json

Note = Callable[[str], None]


class Worker:
    def __init__(self, start: Callable[[int, Note], Service], threads: int) -> None:
        self._notes: set[str] = set()
        self._service = start(threads, self._notes.add)

    async def ready(self) -> str:
        """It returns once the model is loaded, with its fingerprint."""
        return self._service.fingerprint

    async def answer(self, line: lines.Line) -> tuple[Json, list[str]]:
        result = await lines.answer(self._service, line)
        return result, [self._notes.pop() for _ in range(len(self._notes))]


async def answer(cluster: Cluster, note: Note, line: lines.Line) -> Json:
    result, notes = await cluster.call("answer", line, doing=f"answered line {line.number}")
    for text in notes:
        note(text)
    return dict(result)
