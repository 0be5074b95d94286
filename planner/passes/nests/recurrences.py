"""Writes one element of a loop's result as a `Fold`, which runs that loop for one row alone.

Each element of a carry that is needed becomes a variable. Its update may need other elements, which become
variables in turn. If that ends after a few, the loop works row by row. No analysis of dimensions is needed to see
this.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from planner.ir import ops
from planner.ir.tensor import Tensor, category
from planner.kernel.program import Value
from planner.passes.nests.elements import Elements, Index, Steps, prefix
from planner.passes.nests.expressions import Fold, Recurrence, Unfusable

# The most scalars that one row may carry through a loop.
MAX_VARIABLES = 64


class Recurrences:
    """Adds the rules for scans and while loops to an `Elements`."""

    def __init__(self, elements: Elements) -> None:
        self.elements, self.code = elements, elements.code
        # The loop, the number of the carry and the index that each variable stands for.
        self._carried: dict[Value, tuple[ops.Loop, int, Index]] = {}
        elements.rules |= {ops.Scan: self._scan, ops.While: self._while}

    def entered(self, op: ops.Loop) -> Fold:
        """Gives values to the inputs of the loop's bodies. Returns the loop, as yet without variables."""
        elements = self.elements
        loop = elements.loop(op, (), op.length if isinstance(op, ops.Scan) else 2**31 - 1)

        def carry(number: int, at: Index) -> Steps:
            yield from ()
            variable = elements.variable((op, number, at), op.inputs[number].dtype)
            self._carried[variable] = op, number, at
            return variable

        def element_of_stack(number: int, at: Index) -> Steps:
            return (yield op.inputs[number], (self._iteration(op, loop.counter), *at))

        for body in op.bodies:
            for number, port in enumerate(body.inputs):
                elements.ports[port] = functools.partial(
                    carry if number < op.carries else element_of_stack, number
                )
        return loop

    def _iteration(self, op: ops.Loop, index: Value) -> Value:
        """Turns the number of an iteration into a position in the stacks, or back."""
        if isinstance(op, ops.Scan) and op.reverse:
            return self.code.by("add", self.code.by("mul", index, -1), op.length - 1)
        return index

    def recurrences(self, op: ops.Loop, values: Sequence[Value], outside: frozenset[Value]) -> Steps:
        """The loop's variables that these values need. Their indices may depend on the variables `outside`."""
        code, found = self.code, dict[Value, Recurrence]()
        pending = sorted(code.free(*values))
        for variable in pending:
            if variable in found or variable not in self._carried or self._carried[variable][0] is not op:
                continue
            _, number, at = self._carried[variable]
            if not code.free(*at) <= outside or len(found) == MAX_VARIABLES:
                raise Unfusable(op)
            update = yield op.bodies[-1].outputs[number], at
            found[variable] = Recurrence(variable, (yield op.inputs[number], at), update)
            pending += sorted(code.free(update))
        return tuple(found.values())

    def simplified(self, loop: Fold, values: Sequence[Value]) -> tuple[Fold, list[Value]]:
        """Replaces the variables that never change, or that are integers with a constant step, by formulas.

        Returns the loop without them, and the values in terms of what remains.
        """
        code = self.code
        while formulas := {
            x.variable: form for x in loop.recurrences if (form := self._formula(loop, x)) is not None
        }:
            kept = [each for each in loop.recurrences if each.variable not in formulas]
            stop, *new = code.substituted([loop.stop, *(each.update for each in kept), *values], formulas)
            recurrences = tuple(each._replace(update=update) for each, update in zip(kept, new))
            loop, values = replace(loop, stop=stop, recurrences=recurrences), new[len(kept) :]
        return loop, list(values)

    def _formula(self, loop: Fold, recurrence: Recurrence) -> Value | None:
        code, (variable, initial, update) = self.code, recurrence
        if update == variable:
            return initial
        terms = code.arguments(update, "add")
        if loop.is_while or variable not in terms or category(code.dtype(variable)) not in ("int", "uint"):
            return None
        step = terms[terms[0] == variable]
        if not code.free(step).isdisjoint(loop.bound):
            return None
        return code.apply("add", initial, code.apply("mul", code.convert(loop.counter, code.dtype(step)), step))

    def _after(self, loop: Fold, value: Value) -> Value:
        """A value in terms of the loop's variables, once the loop has ended."""
        code = self.code
        loop, (value,) = self.simplified(loop, [value])
        finals = {
            each.variable: code.final(loop, each.variable) for each in code.closure([value], loop.recurrences)
        }
        if not loop.is_while:
            finals[loop.counter] = code.convert(loop.stop, code.dtype(loop.counter))
        return code.substituted([value], finals)[0]

    def _scan(self, op: ops.Scan, result: Tensor, at: Index) -> Steps:
        loop, number, (body,) = self.entered(op), op.outputs.index(result), op.bodies
        if number < op.carries:
            value = yield body.inputs[number], at
        else:
            value = yield body.outputs[number], at[1:]
            loop = prefix(loop, self._iteration(op, at[0]))
        recurrences = yield from self.recurrences(op, [value], self.code.free(*at))
        return self._after(replace(loop, recurrences=recurrences), value)

    def _while(self, op: ops.While, result: Tensor, at: Index) -> Steps:
        """`vmap` writes a loop as `while any(flags)`, in which a row whose flag is false keeps its values."""
        code, loop, (test, step) = self.code, self.entered(op), op.bodies
        flags, any_row = test.outputs[0], test.producers.get(test.outputs[0])
        if isinstance(any_row, ops.Reduce) and any_row.how == "or":
            flags = any_row.inputs[0]
        if flags.shape != result.shape[: flags.ndim]:
            raise Unfusable(op)
        value, condition = (yield step.inputs[op.outputs.index(result)], at), (yield flags, at[: flags.ndim])
        recurrences = yield from self.recurrences(op, [value, condition], code.free(*at))
        variables, updates = [each.variable for each in recurrences], [each.update for each in recurrences]
        if flags.ndim and code.substituted(updates, {condition: code.literal(False, bool)}) != variables:
            raise Unfusable(op)
        updates = code.substituted(updates, {condition: code.literal(True, bool)})
        recurrences = tuple(each._replace(update=update) for each, update in zip(recurrences, updates))
        loop, (value,) = self.simplified(
            replace(loop, stop=condition, recurrences=recurrences, is_while=True), [value]
        )
        return self._after(self._counted(loop), value)

    def _counted(self, loop: Fold) -> Fold:
        """Turns `while i < stop: i += 1` into a loop with a trip count, whose iterations may then run at once."""
        code, sides = self.code, self.code.arguments(loop.stop, "lt")
        for variable, start, update in loop.recurrences:
            if sides[:1] != (variable,) or not code.free(sides[1]).isdisjoint(loop.bound):
                continue
            if code.dtype(variable) in (np.int32, np.int64) and update == code.by("add", variable, 1):
                count = code.apply("sub", code.apply("max", sides[1], start), start)
                counter = self.elements.variable((loop.origin, "counted"), code.dtype(variable))
                return replace(loop, counter=counter, stop=count, is_while=False)
        return loop
