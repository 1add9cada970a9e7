"""Draw the table in docs/quantizing.md. Usage: quantizers_chart.py > docs/quantizing.svg"""

import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

ROW = re.compile(r"^\| (\S+) \| (\w+) \| ([\d,]+) \| ([\d.]+) \| ([\d.]+) \|", re.MULTILINE)
PANEL, LEFT, TOP, WIDTH, HEIGHT = 430, 55, 40, 330, 240
SIDES = {"peer": ("llama.cpp", "#d9822b"), "anybit": ("anybit", "#2a7ab9")}


def _text(x: float, y: float, text: object, anchor: str = "middle", colour: str = "black") -> None:
    print(f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="{colour}">{text}</text>')


def _panel(left: int, model: str, rows: list[dict[str, Any]]) -> None:
    sizes = [row["MB"] for row in rows]
    least, most = 0.97 * min(sizes), 1.03 * max(sizes)

    def place(megabytes: float, kl: float) -> tuple[float, float]:
        x = left + WIDTH * (megabytes - least) / (most - least)
        return x, TOP + HEIGHT * math.log(0.2 / kl) / math.log(0.2 / 0.005)

    _text(left + WIDTH / 2, TOP - 20, f"{model}: KL divergence by file size")
    for kl in (0.005, 0.01, 0.02, 0.05, 0.1, 0.2):
        x, y = place(least, kl)
        print(f'<path d="M{x:.0f} {y:.0f}h{WIDTH}" stroke="#ddd"/>')
        _text(x - 6, y + 4, kl, "end")
    for size, row in zip(sizes, rows, strict=True):
        for line, label in enumerate((f"{size:.0f} MB", row["name"]), 1):
            _text(place(size, 1)[0], TOP + HEIGHT + 16 * line, label)
    for side, (name, colour) in SIDES.items():
        points = sorted(place(row["MB"], row[side]) for row in rows)
        path = " ".join(f"{x:.0f},{y:.0f}" for x, y in points)
        print(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>')
        for x, y in points:
            print(f'<circle cx="{x:.0f}" cy="{y:.0f}" r="4" fill="{colour}"/>')
        _text(points[-1][0] + 9, points[-1][1] + 4, name, "start", colour)


def main() -> None:
    page = (Path(__file__).parents[1] / "docs/quantizing.md").read_text()
    results = defaultdict(list)
    for model, name, size, ours, theirs in ROW.findall(page):
        figures = {"MB": int(size.replace(",", "")), "anybit": float(ours), "peer": float(theirs)}
        results[f"SmolLM2-{model}"].append({"name": name, **figures})
    print(
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {PANEL * len(results) + 20} 325" '
        'font-family="sans-serif" font-size="11">\n<rect width="100%" height="100%" fill="white"/>'
    )
    for i, (model, rows) in enumerate(results.items()):
        _panel(LEFT + i * PANEL, model, rows)
    print("</svg>")


if __name__ == "__main__":
    main()
