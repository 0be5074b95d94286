"""Writes a plan as a self-contained web page.

Source lines run down the page, and arcs show the arrays between them.
"""

from __future__ import annotations

import html
import json
from collections.abc import Sequence
from importlib import resources
from string import Template

from planner.report import summary
from planner.report.network import Group, GroupedPlan, grouped, loop_title
from planner.report.palette import GREY, Swatch, layout_in_words, layout_name, stroke_width, swatches
from planner.report.pictures import drawing
from planner.report.records import PlanRecord
from planner.words import clipped, counted, in_bytes, printable

# In pixels: the margin for arcs, the width of a row, its height with and without a sharded array, the gap between
# rows, and the indentation of a loop.
ARCS, ROW, TALL, SHORT, GAP, INSET = 190, 560, 46, 24, 6, 10


def _text(value: object, width: int = 10_000) -> str:
    return html.escape(clipped(printable(str(value)), width))


def fragment(plan: PlanRecord) -> str:
    """Returns the summary as HTML for a notebook, without scripts or a style sheet."""
    steps = "".join(_row(step.cells(), "td") for step in summary.rows_of(plan))
    return (
        f"<div><p><b>{_text(summary.headline(plan))}</b></p>{_steps_table(steps)}"
        f"<p>{_text(' '.join([*summary.outlook(plan), *summary.remarks(plan)]))}</p>{_findings(plan)}</div>"
    )


def _row(cells: Sequence[object], tag: str, attributes: str = "", numbers: int = 2) -> str:
    """Returns a row of a table. Its last cells hold `numbers`, and are aligned to the right."""
    sides = ["left"] * (len(cells) - numbers) + ["right"] * numbers
    inside = "".join(f'<{tag} style="text-align:{side}">{_text(cell)}</{tag}>' for cell, side in zip(cells, sides))
    return f"<tr{attributes}>{inside}</tr>"


def _steps_table(rows: str) -> str:
    return f"<table>{_row(summary.COLUMNS, 'th')}{rows}</table>" if rows else "<p>No step communicates.</p>"


def _findings(plan: PlanRecord) -> str:
    items = "".join(f"<li><b>{_text(f.severity)}</b> {_text(f)}</li>" for f in plan.findings)
    return f'<ul class="findings">{items}</ul>' if items else ""


def _time(plan: PlanRecord) -> str:
    """Returns the estimated time among the totals, or says how to get one."""
    if (time := plan.seconds) is None:
        return "<span><b>No time estimate</b>give the ProcessMesh its hardware= for one</span>"
    parts = f"compute {time.compute:.2g}, memory {time.memory:.2g}, links {time.links:.2g}"
    return f"<span><b>{time:.2g} s</b>a call, estimated: {parts}</span>"


def _peak(plan: PlanRecord) -> str:
    """Returns the table of what a device holds when its memory is at the peak."""
    rows = [
        _row((each.source if each.source.file else "", each.what, in_bytes(each.bytes)), "td", numbers=1)
        for each in plan.alive
    ]
    table = f'<table id="peak">{_row(("line", "largest array", "memory"), "th", numbers=1)}{"".join(rows)}</table>'
    savings = f"<p>To fit the memory limit it {_text(plan.savings)}.</p>" if plan.savings else ""
    return (table if rows else "<p>The plan does not record it.</p>") + savings


def to_html(plan: PlanRecord) -> str:
    graph, steps = grouped(plan), summary.rows_of(plan)
    colours = swatches(graph.tensors)
    panels = [(group.label, group.ops, group.tensors[:1] if not group.ops else []) for group in graph.groups]
    panels += [(f"{step.ops[0].source} {step.ops[0].serves}", step.ops, []) for step in steps]
    data = {
        "ops": [
            [
                printable(f"{op.id} {op.type} {' '.join(t.type for t in op.outputs[:2])}"),
                str(op),
                op.collectives > 0 and op.kind not in summary.STRAY_KINDS,
            ]
            for op in plan.ops
        ],
        "groups": [
            [printable(title), [op.id for op in ops], "".join(f"{t}\nwhy: {printable(t.why)}" for t in tensors)]
            for title, ops, tensors in panels
        ],
    }
    rows = (
        _row(s.cells(), "td", f' tabindex="0" data-group="{i}"') for i, s in enumerate(steps, len(graph.groups))
    )
    template = Template(resources.files(__package__).joinpath("page.html").read_text("utf-8"))
    return template.substitute(
        name=_text(plan.name),
        mesh=_text(plan.mesh),
        devices=counted(plan.mesh.size, "device"),
        peak=in_bytes(plan.peak_bytes),
        moved=in_bytes(plan.moved_bytes),
        ops=f"{len(plan.ops):,}",
        time=_time(plan),
        alive=_peak(plan),
        replicated=summary.replication(plan),
        findings=_findings(plan),
        steps=_steps_table("".join(rows)),
        remarks=_text(" ".join(summary.remarks(plan))),
        layouts="".join(_card(i, name, swatch) for i, (name, swatch) in enumerate(colours.items())),
        graph=_Chart(graph, colours).svg(),
        data=json.dumps(data).replace("<", "\\u003c"),
    )


