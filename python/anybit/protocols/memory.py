"""The responses that a later request can go on from."""

import json
import threading
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass

from anybit.text.dialect.tools import Json

#: Of all clients together.
MOST_BYTES = 64 * 2**20
_ENTRY_BYTES = 500


class Store:
    """In memory only. Each entry has what its turn has added, and names the one before."""

    def __init__(self, most_bytes: int = MOST_BYTES) -> None:
        self.most_bytes = most_bytes
        self.lock = threading.Lock()
        #: By scope and id. The first was used longest ago.
        self.entries = OrderedDict[tuple[Hashable, str], tuple[str | None, str]]()
        self.bytes = 0

    def remove(self, key: tuple[Hashable, str]) -> bool:
        entry = self.entries.pop(key, None)
        self.bytes -= len(entry[1]) + _ENTRY_BYTES if entry else 0
        return entry is not None


@dataclass(frozen=True)
class Memory:
    """One scope's part of a store."""

    store: Store
    scope: Hashable

    def _chain(self, name: str | None) -> list[str] | None:
        """From that turn back to the first. All of them count as used now."""
        turns = []
        while name is not None:
            if (self.scope, name) not in self.store.entries:
                return None
            self.store.entries.move_to_end((self.scope, name))
            name, text = self.store.entries[self.scope, name]
            turns.append(text)
        return turns

    def turns(self, name: str) -> list[Json] | None:
        """Up to and with this one, if all of them are there."""
        with self.store.lock:
            found = self._chain(name)
        return None if found is None else list(map(json.loads, reversed(found)))

    def turn(self, name: str) -> Json | None:
        entry = self.store.entries.get((self.scope, name))
        return json.loads(entry[1]) if entry else None

    def keep(self, name: str, before: str | None, turn: Json) -> None:
        store, text = self.store, json.dumps(turn)
        with store.lock:
            store.entries[self.scope, name] = before, text
            store.bytes += len(text) + _ENTRY_BYTES
            self._chain(before)
            while store.bytes > store.most_bytes:
                store.remove(next(iter(store.entries)))

    def forget(self, name: str) -> bool:
        with self.store.lock:
            return self.store.remove((self.scope, name))
