"""Rules for calls of an `autopm.Operator`, and for functions that have `custom_partitioning`."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax import Array, ShapeDtypeStruct, lax
from jax.extend import core
from jax.sharding import NamedSharding, PartitionSpec

from autopm import compat
from autopm.frontend.builder import Builder
from autopm.frontend.importer import expand, inline
from autopm.frontend.registry import RULES, Equation, rule
from autopm.frontend.rules.callbacks import CALLBACKS, already_ran, preceding_effect, unrepeatable
from autopm.frontend.specs import parse_spec
from autopm.meshes import partition_spec
from autopm.runtime.host import described
from autopm.runtime.operators import Implementation, Use, Widths
from planner.comm.halo import OperatorHalo, OperatorHalos
from planner.ir import ops
from planner.ir.dims import Derived, Pinned
from planner.ir.findings import Finding
from planner.ir.tensor import Tensor, Type
from planner.sharding.layout import Layout

operator_p = core.Primitive("autopm_operator")
operator_p.multiple_results = True


@dataclass(frozen=True, eq=False)
class Call:
    """One call of an operator: the parameter of `operator_p`.

    Attributes:
        implementation: The operator's distributed implementation.
        static: The call's static keyword arguments.
        as_written: The jaxpr of the one-device function, as the user wrote it.
        member: Under `vmap`, the primitive's parameters for one member of the batch.
        mapped: Under `vmap`, whether each operand has the batch as its first dimension.
    """

    implementation: Implementation
    static: Mapping[str, Any]
    as_written: compat.Jaxpr
    member: dict[str, Any] | None = None
    mapped: tuple[bool, ...] = ()


@rule(operator_p.name, how="an `autopm.Operator`: its distributed implementation", always=True)
def operator(builder: Builder, equation: Equation) -> Sequence[Tensor]:
    """Uses the distributed implementation. Small or empty operands get the one-device function instead."""
    call, jaxpr = equation.params["call"], equation.params["jaxpr"]
    if already_ran(builder, equation):
        if not equation.results or "io_callback" in _primitives(jaxpr):
            return unrepeatable(builder, equation)
        equation = replace(equation, effectful=False)
    unbatched = equation.params
    while unbatched["call"].member:
        unbatched = unbatched["call"].member
    single, _ = compat.opened(unbatched["jaxpr"])
    is_small = all(builder.scale.is_small(var.aval.size) for var in (*single.invars, *single.outvars))
    if is_small or not all(tensor.size for tensor in equation.inputs):
        return inline(builder, jaxpr, equation.inputs)
    if call.member:
        return expand(builder, _map_over_batch, *equation.inputs, call=call)
    weak = [var.aval.weak_type for var in single.invars]
    made = distributed(builder, equation, call.implementation, call.static, weak)
    return inline(builder, jaxpr, equation.inputs) if made is None else made


def _map_over_batch(*args: Array, call: Call) -> list[Array]:
    """Runs a vmapped operator on one member of the batch at a time."""

    def one(members: list[Array]) -> list[Array]:
        rest = iter(members)
        return operator_p.bind(
            *(next(rest) if own else x for x, own in zip(args, call.mapped)), **call.member or {}
        )

    return lax.map(one, [x for x, own in zip(args, call.mapped) if own])


def distributed(
    builder: Builder,
    equation: Equation,
    implementation: Implementation,
    static: Mapping[str, Any],
    weak: Sequence[bool],
) -> Sequence[Tensor] | None:
    """Adds the implementation's ops. If it does not fit the call, reports why and returns None."""
    try:
        return _OperatorBuilder(builder, implementation, static).add(equation, weak)
    except _Mismatch as mismatch:
        builder.findings += mismatch.args
        return None


class _Mismatch(Exception):
    """Raised when an implementation does not fit its call. Its arguments are the findings to report."""


