"""Reads from a compiled program how much memory it holds, and how much it sends, on each device."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

KINDS = ("all-gather", "all-reduce", "all-to-all", "collective-permute", "reduce-scatter")
_COMPUTATION = re.compile(r"^(ENTRY )?%?([\w.\-]+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?\S+ = (.*?) ([a-z][\w\-]*)\((.*)$", re.MULTILINE)
_CALLED = re.compile(r"\b(?:body|condition|calls|to_apply|\w+_computations?)=(\{[^}]*\}|[%\w.\-]+)")
_TRIP_COUNT = re.compile(r'"known_trip_count":\{"n":"(\d+)"')
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")


class Collective(NamedTuple):
    """A collective in a compiled program.

    Attributes:
        kind: Its HLO opcode.
        result_bytes: The size of its result on one device.
        trip_count: How many times it runs in one call.
    """

    kind: str
    result_bytes: int
    trip_count: int


def collectives(text: str) -> list[Collective]:
    """The collectives in a program's HLO text.

    Those in loops of unknown trip count, which route strays, are left out. A `cond` counts as its most expensive
    branch.
    """
    found = _COMPUTATION.findall(text)
    bodies = {name: body for _, name, body in found}

    def walk(name: str, trip_count: int) -> Iterator[Collective]:
        for result, opcode, rest in _INSTRUCTION.findall(bodies[name]):
            called = [name for names in _CALLED.findall(rest) for name in re.findall(r"[\w.\-]+", names)]
            if (kind := opcode.removesuffix("-done")) in KINDS:
                yield Collective(kind, _bytes(result), trip_count)
            elif opcode == "conditional":
                yield from max((list(walk(branch, trip_count)) for branch in called), key=_total)
            elif opcode == "while":
                if known := _TRIP_COUNT.search(rest):
                    yield from (each for name in called for each in walk(name, trip_count * int(known[1])))
            else:
                yield from (each for name in called for each in walk(name, trip_count))

    return list(walk(next(name for entry, name, _ in found if entry), 1))


def moved_bytes(compiled: Any) -> int:
    """The sizes of the collectives' results, each times the number of times that it runs."""
    return _total(collectives(compiled.as_text()))


def peak_bytes(compiled: Any) -> int:
    """The arguments, results and temporaries on one device, as XLA counts them."""
    memory = compiled.memory_analysis()
    held = memory.temp_size_in_bytes + memory.argument_size_in_bytes + memory.output_size_in_bytes
    return int(held - memory.alias_size_in_bytes)


def _total(found: list[Collective]) -> int:
    return sum(each.result_bytes * each.trip_count for each in found)


def _bytes(result: str) -> int:
    return sum(
        int(bits or 8) * math.prod(int(size) for size in dims.split(",") if size) // 8
        for bits, dims in _ARRAY.findall(result)
    )
