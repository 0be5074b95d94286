"""Looks values up in a table that fits in a few vector registers, as for `interp` or a histogram's edges.

One permute instruction then serves all lanes, where a gather needs a load for each.
"""

from __future__ import annotations

from autopm.backend.targets.llvm import numbers
from autopm.backend.targets.llvm.code import Code, Vec
from autopm.backend.targets.llvm.handlers import features
from planner.kernel.program import Buffer
from planner.sharding.layout import ceil_div

# Each register of the table costs a permute and a select. With more of them, a load for each lane is as fast.
MAX_REGISTERS = {16: 8, 8: 4}
# The instruction set that can permute this many lanes of 32 bits.
_PERMUTES = {16: "avx512f", 8: "avx2"}


def is_small(table: Buffer, offsets: Vec) -> bool:
    lanes = offsets.lanes
    has_permute = lanes in _PERMUTES and features().get(_PERMUTES[lanes], False) and offsets.element == "i32"
    return has_permute and table.dtype.itemsize == 4 and 0 < table.size <= MAX_REGISTERS[lanes] * lanes


def looked_up(code: Code, pointer: str, table: Buffer, offsets: Vec) -> Vec:
    """Returns `table[offsets]`, as it is stored. The offsets must be in range."""
    lanes, element = offsets.lanes, numbers.stored_element(table.dtype)
    within = code.op("and", offsets, lanes - 1)
    picks = [code.lane(within, lane) for lane in range(lanes)]

    def from_register(number: int) -> Vec:
        part = Vec("", element, min(lanes, table.size - number * lanes))
        place = code.at(element, pointer, number * lanes)
        part = part._replace(name=code.emit(f"load {part.type}, ptr {place}, align 4"))
        register = code.shuffle(part, None, [min(lane, part.lanes - 1) for lane in range(lanes)])
        # LLVM turns these extractions into one permute.
        return code.vector(element, *(code.emit(f"extractelement {register}, i32 {pick}") for pick in picks))

    found, bit = [from_register(number) for number in range(ceil_div(table.size, lanes))], lanes
    while len(found) > 1:
        is_upper = code.op("icmp ne", code.op("and", offsets, bit), 0)
        pairs = [code.select(is_upper, upper, lower) for lower, upper in zip(found[::2], found[1::2])]
        found, bit = pairs + found[2 * len(pairs) :], 2 * bit
    return found[0]