class _OperatorBuilder:
    """Checks a distributed implementation against one call, and adds its prolog, its op and its epilog."""

    def __init__(self, builder: Builder, implementation: Implementation, static: Mapping[str, Any]) -> None:
        self.builder, self.implementation, self.static = builder, implementation, static
        self.mesh, self.source, self.name = (
            builder.settings.mesh,
            builder.source,
            f"operator {implementation.name}",
        )

    def mismatch(self, code: str, message: str, remedy: str) -> _Mismatch:
        return _Mismatch(Finding("error", code, self.source, message, remedy))

    def add(self, equation: Equation, weak: Sequence[bool]) -> Sequence[Tensor]:
        """Adds the ops and returns their results. `weak` says which operands are weakly typed."""
        builder, implementation = self.builder, self.implementation
        self.inputs, self.results = list(equation.inputs), list(equation.results)
        if implementation.prolog:
            self.inputs, weak = self.inlined(implementation.prolog, "prolog", self.inputs, weak)
        self.check_arity(implementation.fn, "distributed implementation", 1 + len(self.inputs))
        if not self.inputs:
            raise self.mismatch("operator-arity", f"The {self.name} has no operand.", "Pass it an array.")
        halos = OperatorHalos(self.halos(implementation.halo, self.inputs, "operand"), ())
        self.use = Use(implementation, self.static, halos, tuple(weak), builder.settings)

        inputs, out_specs = self.first_layouts()
        if implementation.epilog:
            self.results = self.types_before_epilog(inputs, out_specs)
        halos = replace(halos, results=self.halos(implementation.fold, self.results, "result"))
        self.use = replace(self.use, halos=halos)
        self.after = preceding_effect(builder) if equation.effectful else []
        pinned = self.pinned(inputs, out_specs)
        self.check_results(pinned)

        layouts = Derived(functools.cache(self.derived)) if implementation.derive else pinned
        kind = next(each for each in ops.UsersOperator.__subclasses__() if each.kind == implementation.kind)
        op = kind(self.on_whole_arrays if kind.is_global else self.use, layouts, effectful=equation.effectful)
        with builder.at(builder.place._replace(name=implementation.name)):
            made = builder.add(op, [*self.inputs, *self.after], self.results)
        if not implementation.epilog:
            return made
        results, _ = self.inlined(implementation.epilog, "epilog", made, [False] * len(made))
        self.compare("The epilog", results, equation.results, "as on one device")
        return results

    def on_whole_arrays(self, *arrays: Array) -> list[Array]:
        """Runs a global implementation, without the extra input that orders it after an earlier effect."""
        return self.use.on_whole_arrays(*arrays[: len(self.inputs)])

    def inlined(
        self, fn: Callable[..., Any], what: str, inputs: Sequence[Tensor], weak: Sequence[bool]
    ) -> tuple[list[Tensor], list[bool]]:
        """Traces and inlines a prolog or an epilog. Returns its results, and which are weakly typed."""
        self.check_arity(fn, what, len(inputs))
        types = (ShapeDtypeStruct(t.shape, t.dtype, weak_type=is_weak) for t, is_weak in zip(inputs, weak))
        jaxpr = compat.trace(lambda *args: jax.tree.leaves(fn(*args, **self.static)), *types)
        return inline(self.builder, jaxpr, inputs), [v.aval.weak_type for v in compat.opened(jaxpr)[0].outvars]

    def check_arity(self, fn: Callable[..., Any], what: str, count: int) -> None:
        try:
            inspect.signature(fn).bind(*range(count), **self.static)
        except ValueError:  # a compiled function may have no signature
            return
        except TypeError as error:
            message = (
                f"The {what} of {self.name} cannot take {count} arguments and the keywords {list(self.static)}"
            )
            first = "the mesh" if self.implementation.kind == "global" else "a Block"
            remedy = (
                f"A distributed implementation takes {first} first. Each function gets all arrays and keywords."
            )
            raise self.mismatch("operator-arity", f"{message}: {error}.", remedy) from None

    def halos(self, given: Mapping[int, Widths], arrays: Sequence[Any], role: str) -> tuple[OperatorHalo, ...]:
        """The halo of each array, from the widths that the user gave by position."""
        for i, widths in given.items():
            if i >= len(arrays):
                message = f"The {self.name} has a halo for {role} {i}, but only {len(arrays)} {role}s."
                raise self.mismatch("operator-halo", message, "They are numbered from 0.")
            if isinstance(widths, tuple) and len(widths) != len(arrays[i].shape):
                message = f"The halo {widths} of {self.name} does not fit {role} {i}, {described([arrays[i]])}."
                raise self.mismatch("operator-halo", message, "Give one width, or one for each dimension.")
        each = ((given.get(i, 0), array) for i, array in enumerate(arrays))
        return tuple(
            OperatorHalo(
                own if isinstance(own, tuple) else (own,) * len(x.shape),
                self.implementation.periodic,
                x.dtype.itemsize,
            )
            for own, x in each
        )

    def layouts(self, specs: Any, shapes: Sequence[tuple[int, ...]], role: str) -> tuple[Layout, ...]:
        """The layout of each array, from the user's specs. `role` is "operand" or "result", for messages."""
        if specs is None and self.implementation.kind == "global":
            return tuple(usual_layout(self.builder, shape) for shape in shapes)
        if len(listed := _listed(specs, len(shapes))) != len(shapes):
            message = f"The {self.name} has {len(shapes)} {role}s, but {len(listed)} specs for them."
            raise self.mismatch("spec-count", message, "Give one spec for each, with None for a whole array.")
        parsed = [
            parse_spec(spec, shape, self.mesh, f"{role} {i} of {self.name}", self.source)
            for i, (spec, shape) in enumerate(zip(listed, shapes))
        ]
        if errors := [finding for _, findings in parsed for finding in findings]:
            raise _Mismatch(*errors)
        layouts = tuple(layout or Layout(self.mesh, shape) for (layout, _), shape in zip(parsed, shapes))
        for i, layout in enumerate(layouts):
            if not layout.is_even and not self.implementation.uneven:
                message = (
                    f"The mesh {self.mesh} does not divide {role} {i} of {self.name}, {layout.shape} in {layout}."
                )
                other = ", or declare uneven=True if it copes with padding" * (
                    self.implementation.kind != "global"
                )
                raise self.mismatch("operator-uneven", message, f"Use sizes that it divides{other}.")
        return layouts

    def pinned(self, inputs: Sequence[Layout], out_specs: Any) -> Pinned:
        outputs = self.layouts(out_specs, [result.shape for result in self.results], "result")
        return Pinned((*inputs, *(None for _ in self.after)), outputs, self.use.halos)

    def specs_from_derive(self, layout: Layout) -> tuple[tuple[Layout, ...], Any] | None:
        """Calls the user's `derive` with a layout of the first operand.

        Returns the layouts of the operands and the specs of the results, or None if that layout is refused.
        """
        assert self.implementation.derive
        if not all(map(layout.is_blocked, range(len(layout.shape)))):
            return None
        spec = partition_spec(layout)
        specs = self.implementation.derive(PartitionSpec(*spec, *[None] * (len(layout.shape) - len(spec))))
        if specs is None:
            return None
        if isinstance(specs, PartitionSpec) or not isinstance(specs, tuple | list) or len(specs) != 2:
            message = f"The derive function of {self.name} returned {specs!r:.80}."
            raise self.mismatch("spec-count", message, "Return (in_specs, out_specs), or None to refuse the spec.")
        return self.layouts(specs[0], [tensor.shape for tensor in self.inputs], "operand"), specs[1]

    def first_layouts(self) -> tuple[tuple[Layout, ...], Any]:
        """The layouts of the operands and the specs of the results with which the implementation is checked."""
        if not self.implementation.derive:
            shapes = [tensor.shape for tensor in self.inputs]
            return self.layouts(self.implementation.in_specs, shapes, "operand"), self.implementation.out_specs
        uneven = None
        for layout in self.builder.candidates(self.inputs[0].shape):
            if uneven and not layout.splits:
                break
            try:
                if found := self.specs_from_derive(layout):
                    return found
            except _Mismatch as mismatch:
                if mismatch.args[0].code != "operator-uneven":
                    raise
                uneven = uneven or mismatch
        message = f"The derive function of {self.name} refuses every layout of {self.inputs[0]}."
        raise uneven or self.mismatch("operator-layout", message, "Return (in_specs, out_specs) for some spec.")

    def derived(self, layout: Layout) -> Pinned | None:
        """All layouts that follow from one of the first operand, or None if the solver may not use that one."""
        try:
            pinned = (found := self.specs_from_derive(layout)) and self.pinned(*found)
            if pinned and self.implementation.epilog:  # the shapes that the epilog takes may depend on the layout
                self.check_results(pinned)
        except _Mismatch:
            return None
        return pinned or None

    def types_before_epilog(self, inputs: Sequence[Layout], out_specs: Any) -> list[Type]:
        """The types of the whole results, inferred from the blocks that the implementation returns.

        A dimension's size is that of its blocks side by side. If it is split exactly as a dimension of an operand
        is, it has that dimension's size instead, which leaves out the padding.
        """
        blocks = self.use.returned([tensor.dtype for tensor in self.inputs], inputs, ())
        whole = [(self.mesh.size,) * len(block.shape) for block in blocks]
        sizes = {
            (own.axes_of(d), n): own.shape[d] for own in inputs for d, n in enumerate(own.local_shape) if n > 1
        }
        halos, types = self.halos(self.implementation.fold, blocks, "result"), []
        for block, layout, halo in zip(blocks, self.layouts(out_specs, whole, "result"), halos):
            cuts = ((layout.axes_of(d), n - 2 * halo.widths[d]) for d, n in enumerate(block.shape))
            types.append(
                Type(tuple(sizes.get((axes, n), n * self.mesh.parts(axes)) for axes, n in cuts), block.dtype)
            )
        return types

    def check_results(self, pinned: Pinned) -> None:
        """Raises `_Mismatch` unless the implementation returns arrays of the expected shapes and types."""
        what = "The distributed implementation"
        if self.implementation.kind == "global":
            found = jax.eval_shape(self.on_whole_arrays, *(ShapeDtypeStruct(*t.type) for t in self.inputs))
            self.compare(what, found, self.results, "as on one device")
        elif self.implementation.kind == "sharded_operator":
            inputs = [layout for layout in pinned.inputs if layout]
            found = self.use.returned([tensor.dtype for tensor in self.inputs], inputs, pinned.outputs)
            each = zip(self.use.halos.results, pinned.outputs, self.results)
            wanted = [Type(halo.around(layout.local_shape), result.dtype) for halo, layout, result in each]
            self.compare(what, found, wanted, f"one block of {described(self.results)}")

    def compare(self, what: str, found: Sequence[Any], wanted: Sequence[Any], why: str) -> None:
        if described(found) != described(wanted):
            message = f"{what} of {self.name} returns {described(found)}."
            raise self.mismatch("operator-result", message, f"It has to return {described(wanted)}, {why}.")


