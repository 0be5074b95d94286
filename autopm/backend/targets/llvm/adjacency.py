"""Guesses which offsets of a kernel usually point at adjacent cells, so that both can be accessed at once.

The corners `z % n` and `(z + 1) % n` of a particle are adjacent in memory, except where the grid wraps around.
To find such pairs, each value is written as a linear form that ignores wrapping, clamping, rounding and masking.
That is only a guess. The generated code checks it for every row, so a wrong guess costs time and nothing else.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from planner.ir.tensor import category
from planner.kernel.program import Apply, KernelProgram, Literal, Value, operands_of

# These usually leave their one operand that is not a constant as it is, or move all corners alike.
_IGNORED = ("convert_element_type", "floor", "ceil", "round", "rem", "and", "min", "max")
# A longer sum is no offset, and is not worth following.
_MAX_TERMS = 16


class _Form(NamedTuple):
    """The usual value of a step: `sum(coefficient * value for value, coefficient in terms) + constant`."""

    terms: frozenset[tuple[Value, float]]
    constant: float


def paired(program: KernelProgram, offsets: Iterable[Value]) -> list[tuple[Value, ...]]:
    """Splits distinct offsets into pairs `(first, second)`, with usually `second == first + 1`, and single ones.

    Both offsets of a pair are computed from the same inputs. So wherever one can be computed, the other can too.
    """
    forms, inputs = _analysed(program)
    offsets = list(offsets)
    groups: dict[Value, tuple[Value, ...]] = {}
    unpaired: dict[tuple[_Form, int], Value] = {}
    for offset in sorted(offsets, key=lambda each: forms[each].constant):
        form = forms[offset]
        first = unpaired.pop((form._replace(constant=form.constant - 1), inputs[offset]), None)
        if first is not None and program.steps[first].dtype == program.steps[offset].dtype:
            groups[first] = first, offset
        else:
            groups[offset], unpaired[form, inputs[offset]] = (offset,), offset
    return [groups[offset] for offset in offsets if offset in groups]


def strides(program: KernelProgram, offsets: Iterable[Value]) -> set[int]:
    """The usual distances from the first of these offsets to the others, such as the length of a grid's lines."""
    forms, _ = _analysed(program)
    first, *others = (forms[offset] for offset in offsets)
    distances = (abs(each.constant - first.constant) for each in others if each.terms == first.terms)
    return {round(distance) for distance in distances if math.isfinite(distance)}


@functools.lru_cache(maxsize=1)
def _analysed(program: KernelProgram) -> tuple[list[_Form], list[int]]:
    """Each step's form, and a bit for each input (a load, column or coordinate) that it depends on."""
    forms: list[_Form] = []
    inputs: list[int] = []
    for value, step in enumerate(program.steps):
        form, bits = None, 0
        if isinstance(step, Apply):
            operands = [forms[each] for each in step.operands]
            form = operands[0] if _rounds_down(program, step) else _combined(step.function, operands)
            for each in operands_of(step):
                bits |= inputs[each]
        elif not isinstance(step, Literal):
            bits = 1 << value
        elif category(step.dtype) != "complex" and math.isfinite(constant := float(step.value)):
            form = _Form(frozenset(), constant)
        forms.append(form if form and len(form.terms) <= _MAX_TERMS else _Form(frozenset({(value, 1)}), 0))
        inputs.append(bits)
    return forms, inputs


def _rounds_down(program: KernelProgram, step: Apply) -> bool:
    """Whether the step is `x - x % y`, with which `x // y` begins for floats."""
    last = program.steps[step.operands[-1]]
    is_remainder = isinstance(last, Apply) and last.function == "rem" and last.operands[0] == step.operands[0]
    return step.function == "sub" and is_remainder


def _combined(function: str, operands: Sequence[_Form]) -> _Form | None:
    variable = [each for each in operands if each.terms]
    if function in ("add", "sub"):
        return _weighted_sum(operands, (1, 1 if function == "add" else -1))
    if function == "mul" and len(variable) == 1:
        return _weighted_sum(variable, [each.constant for each in operands if not each.terms])
    if function in _IGNORED and len(variable) == 1:
        return variable[0]
    if function == "clamp":
        return operands[1]
    if function == "select_n":
        return next((each for each in operands[1:] if each.terms), None)
    return None


def _weighted_sum(forms: Sequence[_Form], weights: Sequence[float]) -> _Form:
    terms: dict[Value, float] = {}
    for form, weight in zip(forms, weights):
        for value, coefficient in form.terms:
            terms[value] = terms.get(value, 0) + weight * coefficient
    constant = sum(weight * form.constant for form, weight in zip(forms, weights))
    return _Form(frozenset(term for term in terms.items() if term[1]), constant)
