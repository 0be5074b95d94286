"""Writes a plan in Graphviz's DOT language."""

from __future__ import annotations

from collections import defaultdict

from planner.report.network import grouped, loop_title
from planner.report.palette import GREY, layout_name, stroke_width, swatches
from planner.report.records import PlanRecord
from planner.report.summary import headline
from planner.words import clipped, in_bytes, printable


def to_dot(plan: PlanRecord, by_line: bool = True) -> str:
    """Returns a graph with a node for each source line, or for each op. Loops and branches are clusters."""
    graph = grouped(plan, by_line)
    colours = {name: swatch.colour for name, swatch in swatches(graph.tensors).items()}
    members: dict[int | None, list[str]] = defaultdict(list)
    for number, group in enumerate(graph.groups):
        tensor = group.tensor
        lines = [
            group.label,
            clipped(", ".join(group.names), 40),
            f"{tensor.type} {tensor.layout}" if tensor else "",
        ]
        lines += [f"moves {in_bytes(group.moved_bytes)}"] if group.moved_bytes else []
        look = (
            f'fillcolor="{colours.get(layout_name(tensor), GREY)}", penwidth={2.5 if group.moved_bytes else 0.5}'
        )
        members[group.loop].append(f"n{number} [label={_quoted(*lines)}, {look}];")
    for number, (op, outer) in reversed(graph.loops.items()):
        heading = f"label={_quoted(loop_title(op, graph))}; style=dashed;"
        members[outer] += [f"subgraph cluster_{number} {{", *_indented([heading, *members[number]]), "}"]
    largest = max(graph.edges.values(), default=0)
    edges = [
        f"n{a} -> n{b} [penwidth={stroke_width(size, largest)}, tooltip={_quoted(in_bytes(size))}];"
        for (a, b), size in graph.edges.items()
    ]
    style = [
        f'graph [label={_quoted(headline(plan))}, labelloc=t, fontname="Helvetica"];',
        'node [shape=box, style="filled,rounded", fontname="Helvetica", fontsize=11];',
        'edge [color="#66707c"];',
    ]
    return "\n".join(["digraph plan {", *_indented([*style, *members[None], *edges]), "}", ""])


def _indented(lines: list[str]) -> list[str]:
    return ["  " + line for line in lines]


def _quoted(*lines: str) -> str:
    """Quotes a label. Backslashes and ampersands are escaped too, since Graphviz interprets them inside quotes."""
    safe = (clipped(printable(line), 300) for line in lines if line)
    return '"' + "\\n".join(s.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for s in safe) + '"'
