"""Copies a graph, letting each op run in the order that its operands have, and starting new orders in loops.

A loop is copied in one of three ways:

| Way | Its particles' order | When |
|---|---|---|
| Sorting | May change at the start of each iteration | It paints or reads a grid at positions that it carries |
| Retracing | Goes back through the orders of a sorting loop | It is the backward scan of that loop's gradient |
| Plain | Stays what it is | Otherwise |
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from planner.ir import make, ops
from planner.ir.builder import Builder, Place
from planner.ir.graph import Graph, Op, needed
from planner.ir.ops.reordering import HISTORY, Permute, Reorder, Rows
from planner.ir.tensor import Tensor, Type
from planner.kernel.nest import LoopNest
from planner.kernel.program import index_type
from planner.passes.reorder.anchors import Anchor
from planner.passes.reorder.lists import define_list, define_ports, order_of_list, passed_on, ports_for
from planner.passes.reorder.neighbours import moved_values, order_of_sort, uniform_integer
from planner.passes.reorder.orders import Form, Frame, Order, all_dims, counting, depth_of
from planner.passes.reorder.renumbering import is_kept, renumbered
from planner.passes.reorder.symmetry import passage
from planner.passes.rewriting import Context

# A loop reads or writes up to one in this many rows where they are, instead of putting all back in order.
FEW_ROWS = 16
FLAG = Type((), np.dtype(bool))


class Trail(NamedTuple):
    """What a sorting scan leaves for the backward scan that reads its stacks.

    Attributes:
        start: The order before the first iteration, or `None` for the user's.
        end: The order after the last.
        stacks: The copies of the stacks, in which each element has the order of its own iteration, with the row
            dimensions of an element.
        has_moved: For each iteration, whether the order changed.
        came_from: For each iteration, where each row was before that.
    """

    start: Order | None
    end: Order
    stacks: dict[Tensor, tuple[Tensor, Rows]]
    has_moved: Tensor
    came_from: Tensor


@dataclass
class _Moving:
    """What has to move whenever a loop changes the order. Copying the body finds more, until it finds no more.

    Attributes:
        carries: The row dimensions of the carries that have the rows, by their positions.
        invariants: The arrays from outside the loop that it needs in its own order, such as masses.
        has_places: Whether the loop also carries the order's inverse.
    """

    carries: dict[int, Rows] = field(default_factory=dict)
    invariants: dict[tuple[Tensor, Rows], None] = field(default_factory=dict)
    has_places: bool = False

    @property
    def size(self) -> int:
        return len(self.carries) + len(self.invariants) + self.has_places

    def tensors(self, carries: Sequence[Tensor]) -> list[tuple[Tensor, Rows]]:
        """These among a loop's carries, followed by the invariants."""
        return [*((carries[i], rows) for i, rows in self.carries.items()), *self.invariants]


