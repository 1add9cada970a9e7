"""How each family sizes a picture, cuts it into tiles, and writes those in a prompt.

The settings are those of the model's image processor in `transformers`, and so are the defaults.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from anybit._core import InvalidArgument, Tower

Size = tuple[int, int]
Box = tuple[int, int, int, int]
Settings = Mapping[str, Any]

#: Pillow's filters.
_LANCZOS, _BILINEAR, _BICUBIC = 1, 2, 3
_HALF = {"image_mean": 0.5, "image_std": 0.5}
_CLIP = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_MOST_TILES = 256


@dataclass(frozen=True)
class Layout:
    #: The sizes, each a width and a height, that the picture is given one after the other.
    sizes: Sequence[Size]
    #: Its place in the prompt: texts, and the numbers of the tower's rows that go between them.
    prompt: Sequence[str | int]
    #: The tiles that are cut from it. After them comes the whole, at this size.
    boxes: Sequence[Box] = field(default=())
    overview: Size | None = None

    @property
    def tiles(self) -> list[Size]:
        cut = [(right - left, bottom - top) for left, top, right, bottom in self.boxes]
        return [*cut, self.overview or self.sizes[-1]]


def _with_long_side(size: Size, long: int, short: Callable[[int], int]) -> Size:
    """`short` rounds the other side, which keeps the aspect ratio."""
    ratio = size[0] / size[1]
    if ratio >= 1:
        return long, max(short(int(long / ratio)), 1)
    return max(short(int(long * ratio)), 1), long


def _idefics3(size: Size, settings: Settings, tower: Tower) -> Layout:
    side, rows = tower.side, (tower.side // tower.patch // tower.merge) ** 2
    stated = settings["size"]
    if longest := stated.get("longest_edge"):
        size = _with_long_side(size, longest, lambda other: other + other % 2)
        size = _with_long_side(size, 4096, int) if max(size) > 4096 else size
    else:
        size = stated["width"], stated["height"]
    around = "<fake_token_around_image>"
    overview: list[str | int] = [f"{around}<global-img>", rows, around]
    if not settings["do_image_splitting"] or max(size) <= side:
        return Layout([size, (side, side)], overview)

    def in_tiles(length: int) -> int:
        return max(math.ceil(length / side), 1) * side

    width, height = filled = _with_long_side(size, in_tiles(max(size)), in_tiles)
    if width * height > _MOST_TILES * side * side:
        raise InvalidArgument(f"the processor's settings ask for over {_MOST_TILES} tiles")
    boxes: list[Box] = []
    prompt: list[str | int] = []
    for y in range(height // side):
        for x in range(width // side):
            boxes.append((x * side, y * side, (x + 1) * side, (y + 1) * side))
            prompt += [f"{around}<row_{y + 1}_col_{x + 1}>", rows]
        prompt.append("\n")
    return Layout([size, filled], [*prompt, "\n", *overview], boxes, (side, side))


def _qwen(size: Size, settings: Settings, tower: Tower) -> Layout:
    step, area = tower.patch * tower.merge, size[0] * size[1]
    if max(size) > 200 * min(size):
        raise InvalidArgument(
            f"a picture has {size[0]:,} x {size[1]:,} pixels, but this model takes none that is "
            "over 200 times as long as it is wide"
        )
    most = settings.get("max_pixels") or settings["size"]["longest_edge"]
    least = settings.get("min_pixels") or settings["size"]["shortest_edge"]
    most = min(most, tower.most_patches * tower.patch**2)
    columns, rows = (round(side / step) for side in size)
    if columns * rows * step**2 > most:
        columns, rows = (max(math.floor(side / math.sqrt(area / most) / step), 1) for side in size)
    elif columns * rows * step**2 < least:
        columns, rows = (math.ceil(side * math.sqrt(least / area) / step) for side in size)
    return Layout([(columns * step, rows * step)], [columns * rows])


def _gemma3(_: Size, __: Settings, tower: Tower) -> Layout:
    rows = (tower.side // tower.patch // tower.merge) ** 2
    return Layout([(tower.side, tower.side)], ["\n\n<start_of_image>", rows, "<end_of_image>\n\n"])


def _gemma4(size: Size, settings: Settings, tower: Tower) -> Layout:
    """Every picture gets nearly as many rows as it may."""
    step, most = tower.patch * tower.merge, settings["max_soft_tokens"]
    factor = math.sqrt(most * step**2 / (size[0] * size[1]))
    columns, rows = (math.floor(factor * side / step) for side in size)
    if not rows:
        columns, rows = min(size[0] // size[1], most), 1
    elif not columns:
        columns, rows = 1, min(size[1] // size[0], most)
    return Layout([(columns * step, rows * step)], ["<|image>", columns * rows, "<image|>"])


def _pixtral(size: Size, settings: Settings, tower: Tower) -> Layout:
    step, stated = tower.patch * tower.merge, settings["size"]
    longest = math.isqrt(tower.most_patches) // tower.merge * step
    bounds = (min(stated.get("longest_edge") or stated[k], longest) for k in ("width", "height"))
    ratio = max(1, *(side / bound for side, bound in zip(size, bounds, strict=True)))
    columns, rows = (max(math.ceil(math.floor(side / ratio) / step), 1) for side in size)
    lines: list[str | int] = [columns, "[IMG_BREAK]"]
    return Layout([(columns * step, rows * step)], [*(lines * rows)[:-1], "[IMG_END]"])


@dataclass(frozen=True)
class Family:
    lay_out: Callable[[Size, Settings, Tower], Layout]
    defaults: Settings
    #: The token that a chat template writes for a picture, and what it writes around that.
    placeholder: str
    around: tuple[str, str] = ("", "")


_GEMMA4 = Family(
    _gemma4, {"resample": _BICUBIC, "do_normalize": False, "max_soft_tokens": 280}, "<|image|>"
)

#: By `Tower.kind`.
FAMILIES = {
    "idefics3": Family(
        _idefics3,
        _HALF | {"resample": _LANCZOS, "size": {"longest_edge": 1456}, "do_image_splitting": True},
        "<image>",
    ),
    "qwen3_vl": Family(
        _qwen,
        _CLIP | {"resample": _BICUBIC, "size": {"shortest_edge": 3136, "longest_edge": 1003520}},
        "<|image_pad|>",
        ("<|vision_start|>", "<|vision_end|>"),
    ),
    "gemma3": Family(_gemma3, _HALF | {"resample": _BILINEAR}, "<start_of_image>"),
    "gemma4": _GEMMA4,
    "gemma4_unified": _GEMMA4,
    "mistral3": Family(
        _pixtral, _CLIP | {"resample": _BICUBIC, "size": {"longest_edge": 1024}}, "[IMG]"
    ),
}
