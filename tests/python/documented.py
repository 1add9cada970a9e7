"""The tables of docs/backends.md, to be held against the code."""

import re

from checkpoints import ROOT


def documented(heading):
    """The table with this first heading, as {row: {column: text}}."""
    text = (ROOT / "docs/backends.md").read_text()
    table = re.search(rf"^\| {heading} \|.*?\n\n", text, re.MULTILINE | re.DOTALL)[0]
    head, _, *rows = (
        [cell.strip().strip("`") for cell in line.split("|")[1:-1]]
        for line in table.strip().splitlines()
    )
    return {
        name: dict(zip(head[1:], row[1:], strict=True))
        for row in rows
        for name in row[0].split("`, `")
    }


def found_in(report):
    """For each op of `anybit check`'s report, the word that the table should have."""
    return {
        op: "no" if not counts["passed"] else "some" if counts["declined"] else "yes"
        for op, counts in report["ops"].items()
        if op != "digests"
    }
