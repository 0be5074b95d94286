"""Prints a plan on one screen: the totals, and then the steps that communicate or replicate, by source line."""

from __future__ import annotations

import math
import textwrap
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from planner.ir.ops import WHILE_TRIPS
from planner.report.records import OpRecord, PlanRecord, TensorRecord
from planner.words import clipped, counted, in_bytes, printable, table

WIDTH, MAX_STEPS, MAX_FINDINGS, FINDING_LINES, MAX_ALIVE = 120, 18, 3, 3, 3
COLUMNS = ("line", "op", "array", "layout", "how", "trips", "moved")
STRAY_KINDS = ("stray_route", "stray_exchange")
REORDER_KINDS = ("reorder", "permute_rows")
HALO_KINDS = ("halo_fill", "halo_fold")
# What the summary calls a collective, by the op's type or kind. Any other op that communicates is an "exchange".
NOUNS = {
    "all_to_all": "transpose",
    "all_reduce": "all-reduce",
    "all_gather": "all-gather",
    "permute": "permutation",
    "route": "routed reshard",
    "ghost_nest": "ghost exchange",
}


class Row(NamedTuple):
    """One row of the summary: the ops that communicate or replicate for one of the user's ops on one line."""

    ops: list[OpRecord]

    @property
    def moved_bytes(self) -> int:
        return sum(op.moved_bytes * op.trips for op in self.ops)

    @property
    def replicates(self) -> bool:
        return any(op.replicates for op in self.ops)

    @property
    def tensor(self) -> TensorRecord | None:
        """The array to show: one that is replicated, or else the grid of a halo, or else the last to be moved."""
        for op in self.ops:
            if copies := _copies(op):
                return max(copies, key=lambda tensor: tensor.local_bytes)
        for op in self.ops:
            if op.kind in REORDER_KINDS:
                return max(op.outputs, key=lambda tensor: tensor.local_bytes)
            if op.kind in HALO_KINDS:
                return next(iter(op.inputs if op.kind == "halo_fill" else op.outputs), None)
        candidates = [op for op in self.ops if op.kind not in STRAY_KINDS] or self.ops
        lead = max(reversed(candidates), key=lambda op: op.moved_bytes.bit_length())
        return next(iter(lead.inputs if lead.halo is not None else lead.outputs or lead.inputs), None)

    @property
    def how(self) -> str:
        """The text of the column "how", such as "2 transposes" or "halo 2, strays routed"."""
        if self.ops[0].kind in REORDER_KINDS:
            return self.ops[0].why
        words = ["REPLICATED"] * self.replicates
        has_particles = any(op.kind in ("take", "put", *STRAY_KINDS) for op in self.ops)
        for op in self.ops:
            if op.halo is not None:
                widths = [str(width) for width in op.halo if width]
                halo = "x".join(widths if len(set(widths)) > 1 else widths[:1])
                if has_particles:
                    words.append(f"halo {halo}, strays routed" if halo else "routed")
                elif halo:
                    words.append(f"halo {halo}")
        if stray_bytes := sum(op.stray_bytes for op in self.ops):
            words.append(f"{in_bytes(stray_bytes)} a stray")
        moving = [op for op in self.ops if op.collectives and op.halo is None and op.kind not in STRAY_KINDS]
        kinds = Counter(NOUNS.get(op.type) or NOUNS.get(op.kind, "exchange") for op in moving)
        words += [counted(count, noun) for noun, count in kinds.items()]
        words += [text for op in moving for tensor in op.outputs for text in _padding(tensor)]
        return ", ".join(dict.fromkeys([*words, *(op.note for op in self.ops if op.note)]))

    def cells(self) -> list[str]:
        op, tensor = self.ops[0], self.tensor
        array = (tensor.type, str(tensor.layout.settled)) if tensor else ("", "")
        cells = (op.source.in_full, op.serves, *array, self.how, f"{op.trips:,}", in_bytes(self.moved_bytes))
        return [printable(cell) for cell in cells]


def _copies(op: OpRecord) -> list[TensorRecord]:
    """Returns the arrays that make an op count as replicating: its replicated results, or a grid with its halo."""
    if op.kind in HALO_KINDS:
        return list(op.outputs if op.kind == "halo_fill" else op.inputs) if op.replicates else []
    return [tensor for tensor in op.outputs if op.replicates and tensor.layout.replicas > 1]


def _padding(tensor: TensorRecord) -> list[str]:
    """Describes each padded dimension of a tensor, as in "513->544"."""
    layout = tensor.layout
    return [
        f"{size}->{layout.local_shape[dim] * layout.mesh.parts(layout.axes_of(dim))}"
        for dim, size in enumerate(layout.shape)
        if layout.is_padded(dim)
    ]


def rows_of(plan: PlanRecord) -> list[Row]:
    groups: dict[tuple, list[OpRecord]] = defaultdict(list)
    for op in plan.ops:
        if op.kind in REORDER_KINDS:
            groups[op.id,].append(op)
        elif op.collectives or op.replicates or op.halo is not None or op.note:
            # Ghosts have a row of their own, since the same line may have strays as an alternative to them.
            groups[op.source, op.source.library, op.serves, op.trips, op.kind == "ghost_nest"].append(op)
    return [Row(ops) for ops in groups.values()]


