"""Lengths of time, as Go and so Ollama's clients write them."""

import re

_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600, "": 1}
_PART = r"(\d+\.?\d*|\.\d+)(ns|us|µs|ms|s|m|h|$)"


def seconds_in(given: object) -> object:
    """Of a string such as `90`, `5m`, `1h30m` or `-1`. Anything else stays as it is."""
    if not isinstance(given, str):
        return given
    if len(given) > 64 or not re.fullmatch(rf"[-+]?({_PART})+", given):
        raise ValueError("it must be seconds, or a time such as 5m or 1h30m")
    seconds = sum(float(number) * _UNITS[unit] for number, unit in re.findall(_PART, given))
    return -seconds if given.startswith("-") else seconds
