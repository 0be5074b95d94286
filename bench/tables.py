"""Formats the figures as Markdown tables, and puts those in their places in a page."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from bench.targets import Results, Row, label, targets


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _mebibytes(value: float) -> str:
    return _number(value / 2**20)


# The heading and the format of each figure that the tables show.
COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "way": ("Run by", str),
    "equations": ("Equations", _number),
    "steps": ("Steps", _number),
    "loops": ("`while` loops", _number),
    "seconds": ("Seconds", _number),
    "cpu": ("CPU seconds", _number),
    "bytes": ("Bytes per particle", _number),
    "peak": ("MiB per device", _mebibytes),
    "moved": ("MiB moved per device", _mebibytes),
    "sent": ("Bytes sent per particle", _number),
    "error": ("Error", lambda value: f"{value:.0e}" if value else "0"),
    "strays": ("Strays", _number),
    "planning": ("Planning, s", _number),
    "compiling": ("Trace to executable, s", _number),
}


def blocks(results: Results) -> dict[str, str]:
    """A table for each subset, by its name, and one of all targets, under "targets"."""
    rows = [
        (
            each.work,
            each.figure,
            f"{each.relation} {each.bound:g}",
            _number(each.measured),
            "yes" if each.holds else "**no**",
        )
        for each in targets(results)
    ]
    figures = {subset: _figures(rows) for subset, rows in results.items()}
    return figures | {"targets": _table(("Work", "Figure", "Target", "Measured", "Met"), rows)}


def _figures(rows: list[Row]) -> str:
    ran = any("seconds" in row for row in rows)
    keys = [key for key in COLUMNS if any(key in row for row in rows) and not (ran and key == "peak")]
    cells = [[label(row), *(COLUMNS[key][1](row[key]) if key in row else "" for key in keys)] for row in rows]
    machines = "; ".join(dict.fromkeys(row["machine"] for row in rows))
    note = "Measured" if "peak" not in keys else "Compiled, not run" if "compiling" in keys else "Planned, not run"
    return f"{_table(['Work', *(COLUMNS[key][0] for key in keys)], cells)}\n\n{note}: {machines}."


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows))


def refreshed(page: str, tables: Mapping[str, str]) -> str:
    """Returns `page` with each table between its `<!-- bench:NAME -->` and `<!-- /bench -->`, if it has those."""

    def fill(match: re.Match[str]) -> str:
        name = match[1]
        return f"<!-- bench:{name} -->\n{tables[name]}\n<!-- /bench -->" if name in tables else match[0]

    return re.sub(r"<!-- bench:([\w-]+) -->(?:(?!<!-- bench:).)*?<!-- /bench -->", fill, page, flags=re.DOTALL)
