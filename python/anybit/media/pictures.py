"""A picture's file, and what a viewer would show of it."""

import hashlib
import io
import struct
import threading
import warnings
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from anybit._core import Error, FileError, FormatError, InvalidArgument

if TYPE_CHECKING:
    from PIL.Image import Image

LARGEST_FILE = 32 * 2**20
MOST_PIXELS = 2**26
#: Pillow knows more, and starts other programs for some of those.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_REMEMBERED = 4096

#: The sizes of the files that have been decoded, by their digests. A conversation brings its
#: pictures again with each request.
_sizes = OrderedDict[bytes, tuple[int, int]]()
_quiet = threading.Lock()
#: A picture at the limit takes half a gigabyte on its way.
_decoding = threading.Semaphore(2)


def media_type(start: bytes) -> str | None:
    """Such as `image/png`, if a file that begins so is a picture."""
    from PIL import Image

    Image.init()
    accepts = {name: Image.OPEN[name][1] for name in _FORMATS if name in Image.OPEN}
    return next((Image.MIME[name] for name, test in accepts.items() if test and test(start)), None)


def _check_pixels(image: "Image") -> None:
    if not 0 < image.width * image.height <= MOST_PIXELS:
        raise InvalidArgument(
            f"a picture has {image.width:,} x {image.height:,} pixels, "
            f"and the limit is {MOST_PIXELS:,} in all"
        )


@contextmanager
def _explained() -> Iterator[None]:
    from PIL import Image, UnidentifiedImageError

    try:
        yield
    except (Error, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise InvalidArgument(f"a picture has over the limit of {MOST_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        formats = ", ".join(_FORMATS)
        raise FormatError(f"a picture is damaged, or in none of these formats: {formats}") from None
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise FormatError(f"a picture is damaged: {error!s:.100}") from None


def _as_shown(image: "Image") -> "Image":
    """Upright, in 8 bits of RGB, and on white. It may change `image`, whose pixels are loaded."""
    import numpy as np
    from PIL import Image, ImageCms, ImageOps

    if image.mode in ("I", "F"):
        raise InvalidArgument("a picture has 32-bit samples, whose range is unknown; use 8 or 16")
    with suppress(TypeError, ValueError, SyntaxError, struct.error):  # As viewers ignore bad tags.
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):
        values = np.asarray(image, np.uint32)
        is_clear = values == image.info.get("transparency", -1)
        image = Image.fromarray(np.where(is_clear, 255, (values + 128) // 257).astype(np.uint8))
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(ImageCms.PyCMSError):
            theirs, ours = io.BytesIO(profile), ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, theirs, ours, outputMode="RGB") or image
    if image.has_transparency_data:
        clear = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(clear, mask=clear)
    return image if image.mode == "RGB" else image.convert("RGB")


def _decode(data: bytes) -> "Image":
    from PIL import Image

    with _decoding, _explained():
        with _quiet, warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            Image.init()
            image = Image.open(io.BytesIO(data), formats=[f for f in _FORMATS if f in Image.OPEN])
        _check_pixels(image)
        image.load()
        return _as_shown(image)


def read_file(path: Path) -> bytes:
    """No more than it takes to pass the limit."""
    try:
        with path.open("rb") as file:
            return file.read(LARGEST_FILE + 1)
    except (OSError, ValueError) as error:
        raise FileError(f"cannot read {path!s:.200}: {getattr(error, 'strerror', error)}") from None


class Picture:
    """One that is known to decode. It keeps its file, which is far smaller than its pixels."""

    def __init__(self, source: "bytes | Image") -> None:
        self._source = source
        if not isinstance(source, bytes):
            with _explained():
                _check_pixels(source)
                self._source = image = _as_shown(source.copy())
            self.size = image.size
            self.digest = hashlib.sha256(b"pixels %d %d " % image.size + image.tobytes()).digest()
            return
        if len(source) > LARGEST_FILE:
            raise InvalidArgument(f"a picture's file is over the limit of {LARGEST_FILE:,} bytes")
        self.digest = hashlib.sha256(source).digest()
        known = _sizes.pop(self.digest, None)
        self.size = _sizes[self.digest] = known or _decode(source).size
        if len(_sizes) > _REMEMBERED:
            _sizes.popitem(last=False)

    def decode(self) -> "Image":
        return _decode(self._source) if isinstance(self._source, bytes) else self._source