def _card(number: int, name: str, swatch: Swatch) -> str:
    """Returns the figure that illustrates one layout."""
    layout = swatch.example.layout
    shape, labels = drawing(layout, swatch.colour)
    copies = f", {layout.replicas:,} copies" if layout.replicas > 1 else ""
    return (
        f'<figure><svg viewBox="0 0 230 150" role="img"><g id="layout{number}">{shape}'
        f"</g>{labels}</svg><figcaption><b>{_text(name)}</b><br>{_text(swatch.example.type)}<br>"
        f"block {list(layout.local_shape)}{copies}<p>{_text(layout_in_words(layout))}</p></figcaption></figure>"
    )


class _Chart:
    """Lays out the graph as SVG, one row at a time from the top."""

    def __init__(self, graph: GroupedPlan, colours: dict[str, Swatch]) -> None:
        self.graph, self.colours = graph, colours
        self.pictures = {name: number for number, name in enumerate(colours)}
        self.boxes: list[str] = []
        self.rows: list[str] = []
        self.anchors: list[tuple[int, int]] = []
        # The id and the top edge of each loop around the current row.
        self.open: list[tuple[int, int]] = []
        self.y = GAP

    def svg(self) -> str:
        for number, group in enumerate(self.graph.groups):
            self.enter(group.loop)
            self.row(number, group)
        self.enter(None)
        largest = max(self.graph.edges.values(), default=0)
        arcs = [
            self.arc(*ends, size, largest) for ends, size in sorted(self.graph.edges.items(), key=lambda e: e[1])
        ]
        inside = "".join([*reversed(self.boxes), *arcs, *self.rows])
        return f'<svg id="graph" viewBox="0 0 {ARCS + ROW + INSET} {self.y}">{inside}</svg>'

    def enter(self, loop: int | None) -> None:
        """Closes and opens the boxes of loops, so that the next row is drawn inside `loop`."""
        wanted: list[int] = []
        while loop is not None:
            wanted.insert(0, loop)
            loop = self.graph.loops[loop][1]
        while [number for number, _ in self.open] != wanted[: len(self.open)]:
            number, top = self.open.pop()
            x, width = self.span()
            title = loop_title(self.graph.loops[number][0], self.graph)
            self.boxes.append(
                f'<g class="loop"><rect x="{x}" y="{top}" width="{width}" height="{self.y - top}" rx="8"/>'
                f'<text x="{x + INSET}" y="{top + 16}">{_text(title, 70)}</text></g>'
            )
            self.y += GAP
        for number in wanted[len(self.open) :]:
            self.open.append((number, self.y))
            self.y += SHORT

    def span(self) -> tuple[int, int]:
        """Returns the left edge and the width of a row at the current depth."""
        inset = INSET * min(len(self.open), 8)
        return ARCS + inset, ROW - 2 * inset

    def row(self, number: int, group: Group) -> None:
        tensor, (x, width) = group.tensor, self.span()
        name = layout_name(tensor)
        replicates = any(op.replicates for op in group.ops)
        tall = tensor is not None and bool(tensor.layout.splits or group.moved_bytes or replicates)
        height, colour = TALL if tall else SHORT, self.colours[name].colour if name in self.colours else GREY
        parts = [f'<rect width="{width}" height="{height}" rx="5" fill="{colour}"/>']
        left = 62 if tall else 8
        room = max(8, (width - left) // 7 - min(len(group.label), 30) - 18)  # In characters.
        parts.append(
            f'<text x="{left}" y="{18 if tall else 16}"><tspan class="place">{_text(group.label, 30)}</tspan>'
            f'<tspan dx="8">{_text(", ".join(group.names), room)}</tspan></text>'
        )
        if tall and tensor:
            parts.append(f'<use href="#layout{self.pictures[name]}" transform="translate(-10 -2) scale(.35)"/>')
            parts.append(
                f'<text x="{left}" y="36" class="type">{_text(f"{tensor.type} {tensor.layout}", 62)}</text>'
            )
        if group.moved_bytes or replicates:
            label = "replicates" if replicates else f"moves {in_bytes(group.moved_bytes)}"
            parts.append(f'<text x="{width - 8}" y="18" text-anchor="end" class="place">{label}</text>')
        self.rows.append(
            f'<g class="fold{" moving" * bool(group.moved_bytes)}" tabindex="0" data-group="{number}" '
            f'transform="translate({x} {self.y})">{"".join(parts)}</g>'
        )
        self.anchors.append((x, self.y + height // 2))
        self.y += height + GAP

    def arc(self, a: int, b: int, size: int, largest: int) -> str:
        (x0, y0), (x1, y1) = self.anchors[a], self.anchors[b]
        # Arcs leave below the middle of a row and arrive above it, so that arrowheads and tails stay apart.
        y0, y1 = y0 + 5, y1 - 5
        bulge = round(ARCS - 1.3 * ARCS * abs(y1 - y0) / (abs(y1 - y0) + 260) - 8)
        weight = stroke_width(size, largest)
        title = f"{self.graph.groups[a].label} to {self.graph.groups[b].label}: {in_bytes(size)} a device"
        return (
            f'<g class="edge{" light" * (weight < 1)}" data-ends="{a} {b}"><title>{_text(title)}</title>'
            f'<path d="M{x0} {y0}C{bulge} {y0} {bulge} {y1} {x1 - 7} {y1}" stroke-width="{weight}"/>'
            f'<polygon points="{x1 - 8},{y1 - 5} {x1},{y1} {x1 - 8},{y1 + 5}"/></g>'
        )
