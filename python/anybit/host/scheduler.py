"""Loads models as requests name them, and unloads others to stay within one memory budget.

A model that has to make room first finishes the requests that it has. Later ones wait, and get
their turn after the model that needs the room.
"""

import asyncio
import contextlib
import gc
import math
import time
import weakref
from collections.abc import AsyncIterator, Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace

from anybit import _core
from anybit.host.budget import Budget
from anybit.host.metrics import Metrics
from anybit.host.offers import Offer, Offers
from anybit.host.service import Service, Shared
from anybit.protocols.errors import Refusal, refusal_for
from anybit.protocols.fields import ForModel
from anybit.protocols.memory import Store
from anybit.system.process_memory import release_freed_memory
from anybit.text.sentence_settings import read_settings

#: Loads a model, with so many bytes for its keys and values, or with the engine's default.
Start = Callable[[Offer, int | None, Shared], Service]


@dataclass(eq=False)
class Slot:
    """A model that is loaded, or that waits for that."""

    offer: Offer
    bytes: int
    state_bytes: int | None
    keep_alive: float
    service: Service | None = None
    #: Ends when the model is loaded, with the reason if it cannot be.
    loading: "asyncio.Future[Refusal | None] | None" = None
    #: The requests that it answers, or that wait for it.
    users: int = 0
    last_used: float = field(default_factory=time.monotonic)
    timer: asyncio.TimerHandle | None = None
    #: It is unloaded after its last request. New ones wait, in case it may stay after all.
    is_yielding: bool = False
    #: The same for certain, so new requests get another slot.
    is_leaving: bool = False

    @property
    def seconds_left(self) -> float:
        idle = 0 if self.users else time.monotonic() - self.last_used
        return 0 if self.is_leaving else self.keep_alive - idle


def _key(offer: Offer) -> Hashable:
    """Offers with the same can share a slot. With an adapter, `auto` is another quantization."""
    return offer.model, offer.report["quant"]


