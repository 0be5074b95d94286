"""What a compiled program holds and sends on each device."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

KINDS = ("all-gather", "all-reduce", "all-to-all", "collective-permute", "reduce-scatter")
_COMPUTATION = re.compile(r"^(ENTRY )?%?([\w.\-]+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?\S+ = (.*?) ([a-z][\w\-]*)\((.*)$", re.MULTILINE)
_CALLED = re.compile(r"\b(?:body|condition|calls|to_apply|\w+_computations?)=(\{[^}]*\}|[%\w.\-]+)")
_TRIPS = re.compile(r'"known_trip_count":\{"n":"(\d+)"')
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")


class Collective(NamedTuple):
    kind: str
    result_bytes: int
    trips: int


def collectives(text: str) -> list[Collective]:
    """Those in loops of unknown trip count, which route strays, are left out. A `cond` has its dearest branch."""
    found = _COMPUTATION.findall(text)
    bodies = {name: body for _, name, body in found}

    def walk(name: str, trips: int) -> Iterator[Collective]:
        for result, opcode, rest in _INSTRUCTION.findall(bodies[name]):
            called = [name for names in _CALLED.findall(rest) for name in re.findall(r"[\w.\-]+", names)]
            if (kind := opcode.removesuffix("-done")) in KINDS:
                yield Collective(kind, _bytes(result), trips)
            elif opcode == "conditional":
                yield from max((list(walk(branch, trips)) for branch in called), key=_total)
            elif opcode == "while":
                if known := _TRIPS.search(rest):
                    yield from (each for name in called for each in walk(name, trips * int(known[1])))
            else:
                yield from (each for name in called for each in walk(name, trips))

    return list(walk(next(name for entry, name, _ in found if entry), 1))


def moved_bytes(compiled: Any) -> int:
    """The results of the collectives, times how often they run."""
    return _total(collectives(compiled.as_text()))


def peak_bytes(compiled: Any) -> int:
    memory = compiled.memory_analysis()
    held = memory.temp_size_in_bytes + memory.argument_size_in_bytes + memory.output_size_in_bytes
    return int(held - memory.alias_size_in_bytes)


def _total(found: list[Collective]) -> int:
    return sum(each.result_bytes * each.trips for each in found)


def _bytes(result: str) -> int:
    return sum(
        int(bits or 8) * math.prod(int(size) for size in dims.split(",") if size) // 8
        for bits, dims in _ARRAY.findall(result)
    )