def replication(plan: PlanRecord) -> str:
    copies = [tensor.local_bytes for op in plan.ops for tensor in _copies(op)]
    copies += [
        port.tensor.local_bytes for port in (*plan.arguments, *plan.constants, *plan.results) if port.replicates
    ]
    return f"arrays of up to {in_bytes(max(copies))} REPLICATED" if copies else "nothing replicated"


def headline(plan: PlanRecord) -> str:
    strays = sum(op.expected_stray_bytes * op.trips for op in plan.ops)
    more = f" and about {in_bytes(strays)} for strays" if strays else ""
    return printable(
        f"{plan.name} on mesh {plan.mesh}: {in_bytes(plan.peak_bytes)} a device, "
        f"{in_bytes(plan.moved_bytes)} moved a call{more}, {replication(plan)}"
    )


def remarks(plan: PlanRecord) -> list[str]:
    """Returns sentences on what the totals assume or leave out, followed by the ops' own notes."""
    communicating = {op.parent for op in plan.ops if op.collectives}
    for op in reversed(plan.ops):
        if op.id in communicating:
            communicating.add(op.parent)
    kinds = {op.kind for op in plan.ops if op.id in communicating}

    def is_guessed(op: OpRecord) -> bool:
        loop = plan.ops[op.parent] if op.parent is not None and op.parent in communicating else None
        return bool(loop and loop.kind == "while" and op.trips == WHILE_TRIPS * loop.trips)

    sentences = {
        f"A while loop counts as {WHILE_TRIPS} trips.": any(map(is_guessed, plan.ops)),
        "The total has the most expensive branch of each cond.": "cond" in kinds,
        "The total has no reordering.": any(op.kind in REORDER_KINDS and op.collectives for op in plan.ops),
        "The bytes for ghosts are an estimate: profile() measures them.": any(
            op.kind == "ghost_nest" for op in plan.ops
        ),
        "The total has no strays.": any(op.stray_bytes and not op.expected_stray_bytes for op in plan.ops),
    }
    if size := sum(math.prod(port.tensor.shape) * port.tensor.itemsize for port in plan.constants):
        sentences[f"It closes over {in_bytes(size)} of constants."] = True
    notes = dict.fromkeys(printable(f"{op.source}: {op.note}.") for op in plan.ops if op.note)
    return [*(text for text, applies in sentences.items() if applies), *list(notes)[:MAX_FINDINGS]]


def outlook(plan: PlanRecord) -> list[str]:
    """Returns sentences on what is live at the memory peak, and on how long a call may take."""
    sentences = [f"At the peak: {', '.join(map(str, plan.alive[:MAX_ALIVE]))}."] * bool(plan.alive)
    sentences += [f"To fit the memory limit it {plan.savings}."] * bool(plan.savings)
    if (time := plan.seconds) is not None:
        parts = f"compute {time.compute:.2g}, memory {time.memory:.2g}, links {time.links:.2g}"
        sentences.append(f"Estimated time: {time:.2g} s a call ({parts}).")
    return list(map(printable, sentences))


def summary(plan: PlanRecord) -> str:
    """Returns the text that `print(plan)` shows."""
    steps = rows_of(plan)
    ranked = sorted(range(len(steps)), key=lambda i: (not steps[i].replicates, -steps[i].moved_bytes))
    shown, rest = sorted(ranked[:MAX_STEPS]), ranked[MAX_STEPS:]
    lines = [*textwrap.wrap(headline(plan), WIDTH, max_lines=2), ""]
    lines += _fitted([COLUMNS, *(steps[i].cells() for i in shown)]) if steps else ["No step communicates."]
    if rest:
        left = in_bytes(sum(steps[i].moved_bytes for i in rest))
        lines.append(
            f"... and {counted(len(rest), 'smaller step')}, {left} in all: see plan.ops or the HTML page."
        )
    if sentences := outlook(plan):
        lines += ["", *(line for text in sentences for line in textwrap.wrap(text, WIDTH, max_lines=2))]
    if sentences := remarks(plan):
        lines += ["", *textwrap.wrap(" ".join(sentences), WIDTH, max_lines=6)]
    if plan.findings:
        lines.append("")
    for finding in plan.findings[:MAX_FINDINGS]:
        text = printable(
            f"{finding.severity} [{finding.code}] {finding.source}: {finding.message} {finding.remedy}"
        )
        lines += textwrap.wrap(text, WIDTH, subsequent_indent="  ", max_lines=FINDING_LINES, placeholder=" ...")
    if (more := len(plan.findings) - MAX_FINDINGS) > 0:
        lines.append(f"... and {more:,} more in plan.findings.")
    return "\n".join(lines)


def _fitted(rows: Sequence[Sequence[str]]) -> list[str]:
    """Clips the widest columns until the table fits the screen."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    room = WIDTH - 2 * (len(widths) - 1)
    limit = next((n for n in range(WIDTH, 12, -1) if sum(min(n, width) for width in widths) <= room), 12)
    return table([[clipped(cell, limit) for cell in row] for row in rows], right=(5, 6))
