"""The parts of a message that are pictures, as `transformers` and as OpenAI spell them."""

import base64
import binascii
import os
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from anybit._core import InvalidArgument
from anybit.media.pictures import LARGEST_FILE, Picture, read_file
from anybit.system.files import expand

if TYPE_CHECKING:
    from PIL.Image import Image

#: A file's path or its bytes, a `data:` URL, or a Pillow image.
Source: TypeAlias = "str | os.PathLike[str] | bytes | Image"

#: In one prompt.
MOST_PICTURES = 256


def is_picture(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in ("image", "image_url")


def parts_of(message: object) -> Sequence[Any]:
    content = message.get("content") if isinstance(message, Mapping) else None
    return content if isinstance(content, list | tuple) else ()


def count_pictures(messages: Sequence[object]) -> int:
    return sum(is_picture(part) for message in messages for part in parts_of(message))


def as_part(data: bytes, media_type: str) -> dict[str, Any]:
    """In JSON's types."""
    url = f"data:{media_type};base64,{base64.b64encode(data).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def _data_in(url: str) -> bytes:
    header, _, data = url.partition(",")
    if not header.lower().startswith("data:") or not header.lower().endswith(";base64"):
        raise InvalidArgument(
            f"a picture is given as {url!r:.60}, and anybit opens no address; send its data, "
            "as data:image/png;base64,..."
        )
    if len(data) > 2 * LARGEST_FILE:
        raise InvalidArgument(f"a picture's file is over the limit of {LARGEST_FILE:,} bytes")
    try:
        return base64.b64decode(data + "==", altchars=b"-_")
    except (binascii.Error, ValueError):
        raise InvalidArgument("a picture's data is not valid base64") from None


def picture_in(part: Mapping[str, Any], *, open_paths: bool) -> Picture:
    keys = ("image", "path", "url", "image_url")
    key, source = next(((k, part[k]) for k in keys if part.get(k) is not None), ("", None))
    source = source.get("url") if isinstance(source, Mapping) else source
    is_address = isinstance(source, str) and ("://" in source or source[:5].lower() == "data:")
    if isinstance(source, str | os.PathLike):
        may_open = open_paths and key in ("image", "path") and not is_address
        return Picture(read_file(expand(source)) if may_open else _data_in(str(source)))
    if isinstance(source, bytes | bytearray | memoryview):
        return Picture(bytes(source))
    if (pillow := sys.modules.get("PIL.Image")) and isinstance(source, pillow.Image):
        return Picture(source)
    if source is None:
        raise InvalidArgument('a picture\'s part is empty; give it an "image", or leave it out')
    raise InvalidArgument(
        f"a picture is {source!r:.60}, but must be a path, bytes, a data: URL or a Pillow image"
    )
