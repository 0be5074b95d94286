"""Turns expressions into the statements of a kernel program.

A fold runs in the outermost place where all that it needs is known. Folds that have the same trip count there, and
that have work in common, share one loop.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace

import networkx as nx
import numpy as np

from planner.ir import ops
from planner.ir.tensor import is_inexact
from planner.kernel.program import Load, Memory, Value
from planner.passes.nests.elements import MAX_UNROLLED
from planner.passes.nests.expressions import Change, Expressions, Fold, Recurrence, Unfusable
from planner.passes.nests.masks import BRANCH_COST, Costs, best_shortcut

# Conditions that skip work are nested at most this deeply.
MAX_BRANCH_DEPTH = 3
# The inner part of a split loop has at least this many iterations, so that it is worth a vector.
MIN_INNER_TRIPS = 5
_REDUCTIONS = {"add_any": "sum"} | {function: how for how, function in ops.COMBINERS.items()}


class Scheduler:
    """Adds statements to the builder that holds the expressions.

    Attributes:
        memories: Where the `Change`s of each target go.
        computed: The value, free of folds, that stands for each fold that has run or work that has been skipped.
        done: The values that the statements around the current one have computed.
        loops: For each loop around the current statement, its counter and the variables that have been set in it.
        parallel_loops: How many parallel loops there are so far.
    """

    def __init__(self, code: Expressions, memories: Mapping[Hashable, Memory]) -> None:
        self.code, self.memories = code, memories
        self.computed: dict[Value, Value] = {}
        self.done: set[Value] = set()
        self.defined: set[Value] = set()
        self.loops: list[set[Value]] = []
        self.parallel_loops = self._branch_depth = 0

    @contextlib.contextmanager
    def _scope(self) -> Iterator[None]:
        """What is computed inside is not available afterwards."""
        outside = dict(self.computed), set(self.done), set(self.defined)
        yield
        self.computed, self.done, self.defined = outside

    def _define(self, *variables: Value) -> None:
        self.defined.update(variables)
        if self.loops:
            self.loops[-1].update(variables)

    def run(self, values: Sequence[Value], running: frozenset[Value] = frozenset()) -> list[Value]:
        """Computes the values and carries out the effects among them. Returns values that contain no fold.

        What depends on a `running` total comes last and under no mask, since a target forms those totals across
        all the lanes of a vector.
        """
        code, effects = (
            self.code,
            [i for i, each in enumerate(values) if isinstance(self.code.steps[each], Change)],
        )
        values = code.substituted(values, self.computed)
        later = {each for each in code.reachable(values) if not code.free(each).isdisjoint(running)}
        later.update(values[i] for i in effects)
        outermost = [each for each in Costs(code, None, ()).cone(values) if each in later and not code.fold(each)]
        first = [x for x in (*values, *(y for each in outermost for y in code.operands(each))) if x not in later]
        first = list(dict.fromkeys(first))
        results = self._without_folds(self._skipping(first))
        values = self._without_folds(code.substituted(values, {x: y for x, y in zip(first, results) if x != y}))
        for change in (code.steps[values[i]] for i in effects):
            if change.how:
                code.combine(self.memories[change.target], change.offset, change.value, change.how)
            else:
                code.write(self.memories[change.target], change.offset, change.value)
        return values

    def _skipping(self, values: Sequence[Value]) -> list[Value]:
        """Computes under conditions the parts of these values that masks often make needless."""
        code = self.code
        while self._branch_depth < MAX_BRANCH_DEPTH:
            costs = Costs(code, self.loops[-1] if self.loops else None, self.done)
            if (shortcut := best_shortcut(costs, values)) is None:
                break
            mask, holds, otherwise, _ = shortcut
            known = self._ready([mask])[0]
            cases = [code.apply("not", known), known]
            if costs.of(costs.cone(list(otherwise.values()), costs.cone([mask]))) > BRANCH_COST:
                zeros = [code.like(0, each) for each in otherwise]
                initial = self._branch(cases[not holds], list(otherwise.values()), zeros)
            else:
                initial = self._ready(list(otherwise.values()))
            needed = code.substituted(list(otherwise), {mask: code.literal(holds, bool)})
            results = dict(zip(otherwise, self._branch(cases[holds], needed, initial)))
            self.computed |= results
            values = code.substituted(values, self.computed)
        return list(values)

    def _ready(self, values: Sequence[Value]) -> list[Value]:
        """Computes values that a condition or a loop starts from. What follows gets them for free."""
        results = self.run(values)
        self.computed |= {old: new for old, new in zip(values, results) if old != new}
        self.done.update(self.code.reachable(results, self.done))
        return results

    def _branch(self, condition: Value, values: Sequence[Value], initial: Sequence[Value]) -> list[Value]:
        code = self.code
        self._branch_depth += 1
        with self._scope(), code.when(condition):
            variables = [code.carry(each) for each in initial]
            for variable, value in zip(variables, self.run(values)):
                code.update(variable, value)
        self._branch_depth -= 1
        self._define(*variables)
        return variables

    def _without_folds(self, values: Sequence[Value]) -> list[Value]:
        """Runs the folds in these values, and those inside other folds that can run here already."""
        code = self.code
        while True:
            values = code.substituted(values, self.computed)
            waits: dict[Value, bool] = {}
            groups: dict[Hashable, list[Value]] = {}
            for value in code.reachable(values):
                waits[value] = any(waits[each] for each in code.operands(value))
                fold = code.fold(value)
                if fold and code.free(value) <= self.defined and (not fold.effects or value in values):
                    if not waits[value]:
                        own = code.closure([fold.stop], fold.recurrences) if fold.is_while else ()
                        groups.setdefault((fold.stop, fold.is_while, own), []).append(value)
                    waits[value] = True
            if not groups:
                return list(values)
            for group in (part for each in groups.values() for part in self._sharing(each)):
                results = dict(zip(group, self._loop(group)))
                self.computed |= results

    def _sharing(self, group: Sequence[Value]) -> list[list[Value]]:
        """Divides folds of equal trip counts into those that come from one op, or would load the same elements."""
        code, sets = self.code, nx.utils.UnionFind()
        first = code.steps[group[0]]
        counter = code.variable(np.int32) if first.is_while else code.counter(first.stop)
        for value in group:
            fold = code.steps[value]
            sets.union(value, fold.origin)
            if len(group) > 1 and not fold.is_while:
                inside = code.substituted(
                    fold.inside, {fold.counter: code.convert(counter, code.dtype(fold.counter))}
                )
                loads = (each for each in code.reachable(inside) if isinstance(code.steps[each], Load))
                sets.union(value, *(("load", each) for each in loads if counter in code.free(each)))
        parts = defaultdict(list)
        for value in group:
            parts[sets[value]].append(value)
        return list(parts.values())

    def _loop(self, group: Sequence[Value]) -> list[Value]:
        """Runs folds of equal trip counts as one loop, and returns their results."""
        code, folds = self.code, [self.code.steps[each] for each in group]
        for value, fold in zip(group, folds):
            # It would be repeated for each iteration of a loop around it, so it is better stored.
            repeats = any(code.free(value).isdisjoint(own) for own in self.loops) and not fold.effects
            if repeats or (fold.is_prefix and self.loops and not code.free(fold.stop).isdisjoint(self.loops[-1])):
                raise Unfusable(fold.origin)
        loop, variables = self._merged(folds)
        finals = self._while(loop) if loop.is_while else self._counted(self._with_running_totals(loop))
        return [code.literal(True, bool) if fold.effects else finals[own] for fold, own in zip(folds, variables)]

    def _merged(self, folds: Sequence[Fold]) -> tuple[Fold, list[Value]]:
        """One fold with new variables that does the work of all, and the variable of each one's result."""
        code, first = self.code, folds[0]
        counter = code.variable(code.dtype(first.counter)) if first.is_while else code.counter(first.stop)
        renamed: dict[Hashable, Value] = {}
        recurrences: dict[Value, Recurrence] = {}
        effects, results = [], []
        for fold in folds:
            names = {fold.counter: code.convert(counter, code.dtype(fold.counter))}
            for each in fold.recurrences:
                key = each.variable, frozenset(code.closure([each.variable], fold.recurrences))
                if key not in renamed:
                    renamed[key] = code.variable(code.dtype(each.variable))
                names[each.variable] = renamed[key]
            inside = dict(zip(fold.inside, code.substituted(fold.inside, names)))
            recurrences |= {
                names[x]: Recurrence(names[x], start, inside[then]) for x, start, then in fold.recurrences
            }
            effects += [inside[each] for each in fold.effects]
            results.append(names[fold.recurrences[0].variable] if fold.recurrences else counter)
        stop = inside[first.stop] if first.is_while else first.stop
        merged = replace(
            first, counter=counter, stop=stop, recurrences=tuple(recurrences.values()), is_prefix=False
        )
        return replace(merged, effects=tuple(effects), is_ordered=any(x.is_ordered for x in folds)), results

    def _with_running_totals(self, loop: Fold) -> Fold:
        """A fold that stops at the loop's current iteration, as an element of `cumsum` does, joins the loop."""
        code = self.code
        following = code.by("add", loop.counter, 1)
        while True:
            for value in code.reachable(loop.inside):
                fold = code.fold(value)
                if fold and fold.stop in (loop.counter, following) and not fold.effects:
                    starts = code.free(*(each.initial for each in fold.recurrences))
                    if starts | (code.free(*fold.inside) - fold.bound) <= self.defined:
                        break
            else:
                return loop
            names = {each.variable: code.variable(code.dtype(each.variable)) for each in fold.recurrences}
            updates = code.substituted(fold.inside, names | {fold.counter: loop.counter})
            added = [Recurrence(names[x], start, then) for (x, start, _), then in zip(fold.recurrences, updates)]
            total = added[0].update if fold.stop == following else added[0].variable
            inside = dict(zip(loop.inside, code.substituted(loop.inside, {value: total})))
            recurrences = (*(each._replace(update=inside[each.update]) for each in loop.recurrences), *added)
            effects, is_ordered = tuple(map(inside.__getitem__, loop.effects)), loop.is_ordered or fold.is_ordered
            loop = replace(loop, recurrences=recurrences, effects=effects, is_ordered=is_ordered)

    def _split(self, loop: Fold) -> Fold:
        """Makes two loops of one whose counter is divided, as it is by a reshape of `(27, 32)` to `864`."""
        code, size = self.code, self.code.known(loop.stop)
        if size is None:
            return loop
        divisions = (code.arguments(each, "div", "rem") for each in code.reachable(loop.inside))
        divisors = [int(code.known(n) or 0) for x, n in filter(None, divisions) if self._bare(x) == loop.counter]
        inner = next((n for n in sorted(divisors) if MIN_INNER_TRIPS <= n < size and size % n == 0), None)
        if inner is None:
            return loop
        stops = [code.like(each, loop.stop) for each in (size // inner, inner)]
        high, low = map(code.counter, stops)
        names = {each.variable: code.variable(code.dtype(each.variable)) for each in loop.recurrences}
        wider = [each for each in code.reachable(loop.inside) if each != loop.counter == self._bare(each)]
        indices = {
            x: code.joined([high, low], (size // inner, inner), code.dtype(x)) for x in (loop.counter, *wider)
        }
        inside = dict(zip(loop.inside, code.substituted(loop.inside, names | indices)))
        nested = tuple(Recurrence(names[x], x, inside[update]) for x, _, update in loop.recurrences)
        body = replace(loop, counter=low, stop=stops[1], recurrences=nested)
        recurrences = tuple(
            each._replace(update=code.final(body, names[each.variable])) for each in loop.recurrences
        )
        effects = (code.repeated(body, [inside[each] for each in loop.effects]),) if loop.effects else ()
        return replace(loop, counter=high, stop=stops[0], recurrences=recurrences, effects=effects)

    def _bare(self, value: Value) -> Value:
        return next(iter(self.code.arguments(value, "convert_element_type")), value)

    def _counted(self, loop: Fold) -> dict[Value, Value]:
        code, loop = self.code, self._split(loop)
        own = frozenset(each.variable for each in loop.recurrences)
        reductions = [self._reduction(each, own) for each in loop.recurrences]
        is_reducing = None not in reductions and not loop.is_ordered
        updates = [each[1] for each in reductions if each] if is_reducing else [x.update for x in loop.recurrences]
        is_long = (size := code.known(loop.stop)) is None or size > MAX_UNROLLED // 2
        parallel_before = self.parallel_loops
        with self._scope(), code.loop(loop.stop) as counter:
            names = {each.variable: code.carry(each.initial) for each in loop.recurrences}
            running = frozenset(names.values()) if is_reducing else frozenset()
            results = self._body([*updates, *loop.effects], names | {loop.counter: counter}, running)
            # The lanes of a vector go to the innermost loop that can use them.
            is_parallel = is_reducing and is_long and self.parallel_loops == parallel_before
            for variable, value, reduction in zip(names.values(), results, reductions):
                if reduction and is_reducing and not is_parallel:
                    value = code.combined(reduction[0], variable, value)
                code.update(variable, value, reduction[0] if reduction and is_parallel else "")
            if is_parallel:
                code.make_parallel()
                self.parallel_loops += 1
        self._define(*names.values())
        return names

    def _while(self, loop: Fold) -> dict[Value, Value]:
        code = self.code
        (starts,) = self.run(code.substituted([loop.stop], {x: start for x, start, _ in loop.recurrences}))
        (continues,) = code.substituted([loop.stop], {x: update for x, _, update in loop.recurrences})
        with self._scope(), code.repeat(starts) as condition:
            names = {each.variable: code.carry(each.initial) for each in loop.recurrences}
            results = self._body([*(each.update for each in loop.recurrences), continues], names)
            for variable, value in zip((*names.values(), condition), results):
                code.update(variable, value)
        self._define(*names.values())
        return names

    def _body(
        self, values: Sequence[Value], names: Mapping[Value, Value], running: frozenset[Value] = frozenset()
    ) -> list[Value]:
        depth, self._branch_depth = self._branch_depth, 0
        self.loops.append(set())
        self._define(*names.values())
        results = self.run(self.code.substituted(values, names), running)
        self.loops.pop()
        self._branch_depth = depth
        return results

    def _reduction(self, recurrence: Recurrence, variables: frozenset[Value]) -> tuple[str, Value] | None:
        """If the update combines the variable with a term that depends on no variable, the way and the term."""
        code, dtype = self.code, self.code.dtype(recurrence.variable)
        if is_inexact(dtype) and dtype.itemsize < 4:  # another order would round very differently
            return None

        def term(update: Value, how: str) -> Value | None:
            if update == recurrence.variable:
                return code.neutral(how, dtype)
            operands = code.arguments(update, "select_n", "sub", *_REDUCTIONS)
            function = code.steps[update].function if operands else ""
            is_plain = [code.free(each).isdisjoint(variables) for each in operands]
            if function == "select_n" and is_plain[0]:
                cases = [found for each in operands[1:] if (found := term(each, how)) is not None]
                return code.apply(function, operands[0], *cases) if len(cases) == len(operands) - 1 else None
            if (function, how, is_plain) == ("sub", "sum", [False, True]):
                operands, function = (operands[0], code.apply("neg", operands[1])), "add"
            if _REDUCTIONS.get(function) != how or sorted(is_plain) != [False, True]:
                return None
            earlier, new = operands[:: -1 if is_plain[0] else 1]
            if earlier == recurrence.variable:
                return new
            return None if (found := term(earlier, how)) is None else code.combined(how, found, new)

        update = recurrence.update
        while cases := code.arguments(update, "select_n")[1:]:
            update = next((each for each in cases if each != recurrence.variable), cases[0])
        function = code.steps[update].function if code.arguments(update, "sub", *_REDUCTIONS) else ""
        how = "sum" if function == "sub" else _REDUCTIONS.get(function)
        return None if how is None or (found := term(recurrence.update, how)) is None else (how, found)
