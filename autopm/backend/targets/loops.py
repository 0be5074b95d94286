"""What the targets need to know about the loops of a kernel program: their work, and which sums are long."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from planner.ir.ordering import operands_first
from planner.ir.tensor import category
from planner.kernel.builder import written
from planner.kernel.program import (
    Carry,
    KernelProgram,
    Literal,
    Loop,
    Statement,
    Value,
    When,
    While,
    operands_of,
    values_used,
)

# Stands for a trip count that is data, in estimates.
USUAL_TRIPS = 32
# A long sum moves its subtotal into a second accumulator after this many terms, a power of two. Its rounding error
# is then that of so short a sum, as in the trees by which XLA sums.
SUBTOTAL_TERMS = 32


def nested(statements: Sequence[Statement]) -> Iterator[Statement]:
    """These statements, and all those inside them."""
    for each in statements:
        yield each
        if isinstance(each, Loop | When | While):
            yield from nested(each.body)


def needed(program: KernelProgram, values: Iterable[Value]) -> set[Value]:
    """These values, and those from which they are computed without passing through a variable."""
    return set(operands_first(values, lambda value: operands_of(program.steps[value])))


def fixed_trips(program: KernelProgram, loop: Loop) -> int | None:
    """The trip count, unless it is data."""
    return max(int(stop.value), 0) if isinstance(stop := program.steps[loop.stop], Literal) else None


def usual_trips(program: KernelProgram, statement: Loop | When | While) -> int:
    if isinstance(statement, When):
        return 1
    trips = fixed_trips(program, statement) if isinstance(statement, Loop) else None
    return USUAL_TRIPS if trips is None else trips


def has_open_loops(program: KernelProgram) -> bool:
    """Whether some trip count is data, so that the work may be far more than its estimate."""
    return any(
        isinstance(each, While) or (isinstance(each, Loop) and fixed_trips(program, each) is None)
        for each in nested(program.statements)
    )


def _used_inside(statement: Loop | When | While) -> list[Value]:
    return [*values_used(statement.body), *(carry.update for carry in statement.carries)]


def running_totals(program: KernelProgram, loop: Loop) -> list[Carry]:
    """The reductions whose variables are read inside the loop."""
    reductions = [carry for carry in loop.carries if carry.how]
    read = needed(program, _used_inside(loop)) if reductions else set()
    return [carry for carry in reductions if carry.variable in read]


def long_sums(program: KernelProgram, loop: Loop, lanes: int = 1) -> tuple[list[Carry], int]:
    """The sums of floats that need subtotals to be accurate, if `lanes` lanes share their terms.

    Also returns after how many iterations a subtotal is due, which is a power of two.
    """
    trips, floats = fixed_trips(program, loop) or 0, ("float", "complex")
    terms = {
        carry: count
        for carry in loop.carries
        if category(program.steps[carry.variable].dtype) in floats
        and trips * (count := _terms_per_iteration(program, loop, carry)) > 2 * SUBTOTAL_TERMS * lanes
    }
    period = SUBTOTAL_TERMS * lanes // max(terms.values(), default=1)
    return list(terms), 1 << max(period.bit_length() - 1, 0)


def _terms_per_iteration(program: KernelProgram, loop: Loop, carry: Carry) -> int:
    """How many terms an iteration adds to the carry. It is 0 unless they may be added in any order.

    They may if this loop is parallel, or if it only hands the carry to such a loop inside it, and takes it back.
    """
    if carry.how:
        return int(carry.how == "sum" and loop.is_parallel and carry not in running_totals(program, loop))
    for inner in (each for each in loop.body if isinstance(each, Loop)):
        for own in inner.carries:
            if (own.initial, own.variable) == (carry.variable, carry.update):
                used = _used_inside(loop)
                used += [x for value in needed(program, used) for x in operands_of(program.steps[value])]
                is_unread = used.count(carry.variable) == 1 and used.count(own.variable) == 2 + (not own.how)
                return is_unread * (fixed_trips(program, inner) or 0) * _terms_per_iteration(program, inner, own)
    return 0


def work_by_loop(program: KernelProgram) -> dict[Loop | None, int]:
    """Estimates how many instructions a row runs in each `Loop`, with those inside it. `None` has the total."""
    found: dict[Loop | None, int] = {}

    def work(body: Sequence[Statement], used: Iterable[Value], times: int) -> int:
        inner = [each for each in body if isinstance(each, Loop | When | While)]
        own = needed(program, used).difference(*(needed(program, _used_inside(each)) for each in inner))
        total = times * (len(own) + 1)
        for each in inner:
            total += (inside := work(each.body, _used_inside(each), times * usual_trips(program, each)))
            if isinstance(each, Loop):
                found[each] = inside
        return total

    used = [*values_used(program.statements), *written(program.stores, program.paints)]
    found[None] = work(program.statements, used, 1)
    return found
