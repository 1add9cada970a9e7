"""Many answers at once, computed in a thread of their own."""

import atexit
import contextlib
import threading
import weakref
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

from anybit import _core
from anybit.llm.generation import Generation, Piece
from anybit.llm.loaded import LoadedModel
from anybit.llm.options import Options
from anybit.llm.request import Encoded, Prompt, Request, prepare

DEFAULT_PARALLEL = 32


class EngineGeneration(Generation):
    """What `Engine.submit` gives. It goes on whether or not it is read, by `for` or `async for`."""

    def __init__(self, request: Request, core: _core.Engine, number: int) -> None:
        super().__init__(request)
        #: Until that has let go of it.
        self._core: _core.Engine | None = core
        self._number = number
        self._error: Exception | None = None
        self._changed = threading.Event()
        self._wake: Callable[[], object] = self._changed.set

    def _receive(self, update: _core.Update | Exception) -> None:
        """In the engine's thread."""
        if self._ended:
            return
        try:
            if isinstance(update, Exception):
                raise update
            self._take(update)
        except Exception as error:  # It belongs to this request's reader.
            self._error, self._ended = error, "error"
        if self._ended:
            self.close()  # The core knows nothing of stop strings.
        if self._ended or self._pieces:
            self._changed.set()
            with contextlib.suppress(RuntimeError):  # The reader's event loop is gone.
                self._wake()

    def _advance(self) -> None:
        self._changed.wait()
        self._changed.clear()

    def _raise_error(self) -> None:
        if self._error:
            raise self._error

    def close(self) -> None:
        if core := self._core:
            core.cancel(self._number)

    async def pieces(self) -> AsyncIterator[Piece]:
        """The text with its tokens. If the task that waits here is cancelled, so is the work."""
        import asyncio

        loop, changed = asyncio.get_running_loop(), asyncio.Event()
        self._wake = lambda: loop.call_soon_threadsafe(changed.set)
        while True:
            ended = self._ended
            while self._pieces:
                yield self._pieces.popleft()
            if ended:
                break
            try:
                if not self._ended:
                    await changed.wait()
            except asyncio.CancelledError:
                self.close()
                raise
            changed.clear()
        self._raise_error()

    async def __aiter__(self) -> AsyncIterator[str]:
        async for piece in self.pieces():
            if piece.text:
                yield piece.text

    async def finish_async(self) -> str:
        """Wait for the rest, and return the whole text."""
        async for _ in self.pieces():
            pass
        return self.text


class Engine:
    """Computes many requests in each pass through a model. Any thread may submit one.

    A request gets the same tokens and log probabilities as it would alone.

    Args:
        parallel: How many requests are computed at once, up to 64. Others wait.
        memory: The most bytes for the keys and values of all requests. Past it, requests wait, or
            are preempted and go on later. By default it is half of the memory that is left.
        speculate, draft: As for `Model.generate`.
        note: Is given the notes of the model's prefix cache as they come, in the engine's thread.
    """

    def __init__(
        self,
        model: LoadedModel,
        *,
        parallel: int = DEFAULT_PARALLEL,
        memory: int | None = None,
        speculate: bool = True,
        draft: LoadedModel | None = None,
        note: Callable[[str], object] | None = None,
    ) -> None:
        self.model = model
        self._note = note
        self._settings = parallel, memory or 0, model.cache, bool(speculate), model._draft(draft)
        self._start_core()
        #: The model's, or less if `memory` cannot hold that.
        self.context_length = self._core.context_length
        self._lock = threading.Lock()
        self._open: dict[tuple[_core.Engine, int], EngineGeneration] = {}
        self._thread: threading.Thread | None = None
        _engines.add(self)

    def _start_core(self) -> None:
        weights = self.model._core
        self._core, self._weights = _core.Engine(weights, *self._settings), weights

    @property
    def stats(self) -> dict[str, int]:
        """The fields of `EngineStats` in anybit/llm/engine.hpp."""
        return self._core.stats

    def submit(self, prompt: Prompt | Encoded, **options: Any) -> EngineGeneration:
        """Start an answer, and return at once. `Options` has the options."""
        return self.submit_many([prompt], **options)[0]

    def submit_many(
        self, prompts: Sequence[Prompt | Encoded], *, n: int = 1, **options: Any
    ) -> list[EngineGeneration]:
        """Start `n` answers to each prompt, whose seeds count up. If one is refused, all are."""
        if isinstance(prompts, str) or not isinstance(n, int) or n < 1:
            raise _core.InvalidArgument("prompts must be a list of prompts, and n 1 or more")
        shared = Options(**options)
        requests = [
            request
            for prompt in prompts
            for request in prepare(self.model, prompt, shared, self.context_length, n)
        ]
        started: list[EngineGeneration] = []
        with self._lock:
            try:
                if self._weights is not self.model._core:  # It has been given another adapter.
                    self._start_core()
                for request in requests:
                    number = self._core.submit(request.core)
                    started.append(EngineGeneration(request, self._core, number))
                    self._open[self._core, number] = started[-1]
            except BaseException:
                for generation in started:
                    generation.close()
                raise
            finally:
                if not (self._thread and self._thread.is_alive()):  # As after a fork.
                    self._thread = threading.Thread(target=self._run, name="anybit", daemon=True)
                    self._thread.start()
        return started

    def _run(self) -> None:
        while True:
            with self._lock:
                if not (cores := {core for core, _ in self._open}):
                    self._thread = None
                    return
            for core in cores:
                self._step(core)

    def _step(self, core: _core.Engine) -> None:
        try:
            updates = core.step()
            if updates and self._note and self.model.cache:
                for text in self.model.cache.take_notes():
                    self._note(text)
        except Exception as error:  # No request is to blame, and none may wait for ever.
            with self._lock:
                failed = [self._open.pop(key) for key in list(self._open) if key[0] is core]
            for generation in failed:
                generation._receive(error)
                generation._core = None
            return
        with self._lock:
            for update in updates:
                if reader := self._open.get((core, update.id)):
                    reader._receive(update)
                    if update.stats.stop_reason != "running":
                        self._open.pop((core, update.id))._core = None

    def close(self) -> None:
        """Cancel all requests, and wait until they have ended."""
        with self._lock:
            for generation in self._open.values():
                generation.close()
            thread = self._thread
        if thread:
            thread.join()


_engines: "weakref.WeakSet[Engine]" = weakref.WeakSet()


@atexit.register
def _close_engines() -> None:
    """A thread must not be inside a step when the interpreter ends."""
    for engine in list(_engines):
        engine.close()