def _listed(specs: Any, count: int) -> list[Any]:
    """Returns a list with one spec for each array. A single array's spec may be given without a list."""
    if specs is None:
        return [None] * count
    if isinstance(specs, PartitionSpec) or not isinstance(specs, list | tuple):
        return [specs]
    nested = any(isinstance(item, list | PartitionSpec | NamedSharding) for item in specs)
    return list(specs) if nested or count != 1 or list(specs) == [None] else [specs]


def usual_layout(builder: Builder, shape: tuple[int, ...]) -> Layout:
    """The evenly divided layout that an argument of this shape would get."""
    is_small = builder.scale.is_small(math.prod(shape))
    return Layout(builder.settings.mesh, shape) if is_small else builder.candidates.at_boundary(shape)[0]


@rule(
    "custom_partitioning", how="its one-device version if autopm has rules for all of that; otherwise a global op"
)
def custom_partitioning(builder: Builder, equation: Equation) -> Sequence[Tensor]:
    if _primitives(equation.params["call"]) <= RULES.keys() - CALLBACKS:
        return inline(builder, equation.params["call"], equation.inputs)
    inputs, outputs = (
        tuple(usual_layout(builder, each.shape) for each in side) for side in (equation.inputs, equation.results)
    )
    bind = functools.partial(compat.bind, equation.primitive, equation.params)
    return builder.add(ops.GlobalOperator(bind, Pinned(inputs, outputs)), equation.inputs, equation.results)


def _primitives(jaxpr: compat.Jaxpr) -> set[str]:
    """The names of all primitives in a jaxpr and the jaxprs inside it."""
    equations = compat.opened(jaxpr)[0].eqns
    inner = (_primitives(body) for each in equations for body in core.jaxprs_in_params(each.params))
    return {each.primitive.name for each in equations}.union(*inner)