class Scheduler:
    """For one event loop."""

    def __init__(
        self, offers: Offers, start: Start, budget: Budget, keep_alive: float, queue: int
    ) -> None:
        self.offers = offers
        self.budget = budget
        self.shared = Shared(
            Metrics(lambda: [s.service for s in self.loaded if s.service]), Store()
        )
        #: The slots that hold memory.
        self.loaded: list[Slot] = []
        self._start = start
        self._keep_alive = keep_alive
        self._queue = queue
        self._taking: dict[Hashable, Slot] = {}
        #: One model at a time makes others leave, and claims so many bytes; and one loads.
        self._making_room, self._claimed, self._loading = asyncio.Lock(), 0, asyncio.Lock()
        self._changed = asyncio.Event()
        self._unloading: set[asyncio.Future[None]] = set()

    def load_at_once(self, offer: Offer) -> None:
        """Before the loop runs."""
        service = self._start(
            offer, self._share(offer)[1] if not offer.fault else None, self.shared
        )
        slot = Slot(offer, *self._share(offer), self._keep_alive, service)
        self._taking[_key(offer)] = slot
        self.loaded.append(slot)

    def _share(self, offer: Offer) -> tuple[int, int | None]:
        """A model that has the server to itself gets an engine's usual budget."""
        counted, state = self.budget.share(offer)
        is_alone = self.offers.is_single and not self.budget.is_stated
        return counted, self.budget.each if is_alone else state

    def context_length(self, offer: Offer) -> int:
        """What a request can use, whether or not the model is loaded."""
        if (slot := self._taking.get(_key(offer))) and slot.service:
            return slot.service.context_length
        report, most = offer.report, int(offer.report["context_length"])
        with contextlib.suppress(Refusal, _core.Error):
            if report["task"] in ("embedding", "classification"):
                return read_settings(offer.model.path, most).limit
            if (state := self._share(offer)[1]) and report["state_bytes_per_token"]:
                most = min(most, state // report["state_bytes_per_token"] // 32 * 32)
        return most

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    def _dismiss(self, slot: Slot) -> None:
        if self._taking.get(_key(slot.offer)) is slot:
            del self._taking[_key(slot.offer)]
        if slot.timer:
            slot.timer.cancel()
        slot.is_leaving = True
        if slot.service and not slot.users:
            slot.service.end_warming()
            services, slot.service = [slot.service], None
            task = asyncio.ensure_future(self._unload(slot, services))
            self._unloading.add(task)
            task.add_done_callback(self._unloading.discard)
        self._notify()

    async def _unload(self, slot: Slot, services: list[Service]) -> None:
        """The memory is free once nothing refers to the model, as a request's last step may."""
        model = weakref.ref(services[0].model)
        await asyncio.to_thread(services.pop().close)
        for pause in (0.001 * 2**i for i in range(12)):
            await asyncio.sleep(pause)
            if model() is None:
                break
            gc.collect()
        release_freed_memory()
        self.loaded.remove(slot)
        self._notify()

    def _room(self, slots: Iterable[Slot]) -> int:
        return self.budget.for_models - sum(slot.bytes for slot in slots)

    def _in_the_way(self, needed: int) -> list[Slot]:
        """Idle models go first, and of those the one that was used longest ago."""
        lacking, chosen = needed - self._room(self.loaded), []
        order = sorted(self.loaded, key=lambda s: (s.users > 0, not s.is_leaving, s.last_used))
        for slot in order:
            if lacking > 0:
                chosen.append(slot)
                lacking -= slot.bytes
        for slot in reversed(chosen.copy()):  # A small one may stay if a large one has to go too.
            if lacking + slot.bytes <= 0:
                chosen.remove(slot)
                lacking += slot.bytes
        return chosen

    async def _make_room(self, slot: Slot, needed: int) -> None:
        """It gives up if the slot's clients leave."""
        staying = (one for one in self.loaded if not (one.is_yielding or one.is_leaving))
        if needed <= min(self._room(self.loaded), self._room(staying) - self._claimed):
            return
        async with self._making_room:
            self._claimed = needed
            for other in self._in_the_way(needed) if slot.users else ():
                other.is_yielding = True
                if other.service and not other.users:
                    self._dismiss(other)
            while slot.users and self._room(self.loaded) < needed:
                await self._changed.wait()
            self._claimed = 0
            for other in self.loaded:
                other.is_yielding = False
            self._notify()

    async def _start_within(self, slot: Slot, needed: int) -> None:
        await self._make_room(slot, needed)
        if not slot.users:
            return
        self.loaded.append(slot)
        try:
            async with self._loading:
                work = asyncio.to_thread(self._start, slot.offer, slot.state_bytes, self.shared)
                slot.service = await work
        except Exception:
            self.loaded.remove(slot)
            raise

    async def _load(self, slot: Slot) -> Refusal | None:
        refusal = None
        try:
            try:
                await self._start_within(slot, slot.bytes)
            except MemoryError:  # As on a GPU, whose memory the budget does not know.
                if not self.loaded:
                    raise
                await self._start_within(slot, self.budget.for_models)
        except Exception as error:
            known = refusal_for(error) or Refusal(400, str(error))
            status = 503 if known.status == 503 else 400
            refusal = Refusal(status, f"{slot.offer.name} cannot be loaded: {known}", "model")
        if not slot.service or not slot.users:
            self._rest(slot)
        return refusal

    def _rest(self, slot: Slot) -> None:
        if slot.is_leaving or slot.is_yielding or not slot.service or not slot.keep_alive:
            self._dismiss(slot)
        elif slot.keep_alive < math.inf:
            loop = asyncio.get_running_loop()
            slot.timer = loop.call_later(slot.keep_alive, self._dismiss, slot)

    def _slot_for(self, offer: Offer) -> Slot:
        """For an adapter that is new, the model is loaded again, with those that it had."""
        old = self._taking.get(key := _key(offer))
        if old and {*offer.adapters} <= {*old.offer.adapters}:
            return old
        had = old.offer.adapters if old and old.service else ()
        there = (one for one in had if one.path.exists())
        adapters = {one.name: one for one in (*there, *offer.adapters)}
        whole = replace(offer, adapters=tuple(adapters.values()))
        slot = Slot(whole, *self._share(whole), self._keep_alive)
        for other in list(self._taking.values()):  # It may also be an older version.
            own = other.offer.model
            if other is old or (own.name == offer.model.name and own != offer.model):
                self._dismiss(other)
        self._taking[key] = slot
        slot.loading = asyncio.ensure_future(self._load(slot))
        return slot

    async def find(self, body: ForModel) -> Offer:
        """The body's `model` then is its exact name."""

        def find() -> Offer:
            offer = self.offers.find(body.model, body.task)
            _key(offer)  # It reads the headers.
            return offer

        offer = await asyncio.to_thread(find)
        body.model = offer.name
        return offer

    @contextlib.asynccontextmanager
    async def using(self, body: ForModel) -> AsyncIterator[Service]:
        offer = await self.find(body)
        while (slot := self._slot_for(offer)).is_yielding:
            await self._changed.wait()
        if not slot.service and slot.users >= self._queue:
            raise Refusal(429, f"the queue is full: it holds {self._queue} answers; try again")
        if body.keep_alive is not None:
            slot.keep_alive = body.keep_alive if body.keep_alive >= 0 else math.inf
        if slot.timer:
            slot.timer.cancel()
        slot.users += 1
        try:
            if slot.loading and (refusal := await asyncio.shield(slot.loading)):
                raise Refusal(refusal.status, str(refusal), "model")
            assert slot.service
            yield slot.service
        finally:
            slot.users -= 1
            slot.last_used = time.monotonic()
            if slot.service and not slot.users:
                self._rest(slot)
            self._notify()

    async def stop(self, body: ForModel) -> None:
        """A model that is busy finishes its requests first, which this does not wait for."""
        name = body.model
        if name not in {slot.offer.model.name for slot in self.loaded}:  # Its files may be gone.
            name = (await self.find(body)).model.name
        slots = [s for s in (*self.loaded, *self._taking.values()) if s.offer.model.name == name]
        for slot in slots:
            self._dismiss(slot)
        while any(slot in self.loaded and not slot.users for slot in slots):
            await self._changed.wait()

    def close(self) -> None:
        for slot in self.loaded:
            if slot.service:
                slot.service.close()