class Copier:
    """Copies a program's graph into a builder.

    Attributes:
        context: The pass's context.
        anchors: For each loop whose particles may be sorted, the paint or read that gives their cells.
        nests: For each loop nest whose rows may be sorted, the program's own sort that gives their order.
        renumbers: Whether nests may get new numbers for the particles.
        carries_lists: Whether lists keep those numbers when they leave a branch or an iteration.
        is_forced: Whether to sort whatever the cost.
        trails: The trail that each backward scan has to retrace.
    """

    def __init__(
        self,
        graph: Graph,
        context: Context,
        anchors: dict[Op, Anchor],
        nests: dict[Op, Op],
        renumbers: bool,
        carries_lists: bool,
    ) -> None:
        self.builder, self.program, self.context = Builder(context.scale), graph, context
        self.anchors, self.nests, self.is_forced = anchors, nests, context.reordering == "forced"
        self.renumbers, self.carries_lists = renumbers, carries_lists
        self._starts = {*anchors, *nests, *nests.values()}
        self.trails: dict[Op, Trail] = {}
        graphs = [graph, *(body for op, _ in graph.walk() for body in op.bodies)]
        self._returned = {tensor for each in graphs for tensor in each.outputs}
        self._graph_of = {op: each for each in graphs for op in each.ops}

    def copied(self) -> Graph:
        frame, graph = Frame(self.builder), self.program
        for tensor in graph.inputs:
            frame.define(tensor, tensor)
        self._copy(frame, graph)
        return self.builder.scopes[0].graph(graph.inputs, frame.get_all([(x, None) for x in graph.outputs]))

    @property
    def _depth(self) -> int:
        return len(self.builder.scopes)

    def _copy(self, frame: Frame, graph: Graph) -> None:
        for op in graph.ops:
            with self.builder.at(Place.of(op)):
                self._copy_op(frame, op)
                frame.producers.update(dict.fromkeys(op.outputs, op))
                self._renumber(frame, op)

    def _copy_op(self, frame: Frame, op: Op) -> None:
        inside = (inner for body in op.bodies for inner, _ in body.walk())
        is_affected = op in self.trails or any(next(iter(frame.known(x).items())) != (None, x) for x in op.reads)
        if not is_affected and not any(each in self._starts for each in (op, *inside)):
            self._add(frame, op, [None] * len(op.outputs))
        elif op in self.trails:
            self._changing_loop(frame, op, self.trails[op])
        elif isinstance(op, ops.Loop):
            if op not in self.anchors or not self._changing_loop(frame, op, None):
                self._plain_loop(frame, op)
        elif isinstance(op, ops.Cond):
            self._cond(frame, op)
        elif isinstance(op, ops.Barrier):
            forms = list(map(frame.form_of, op.inputs))
            self._add(frame, op.but(inputs=tuple(map(frame.get, op.inputs, forms))), forms)
        elif isinstance(op, LoopNest) and (order := self._order_for(frame, op)) and passage(op, 0, (0,)):
            self._nest(frame, op, order)
        elif not self._passed_through(frame, op) and not (frame.is_loop and self._picked(frame, op)):
            inputs = frame.get_all([(x, None) for x in op.inputs])
            self._add(frame, op.but(inputs=tuple(inputs)), [None] * len(op.outputs))

    def _add(self, frame: Frame, op: Op, forms: Sequence[Form | None]) -> None:
        """Adds an op that has the original's outputs first, which are then in these forms."""
        for tensor, copy, form in zip(op.outputs, self.builder.append(op), forms):
            frame.define(tensor, copy, form)

    def _passed_through(self, frame: Frame, op: Op) -> bool:
        """Runs the op in the innermost order of its operands that it cannot see. Returns whether there is one."""
        forms = [(i, form) for i, x in enumerate(op.inputs) if (form := frame.form_of(x))]
        for position, (order, rows) in sorted(forms, key=lambda each: -each[1].order.depth):
            if through := passage(op, position, rows):
                wanted, results = ([Form(order, own) if own else None for own in side] for side in through)
                self._add(frame, op.but(inputs=tuple(frame.get_all(list(zip(op.inputs, wanted))))), results)
                return True
        return False

    def _picked(self, frame: Frame, op: Op) -> bool:
        """Finds the few rows that a slice, gather or scatter names, where they are. Returns whether it did."""
        builder, form = self.builder, frame.form_of(op.inputs[0]) if op.inputs else None
        if form is None or len(form.rows) > 1:
            return False
        (dim,), source = form.rows, op.inputs[0]
        if isinstance(op, ops.Indexing) and dim in op.indexed:
            position = 1 + op.indexed.index(dim)
            if FEW_ROWS * op.inputs[position].size > source.shape[dim]:
                return False
            inputs = frame.get_all([(source, form), *((x, None) for x in op.inputs[1:])])
            index = inputs[position]
            inputs[position] = make.take(builder, frame.places_to_pick(form.order), [index], [None], index.shape)
            self._add(frame, op.but(inputs=tuple(inputs)), [form if isinstance(op, ops.Put) else None])
            return True
        is_slice = isinstance(op, ops.Move) and op.axis == dim and len(op.inputs) == 1
        if not isinstance(op, ops.Move) or not is_slice or FEW_ROWS * op.output.shape[dim] > source.shape[dim]:
            return False
        shape = op.output.shape
        places = make.move(builder, [frame.places_to_pick(form.order)], 0, shape[dim], op.segments)
        index = make.reshape(builder, places, [size if each == dim else 1 for each, size in enumerate(shape)])
        passed = [None if each == dim else each for each in range(len(shape))]
        frame.define(op.output, make.take(builder, frame.get(source, form), [index], passed, shape))
        return True

    def _renumber(self, frame: Frame, op: Op) -> None:
        """After a sort, or an op that moves particles' numbers, adds a twin of the result that has new numbers."""
        if op in self._starts and isinstance(op, ops.Sort):
            keys, numbers = frame.get(op.inputs[0]), frame.get(op.outputs[1])
            order, twin = order_of_sort(self.builder, keys, numbers, self.is_forced)
            frame.sorts[op] = order
            frame.define(twin, twin)
            if self.renumbers:
                frame.renumbered[op.outputs[1]] = order, twin
            return
        positions = moved_values(op)
        found = {i: frame.renumbered[op.inputs[i]] for i in positions if op.inputs[i] in frame.renumbered}
        if len(orders := {order for order, _ in found.values()}) != 1:
            return
        (order,) = orders
        constants = [uniform_integer(self.builder, op.inputs[i]) for i in positions if i not in found]
        if all(value is not None and is_kept(value, order.numbers.size) for value in constants):
            inputs = tuple(found[i][1] if i in found else x for i, x in enumerate(op.inputs))
            copy = op.but(inputs=inputs, outputs=(Tensor(*op.output.type),))
            self._copy_op(frame, copy)
            frame.producers[copy.output], frame.renumbered[op.output] = copy, (order, copy.output)

    def _order_for(self, frame: Frame, nest: LoopNest) -> Order | None:
        """The order of the sort that the nest depends on, or else that of a list that has come with its own."""
        if nest in self.nests and self.nests[nest] in frame.sorts:
            return frame.sorts[self.nests[nest]]
        return next(filter(None, (order_of_list(frame, x) for x in nest.inputs[: nest.row_inputs])), None)

    def _nest(self, frame: Frame, op: LoopNest, order: Order) -> None:
        """Runs a nest's rows in this order, and on the particles' new numbers if it cannot tell."""
        form, first_grid = Form(order, (0,)), len(op.outputs) - op.grids
        twins = {
            i: own[1] for i, x in enumerate(op.inputs) if (own := frame.renumbered.get(x)) and own[0] is order
        }
        # In the new order, a row's new number is its position, just as its old number was in the old order.
        iotas = [i for i, x in enumerate(op.inputs[: op.row_inputs]) if x.size == op.rows and self._counts_rows(x)]
        change = renumbered(op, {*twins, *iotas}) if twins else None
        if change and any(i not in range(len(op.inputs) - op.grids) for i in twins):
            change = None

        requests = [(x, form if i < op.row_inputs else None) for i, x in enumerate(op.inputs)]
        if change:
            requests = [
                (twins.get(i, x), None if i in iotas else form if i in change.tables else own)
                for i, (x, own) in enumerate(requests)
            ]
        results = self.builder.add(op, frame.get_all(requests), [x.type for x in op.outputs])
        for i, (tensor, result) in enumerate(zip(op.outputs, results)):
            is_sorted = i < first_grid or (change and i + len(op.inputs) - len(op.outputs) in change.tables)
            if change and i in change.outputs:
                define_list(frame, tensor, result, order, self.context)
            else:
                frame.define(tensor, result, form if is_sorted else None)

    def _counts_rows(self, tensor: Tensor) -> bool:
        """Whether the tensor is an iota of signed integers, in any shape."""
        while isinstance(op := self.program.producers.get(tensor), ops.Reshape | ops.Copy):
            (tensor,) = op.inputs
        return isinstance(op, ops.Iota) and tensor.dtype in (np.int32, np.int64)

    def _outlasting(self, form: Form | None) -> Form | None:
        """The form, unless its order is that of a body that has just been copied."""
        return form if depth_of(form) <= self._depth else None

    def _hoist(self, frame: Frame, wanted: Iterable[tuple[Tensor, Form | None]]) -> bool:
        """Converts outer tensors before the body that wants them. Returns whether there were any."""
        outer = [(x, form) for x, form in wanted if frame.known(x) and self._outlasting(form) is form]
        frame.get_all(outer)
        return bool(outer)

    def _new_lists(self, inner: Frame, results: Sequence[Tensor]) -> set[int]:
        """The positions of the lists whose order is that of a body that has just been copied."""
        orders = (order_of_list(inner, x) if self.carries_lists else None for x in results)
        return {i for i, order in enumerate(orders) if order and order.depth > self._depth}

    def _cond(self, frame: Frame, op: ops.Cond) -> None:
        """A result stays in an order if any branch has it in that. A branch restores what only it sees."""
        forms: list[Form | None] = [None] * len(op.outputs)
        lists: set[int] = set()
        while True:
            bodies, found, wanted, known = [], list(forms), list[tuple[Tensor, Form | None]](), set(lists)
            for body in op.bodies:
                with self.builder.scope(is_branch=True) as scope:
                    self._copy(inner := Frame(self.builder, frame), body)
                    bodies.append(scope.graph((), passed_on(inner, body.outputs, forms, known)))
                found = [form or self._outlasting(inner.form_of(x)) for form, x in zip(found, body.outputs)]
                wanted += [(x, form) for x, form in inner.wanted if form]
                lists |= self._new_lists(inner, body.outputs)
            if not self._hoist(frame, wanted) and found == forms and lists == known:
                break
            forms = found
        outputs = ports_for(op.outputs, lists)
        self.builder.append(op.but(inputs=(frame.get(op.inputs[0]),), bodies=tuple(bodies), outputs=outputs))
        define_ports(frame, op.outputs, outputs, forms, lists, self.context)

    def _plain_loop(self, frame: Frame, op: ops.Loop) -> None:
        count, lists = op.carries, set[int]()
        stacks = [form if (form := frame.form_of(x)) and 0 not in form.rows else None for x in op.inputs[count:]]
        carries, xs = list(map(frame.form_of, op.inputs[:count])), [_shifted(form, -1) for form in stacks]
        while True:
            bodies, wanted, known = [], list[tuple[Tensor, Form | None]](), set(lists)
            for body in op.bodies:
                with self.builder.scope() as scope:
                    inner, ports = Frame(self.builder, frame, is_loop=True), ports_for(body.inputs[:count], lists)
                    define_ports(inner, body.inputs[:count], ports, carries, lists, self.context)
                    for tensor, form in zip(body.inputs[count:], xs):
                        inner.define(tensor, tensor, form)
                    self._copy(inner, body)
                    given = [
                        form if depth_of(form := inner.form_of(x)) < self._depth else None for x in body.outputs
                    ]
                    if body is op.bodies[-1]:
                        results = passed_on(inner, body.outputs[:count], carries, lists)
                        results += inner.get_all(list(zip(body.outputs, given))[count:])
                    else:
                        results = [inner.get(body.outputs[0])]
                    bodies.append(scope.graph((*ports, *body.inputs[count:]), results))
                wanted += inner.wanted
            found = [form or other for form, other in zip(carries, given)]
            lists |= self._new_lists(inner, op.bodies[-1].outputs[:count])
            if not self._hoist(frame, wanted) and found == carries and lists == known:
                break
            carries = found
        inputs = passed_on(frame, op.inputs[:count], carries, lists)
        inputs += frame.get_all(list(zip(op.inputs[count:], stacks)))
        ports = ports_for(op.outputs[:count], lists)
        outputs = (*ports, *op.outputs[count:])
        self.builder.append(
            op.but(inputs=tuple(inputs), outputs=outputs, bodies=tuple(bodies), carries=len(ports))
        )
        define_ports(frame, op.outputs[:count], ports, carries, lists, self.context)
        for tensor, form in zip(op.outputs[count:], given[count:]):
            frame.define(tensor, tensor, _shifted(form, 1))

    def _changing_loop(self, frame: Frame, op: Op, trail: Trail | None) -> bool:
        """Copies a loop that retraces the trail, or else one that sorts. Returns false if sorting would not pay.

        After its own carries it has the invariants, the row numbers, `is_permuted`, the history and the places.
        """
        assert isinstance(op, ops.Loop)
        builder, count, moving = self.builder, op.carries, _Moving()
        if trail:
            start: Order | None = trail.end
            numbers = trail.end.numbers.type
        else:
            anchor, own = self.anchors[op], op.bodies[-1].inputs[:count]
            moving.carries = {i: anchor.sources[x] for i, x in enumerate(own) if x in anchor.sources}
            shape = tuple(anchor.op.rows.shape[dim] for dim in anchor.rows)
            numbers = Type(shape, index_type(int(np.prod(shape))))
            forms = ((frame.form_of(op.inputs[i]), rows) for i, rows in moving.carries.items())
            start = next((form.order for form, rows in forms if form and form.rows == rows), None)
        while True:
            size, copies = (
                moving.size,
                [self._changing_body(frame, op, body, moving, numbers, trail) for body in op.bodies],
            )
            wanted = [each for copy in copies for each in copy.learn(moving)]
            if not self._hoist(frame, wanted) and moving.size == size:
                break
        step = copies[-1]
        if not trail:
            # An earlier attempt at the body around this loop may have left a trail.
            self.trails = {
                scan: each for scan, each in self.trails.items() if each.stacks.keys().isdisjoint(op.outputs)
            }
            if not self.is_forced and any(_permutes(copy.graph) for copy in copies):
                return False

        def form_in(order: Order | None, rows: Rows | None) -> Form | None:
            return Form(order, rows) if order and rows else None

        requests = [(x, form_in(start, moving.carries.get(i))) for i, x in enumerate(op.inputs[:count])]
        inputs = frame.get_all([*requests, *((x, form_in(start, rows)) for x, rows in moving.invariants)])
        iota = counting(builder, numbers)
        inputs += [start.numbers, start.is_permuted] if start else [iota, make.scalar(builder, False, bool)]
        inputs += [make.full(builder, 0, HISTORY)]
        inputs += [frame.inverse(start) if start else iota] if moving.has_places else []
        carries, stacks = len(inputs), trail.stacks if trail else {}
        inputs += [stacks[x][0] if x in stacks else frame.get(x) for x in op.inputs[count:]]
        inputs += [trail.has_moved, trail.came_from] if trail else []
        added = [Tensor(*x.type) for x in inputs[count:carries]]
        left = [Tensor((op.trips, *x.shape), x.dtype) for x in step.graph.outputs[len(added) + len(op.outputs) :]]
        outputs = (*op.outputs[:count], *added, *op.outputs[count:], *left)
        bodies = tuple(copy.graph for copy in copies)
        builder.append(op.but(inputs=tuple(inputs), outputs=outputs, bodies=bodies, carries=carries))

        last_numbers, is_permuted, _, *places = added[len(moving.invariants) :]
        end = trail.start if trail else Order(last_numbers, is_permuted, self._depth, *places)
        for i, tensor in enumerate(op.outputs):
            if i not in step.stacked:
                frame.define(tensor, tensor, form_in(end, moving.carries.get(i)))
        if end and not trail:
            for (tensor, rows), copy in zip(moving.invariants, added):
                frame.define(tensor, copy, Form(end, rows))
            if left and (backward := self._backward_scan(op, step.stacked)):
                kept = {op.outputs[i]: (op.outputs[i], rows) for i, rows in step.stacked.items()}
                self.trails[backward] = Trail(start, end, kept, *left)
        return True

    def _changing_body(
        self, frame: Frame, op: ops.Loop, body: Graph, moving: _Moving, numbers: Type, trail: Trail | None
    ) -> _Body:
        """Copies the step or the test of such a loop."""
        builder, count, is_step = self.builder, op.carries, body is op.bodies[-1]
        with builder.scope() as scope:
            invariants = [Tensor(*x.type) for x, _ in moving.invariants]
            state = [Tensor(*kind) for kind in (numbers, FLAG, HISTORY, *[numbers] * moving.has_places)]
            retraced = [Tensor(*FLAG), Tensor(*numbers)] if trail else []
            inputs = (*body.inputs[:count], *invariants, *state, *body.inputs[count:], *retraced)
            order, history = Order(state[0], state[1], self._depth, *state[3:]), state[2]
            inner, tensors = Frame(builder, frame, is_loop=True), moving.tensors(body.inputs)
            arrays = [*(body.inputs[i] for i in moving.carries), *invariants]
            rows, left = [own for _, own in tensors], list[Tensor]()
            if is_step and not trail:
                order, history, arrays, left = self._sorted(inner, op, order, history, list(zip(arrays, rows)))
            for (tensor, own), array in zip(tensors, arrays):
                inner.define(tensor, array, Form(order, own))
            for i, (tensor, outer) in enumerate(zip(body.inputs, op.inputs)):
                if trail and i >= count and outer in trail.stacks:
                    inner.define(tensor, tensor, Form(order, trail.stacks[outer][1]))
                elif i not in moving.carries:
                    inner.define(tensor, tensor)
            self._copy(inner, body)
            if not is_step:
                return _Body(
                    scope.graph(inputs, [inner.get(body.outputs[0])]), body, count, inner, order, {}, {}, True
                )
            forms = {i: inner.form_of(x) for i, x in enumerate(body.outputs)}
            ordered = {i: form.rows for i, form in forms.items() if form and form.order is order}
            stacked = {i: own for i, own in ordered.items() if i >= count}
            stacked = stacked if not trail and self._backward_scan(op, stacked) else {}
            kept = {i: Form(order, own) for i, own in (moving.carries | stacked).items()}
            results = inner.get_all([(x, kept.get(i)) for i, x in enumerate(body.outputs)])
            carried, last_numbers = [*results[:count], *arrays[len(moving.carries) :]], order.numbers
            if trail:
                positions = [*moving.carries, *range(count, len(carried))]
                group = [(last_numbers, all_dims(last_numbers)), *zip((carried[i] for i in positions), rows)]
                with builder.at(Place.of(op)._replace(name="")):
                    last_numbers, *moved = inner.permuted(retraced[0], retraced[1], group)
                for i, array in zip(positions, moved):
                    carried[i] = array
            places = [order.places] if order.places else []
            outputs = [*carried, last_numbers, order.is_permuted, history, *places, *results[count:]]
            graph = scope.graph(inputs, [*outputs, *(left if stacked else ())])
        return _Body(
            graph,
            body,
            count,
            inner,
            order,
            {i: own for i, own in ordered.items() if i < count},
            stacked,
            not trail,
        )

    def _sorted(
        self, frame: Frame, loop: ops.Loop, order: Order, history: Tensor, arrays: list[tuple[Tensor, Rows]]
    ) -> tuple[Order, Tensor, list[Tensor], list[Tensor]]:
        """Adds a `Reorder`. Returns the new order, history and arrays, and what a backward scan would need."""
        builder, numbers = self.builder, order.numbers
        has_trail = any(self._backward_scan(loop, [i]) for i in range(loop.carries, len(loop.outputs)))
        counters = [numbers, *[counting(builder, numbers.type)] * has_trail]
        tensors, rows = zip(*((x, all_dims(x)) for x in counters), *arrays)
        op = Reorder(rows, loop.length if isinstance(loop, ops.Scan) else None, self.is_forced)
        with builder.at(Place.of(self.anchors[loop].op)._replace(name="")):
            types = [HISTORY, FLAG, *(x.type for x in tensors)]
            history, has_moved, numbers, *moved = builder.add(op, [history, *tensors], types)
            places = None
            if order.places:
                with builder.scope(is_branch=True) as scope:
                    iota = counting(builder, numbers.type)
                    inverted = scope.graph((), frame.permuted(has_moved, numbers, [(iota, all_dims(iota))]))
                choice = ops.Cond(bodies=(Graph((), (), (order.places,)), inverted))
                (places,) = builder.add(choice, [make.convert(builder, has_moved, np.int32)], [numbers.type])
            is_permuted = make.apply(builder, "or", order.is_permuted, has_moved)
        left = [has_moved, moved.pop(0)] if has_trail else []
        return Order(numbers, is_permuted, self._depth, places), history, moved, left

    def _backward_scan(self, loop: Op, positions: Iterable[int]) -> Op | None:
        """The scan that alone reads the loop's stacks at these positions, if it goes through them backwards."""
        stacks = [loop.outputs[i] for i in positions]
        users = {user for stack in stacks for user in self.program.users.get(stack, ())}
        if len(users) != 1 or not self._returned.isdisjoint(stacks):
            return None
        (scan,) = users
        if not isinstance(scan, ops.Scan) or not isinstance(loop, ops.Scan) or scan.reverse == loop.reverse:
            return None
        if not {*scan.inputs[: scan.carries], *scan.bodies[0].captures}.isdisjoint(stacks):
            return None
        # A scan can retrace only one other, so it must be the first of which it reads any stacks.
        earlier = (self.program.producers.get(x) for x in scan.inputs[scan.carries :])
        is_first = next((each for each in earlier if each in self.anchors), None) is loop
        return scan if is_first and self._graph_of[scan] is self._graph_of[loop] else None


