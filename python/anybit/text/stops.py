"""Finding strings in a text that comes in pieces."""

from collections.abc import Sequence

from anybit._core import InvalidArgument

MOST_STOPS = 64
LONGEST_STOP = 1000


def begun(text: str, sought: str) -> int:
    """How many of the text's last characters could be the beginning of `sought`."""
    start = text.find(sought[0], max(len(text) - len(sought) + 1, 0))
    while start >= 0 and not sought.startswith(text[start:]):
        start = text.find(sought[0], start + 1)
    return len(text) - start if start >= 0 else 0


class StopStrings:
    """Holds text back for as long as it could become a stop string."""

    def __init__(self, stops: str | Sequence[str] | None) -> None:
        stops = [stops] if isinstance(stops, str) else stops or ()
        if not isinstance(stops, Sequence) or not all(isinstance(stop, str) for stop in stops):
            raise InvalidArgument(f"stop is {stops!r:.60}, but must be a string or a list of them")
        if len(stops) > MOST_STOPS or not all(0 < len(stop) <= LONGEST_STOP for stop in stops):
            raise InvalidArgument(
                f"stop takes up to {MOST_STOPS} strings of 1 to {LONGEST_STOP:,} characters"
            )
        self._stops = list(stops)
        self.held = ""
        self.found: str | None = None

    def release(self) -> str:
        """What was held back, when the text has ended."""
        held, self.held = self.held, ""
        return held

    def stop_at(self, marker: str) -> bool:
        """For the markup that ends a model's reasoning, which may be asked for as a stop string."""
        self.found = marker if marker in self._stops else self.found
        return self.found is not None

    def add(self, text: str) -> str:
        """What can be given out now. Of several stop strings, the first to be complete counts."""
        text = self.held + text
        places = [(at + len(s), at, s) for s in self._stops if (at := text.find(s)) >= 0]
        if places:
            _, start, self.found = min(places)
            self.held = ""
            return text[:start]
        free = len(text) - max((begun(text, stop) for stop in self._stops), default=0)
        self.held = text[free:]
        return text[:free]
