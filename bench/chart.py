"""Draw build/bench.json as bars. Usage: chart.py > docs/performance.svg"""

import json
import math
from html import escape
from pathlib import Path

ROW, LEFT, WIDTH = 20, 470, 400
LEAST, MOST = 0.5, 128


def _x(ratio: float) -> float:
    return LEFT + WIDTH * math.log(min(max(ratio, LEAST), MOST) / LEAST, MOST / LEAST)


def main() -> None:
    rows = json.loads((Path(__file__).parents[1] / "build/bench.json").read_text())["comparisons"]
    rows = [
        row for row in rows if row["suite"] not in ("rows", "sets", "stored")
    ]  # They have no peer.
    height = ROW * (len(rows) + 3)
    print(
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {LEFT + WIDTH + 50} {height}" '
        'font-family="sans-serif" font-size="12">\n<rect width="100%" height="100%" fill="white"/>'
    )
    for tick in (0.5, 1, 2, 4, 8, 16, 32, 64, 128):
        print(
            f'<path d="M{_x(tick):.0f} {ROW}V{height - 2 * ROW}" stroke="#ddd"/>'
            f'<text x="{_x(tick):.0f}" y="{ROW - 6}" text-anchor="middle">{tick}x</text>'
        )
    for i, row in enumerate(rows, 1):
        y, end = ROW * i, _x(row["ratio"])
        colour = "#2a7ab9" if row["ratio"] >= 1 else "#d9822b"
        label = escape(f"{row['name']} / {row['peer']}")
        print(
            f'<text x="{LEFT - 8}" y="{y + 14}" text-anchor="end">{label}</text>'
            f'<path d="M{_x(1):.0f} {y + 10}H{end:.0f}" stroke="{colour}" stroke-width="12"/>'
            f'<text x="{max(end, _x(1)) + 5:.0f}" y="{y + 14}">{row["ratio"]:.2f}</text>'
        )
    print(
        f'<text x="{LEFT + WIDTH}" y="{height - 12}" text-anchor="end">Above 1, anybit is better.'
        "</text>\n</svg>"
    )


if __name__ == "__main__":
    main()