class _Body(NamedTuple):
    """One attempt at copying a body of a loop that changes the order.

    Attributes:
        graph: The copy.
        original: The body.
        carries: How many carries the loop has.
        frame: The frame in which it was copied.
        order: The order in which its ops run.
        carried: The carries whose next values came out in that order, with their row dimensions.
        stacked: Likewise the stacked outputs, if they stay in that order.
        may_carry_places: Whether the loop is one that can keep the order's inverse up to date.
    """

    graph: Graph
    original: Graph
    carries: int
    frame: Frame
    order: Order
    carried: dict[int, Rows]
    stacked: dict[int, Rows]
    may_carry_places: bool

    def learn(self, moving: _Moving) -> list[tuple[Tensor, Form | None]]:
        """Adds what the body turned out to need in its own order. Returns the other conversions that it wanted."""
        inputs, others = self.original.inputs, []
        moving.carries = self.carried | moving.carries
        moving.has_places |= self.order in self.frame.picked and self.may_carry_places
        for tensor, form in self.frame.wanted:
            if not form or form.order is not self.order:
                others.append((tensor, form))
            elif tensor in inputs[: self.carries]:
                moving.carries.setdefault(inputs.index(tensor), form.rows)
            elif tensor not in inputs:
                moving.invariants[tensor, form.rows] = None
        return others


def _shifted(form: Form | None, by: int) -> Form | None:
    """The form of a stack, given that of an element, or the other way around."""
    return form and form._replace(rows=tuple(dim + by for dim in form.rows))


def _permutes(graph: Graph) -> bool:
    """Whether a body moves whole arrays between orders each time that it runs."""
    return any(
        isinstance(op, Permute) or (isinstance(op, ops.Loop) and any(map(_permutes, op.bodies)))
        for op in needed(graph.ops, graph.outputs)
    )
