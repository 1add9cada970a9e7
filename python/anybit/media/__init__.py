"""Pictures and recordings, from their files to what a model's tower takes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

#: In a prompt's token ids, it stands for one row of a medium.
MEDIA_TOKEN = -1


@dataclass(frozen=True)
class Medium:
    """As in anybit/llm/media.hpp."""

    shape: tuple[int, ...]
    digest: bytes
    read: "Callable[[], NDArray[np.float32]]"
