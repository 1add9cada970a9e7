"""How the commands put things: notes and tables."""

from collections.abc import Sequence

from anybit.system.terminal import tell


def note(text: str) -> None:
    tell(f"anybit: note: {text}")


def format_table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


_told: set[str] = set()


def note_once(text: str) -> None:
    """A full disk fails again for each file, so all that begin alike, up to a colon, are one."""
    if (kind := text.partition(": ")[0]) not in _told:
        _told.add(kind)
        note(text)
