"""The bitsandbytes adapter. It starts by itself when bitsandbytes is imported.

Importing this module does not import PyTorch; `activate` does.
"""

from dataclasses import dataclass, field
from importlib import metadata

from anybit import _core

__all__ = ["Status", "status"]

SUPPORTED_VERSIONS = ("0.49", "0.50", "0.51")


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
        if ".".join(status.version.split(".")[:2]) not in SUPPORTED_VERSIONS:
            known = f"{SUPPORTED_VERSIONS[0]} to {SUPPORTED_VERSIONS[-1]}"
            raise _core.Unsupported(f"it supports bitsandbytes {known}, not {status.version}")
        _core.host_runtime()  # A bad ANYBIT_ variable shows here, and not in the user's first op.

        import torch

        if not hasattr(torch.library, "get_kernel"):
            raise _core.Unsupported(f"it needs PyTorch 2.9 or newer, not {torch.__version__}")

        from anybit.bnb import patches, registration

        status.patches, status.declined = patches.apply()
        # Repacked weights reach gemv_4bit in a layout of their own.
        avoid = ("gemv_4bit", "gemv_4bit.out") if patches.REPACKING in status.declined else ()
        status.ops, declined_ops = registration.register(avoid)
        status.declined += declined_ops
    except Exception as error:
        status.reason = str(error)
        return f"anybit leaves bitsandbytes alone: {error}"
    status.reason = None
    if status.declined:
        names = ", ".join(status.declined)
        return f"anybit leaves alone what has changed in bitsandbytes {status.version}: {names}"
    return None
