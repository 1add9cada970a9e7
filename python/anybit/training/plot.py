"""The curve of the loss, as an SVG picture."""

import math
from collections.abc import Mapping, Sequence

_WIDTH, _HEIGHT, _LEFT, _TOP, _RIGHT, _BOTTOM = 640, 360, 56, 36, 616, 316
_MOST_POINTS = 500


def _ticks(most: float, least_step: float) -> list[float]:
    """Round numbers from 0 to at least `most`."""
    unit = 10 ** math.floor(math.log10(rough := max(most / 6, least_step)))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    return [i * step for i in range(max(1, math.ceil(most / step)) + 1)]


def plot(losses: Sequence[float], held_out: Mapping[int, float], steps: int) -> str:
    """`losses` has one for each step so far, and `held_out` some by their step."""
    run = math.ceil(len(losses) / _MOST_POINTS) or 1
    parts = {first + 1: losses[first : first + run] for first in range(0, len(losses), run)}
    curves = {"training": {step: sum(part) / len(part) for step, part in parts.items()}}
    curves |= {"held out": dict(held_out)} if held_out else {}
    across = _ticks(steps, 1)
    up = _ticks(max(max(curve.values(), default=0) for curve in curves.values()), 1e-6)

    def x(step: float) -> str:
        return f"{_LEFT + step / across[-1] * (_RIGHT - _LEFT):.1f}"

    def y(loss: float) -> str:
        return f"{_BOTTOM - loss / up[-1] * (_BOTTOM - _TOP):.1f}"

    def text(at_x: object, at_y: object, words: str, anchor: str, colour: str = "#333") -> str:
        place = f'x="{at_x}" y="{at_y}" dy="4" text-anchor="{anchor}"'
        return f'<text {place} fill="{colour}">{words}</text>'

    shapes = [f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>']
    for loss in up:
        shapes += [f'<path d="M{_LEFT} {y(loss)}H{_RIGHT}" stroke="#ddd"/>']
        shapes += [text(_LEFT - 8, y(loss), f"{loss:g}", "end")]
    shapes += [text(x(step), _BOTTOM + 14, f"{step:,.0f}", "middle") for step in across]
    shapes += [text((_LEFT + _RIGHT) // 2, _HEIGHT - 12, "step", "middle")]
    shapes += [text(_LEFT, 16, "loss for each token", "start")]
    for i, (name, curve) in enumerate(curves.items()):
        colour = ("#1f6fb4", "#c8500a")[i]
        points = " ".join(f"{x(step)},{y(loss)}" for step, loss in curve.items())
        shapes += [f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>']
        shapes += [text(_RIGHT - 80 * i, 16, name, "end", colour)]
    frame = f'viewBox="0 0 {_WIDTH} {_HEIGHT}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *shapes, "</svg>\n"])
