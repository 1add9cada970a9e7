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


def format_explanation(model: anybit.Model, meter: CopyMeter) -> str:
    nodes = [["op", "nodes", "backend", "fell back because"]]
    rewrites = [["op", "nodes", "each stands for"]]
    for place in sorted(model.placements, key=lambda place: not place["folded"]):
        op = place["op"] + (" (while loading)" if place["folded"] else "")
        nodes.append([op, str(place["nodes"]), place["backend"], "; ".join(place["declined"])])
        if place["stands_for"]:
            parts = [(name, len(list(same))) for name, same in groupby(place["stands_for"])]
            ops = ", ".join(name if count == 1 else f"{count} x {name}" for name, count in parts)
            rewrites.append([place["op"], str(place["nodes"]), ops])
    copies = [["bytes copied", "to the device", "to the host"]]
    for phase, copied in meter.phases.items():
        copies.append([phase, f"{copied['to_device']:,}", f"{copied['to_host']:,}"])
    return "\n\n".join(format_table(rows) for rows in (nodes, rewrites, copies) if len(rows) > 1)
