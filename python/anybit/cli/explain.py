"""`--explain`: which backend ran what, and what was copied for it."""

from itertools import groupby

import anybit
from anybit.cli.output import format_table


class CopyMeter:
    """The bytes that cross between the host and devices, phase by phase."""

    def __init__(self) -> None:
        self._before = anybit.get_copied_bytes()
        self.phases: dict[str, dict[str, int]] = {}

    def end_phase(self, name: str) -> None:
        now = anybit.get_copied_bytes()
        self.phases[name] = {key: count - self._before[key] for key, count in now.items()}
        self._before = now


def _describe(op: str, folded: bool, stands_for: list[str]) -> str:
    parts = [(name, len(list(same))) for name, same in groupby(stands_for)]
    ops = ", ".join(name if count == 1 else f"{count} x {name}" for name, count in parts)
    return op + (f" (for {ops})" if ops else "") + (" (while loading)" if folded else "")


def format_explanation(model: anybit.Model, meter: CopyMeter) -> str:
    nodes = [["op", "nodes", "backend", "fell back because"]]
    for place in sorted(model.placements, key=lambda place: not place["folded"]):
        op = _describe(place["op"], place["folded"], place["stands_for"])
        nodes.append([op, str(place["nodes"]), place["backend"], "; ".join(place["declined"])])
    copies = [["bytes copied", "to the device", "to the host"]]
    for phase, copied in meter.phases.items():
        copies.append([phase, f"{copied['to_device']:,}", f"{copied['to_host']:,}"])
    return "\n\n".join(format_table(rows) for rows in (nodes, copies))
