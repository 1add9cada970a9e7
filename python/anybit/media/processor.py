"""From a picture to the tiles that one model's tower takes."""

import hashlib
import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from anybit import _core
from anybit._core import Error, FileError, FormatError
from anybit.media import Medium
from anybit.media.layouts import FAMILIES, Layout
from anybit.media.pictures import MOST_PIXELS, Picture
from anybit.system.files import read_optional_json

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from PIL.Image import Image

FILES = ("processor_config.json", "preprocessor_config.json")


def _settings_in_gguf(file: Path, tower: _core.Tower) -> dict[str, Any]:
    """What such a file leaves out is as the family's models have it."""
    keys = json.loads(_core.gguf_metadata(file, False))
    own = {key.removeprefix("clip.vision."): value for key, value in keys.items()}
    size = {"longest_edge": own.get("preproc_image_size") or own.get("image_size")}
    if tower.kind == "qwen3_vl":
        least, most = own.get("image_min_pixels", 2**16), own.get("image_max_pixels", 2**24)
        size = {"shortest_edge": least, "longest_edge": most}
    return {"image_mean": own.get("image_mean"), "image_std": own.get("image_std"), "size": size}


def _settings_in(folder: Path) -> dict[str, Any]:
    settings = read_optional_json(folder / FILES[0]).get("image_processor")
    if not (settings := settings or read_optional_json(folder / FILES[1])):
        raise FileError(
            f"{folder} has no {FILES[1]}, which says how to size a picture; "
            "fetch it from the model's repository"
        )
    return dict(settings)


class Processor:
    def __init__(self, source: Path, tower: _core.Tower) -> None:
        """`source` is the model's folder, or its mmproj file."""
        import numpy as np
        import PIL

        self.family = FAMILIES[tower.kind]
        self._source, self._tower = source, tower
        with self._checked():
            given = _settings_in_gguf(source, tower) if source.is_file() else _settings_in(source)
            given = {name: value for name, value in given.items() if value is not None}
            self._settings = settings = {**self.family.defaults, **given}
            self._filter = range(6).index(settings["resample"])
            # The value of each channel for each byte.
            factor = (
                settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1
            )
            values = np.tile(np.arange(256.0) * factor, (3, 1)).T.astype(np.float32)
            if settings.get("do_normalize", True):
                mean, deviation = (np.float32(settings[k]) for k in ("image_mean", "image_std"))
                if not np.all(deviation > 0):
                    raise ValueError("image_std must be positive")
                values = (values - mean) / deviation
            self._values = values
        #: Of all that decides a picture's rows besides the picture. It reads the tower's weights.
        self.digest = hashlib.sha256(
            ascii([tower.digest(), PIL.__version__, self._filter]).encode() + values.tobytes()
        ).digest()

    @contextmanager
    def _checked(self) -> Iterator[None]:
        try:
            yield
        except Error:
            raise
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise FormatError(
                f"{self._source}: the settings for pictures are not valid: {error!r:.200}"
            ) from None

    @property
    def fingerprint(self) -> str:
        return ascii([self.digest, sorted(self._settings.items())])

    def _cut(self, picture: Picture, layout: Layout) -> "list[Image]":
        image = picture.decode()
        for size in layout.sizes:
            image = image.resize(size, self._filter)
        whole = image.resize(layout.overview, self._filter) if layout.overview else image
        return [*map(image.crop, layout.boxes), whole]

    def lay_out(self, picture: Picture) -> tuple[Layout, list[Medium]]:
        """The picture is decoded again only if the tower has to run."""
        import numpy as np

        with self._checked():
            layout = self.family.lay_out(picture.size, self._settings, self._tower)
            if not all(w > 0 and 0 < h * w <= MOST_PIXELS for w, h in layout.sizes):
                raise ValueError(f"they make a picture of {layout.sizes[-1]} pixels")
        unread: dict[int, Image] = {}
        turn = threading.Lock()

        def read(number: int) -> "NDArray[np.float32]":
            with turn:
                if number not in unread:
                    unread.update(list(enumerate(self._cut(picture, layout)))[number:])
                tile = unread.pop(number)
            return np.asarray(self._values[np.asarray(tile), np.arange(3)])

        name = self.digest + picture.digest + ascii(layout).encode()
        return layout, [
            Medium((h, w, 3), hashlib.sha256(name + b"%d" % i).digest(), partial(read, i))
            for i, (w, h) in enumerate(layout.tiles)
        ]
