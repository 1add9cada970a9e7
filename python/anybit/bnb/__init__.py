"""The bitsandbytes adapter. It starts by itself when bitsandbytes is imported.

Importing this module does not import PyTorch; `activate` does.
"""

import re
from dataclasses import dataclass, field
from importlib import metadata

from anybit import _core

__all__ = ["Status", "status"]

#: The versions that have been tested. An op of a later one is served if it passes a self-check.
OLDEST, NEWEST = (0, 49), (0, 51)


@dataclass
class Status:
    #: Why it is not active.
    reason: str | None
    version: str | None = None
    #: The `torch.ops.bitsandbytes` ops that it serves.
    ops: list[str] = field(default_factory=list)
    #: What it serves outside the op registry.
    patches: list[str] = field(default_factory=list)
    #: What it leaves to bitsandbytes, because that is not as expected.
    declined: list[str] = field(default_factory=list)
    #: For each of those, why.
    causes: dict[str, str] = field(default_factory=dict)
    #: Whether bitsandbytes is newer than anybit, so that each op was first held against its own.
    self_checked: bool = False

    @property
    def active(self) -> bool:
        return bool(self.ops or self.patches)


status = Status("bitsandbytes is not loaded, or ANYBIT_DISABLE is set")


def activate() -> str | None:
    """Take over what can be taken over. Returns a warning about the rest, if there is any."""
    if status.active:
        return None
    try:
        # bitsandbytes calls us before it has set its __version__.
        status.version = metadata.version("bitsandbytes")
        version = tuple(map(int, re.findall(r"\d+", status.version)[:2]))
        if version < OLDEST:
            needed = f"{OLDEST[0]}.{OLDEST[1]}"
            raise _core.Unsupported(
                f"it needs bitsandbytes {needed} or newer, not {status.version}"
            )
        _core.host_runtime()  # A bad ANYBIT_ variable shows here, and not in the user's first op.

        import torch

        if not hasattr(torch.library, "get_kernel"):
            raise _core.Unsupported(f"it needs PyTorch 2.9 or newer, not {torch.__version__}")

        from anybit.bnb import patches, registration

        status.self_checked = version > NEWEST
        causes = registration.find_changes(self_check=status.self_checked)
        status.patches = patches.apply(causes)
        if patches.REPACKING in causes:  # Such weights reach these in a layout of their own.
            causes |= dict.fromkeys(("gemv_4bit", "gemv_4bit.out"), "weights may be repacked")
        status.ops = registration.register(causes)
        status.declined, status.causes = list(causes), causes
    except Exception as error:
        status.reason = str(error)
        return f"anybit leaves bitsandbytes alone: {error}"
    status.reason = None
    if status.declined:
        names = ", ".join(status.declined)
        return f"anybit leaves alone what has changed in bitsandbytes {status.version}: {names}"
    return None
