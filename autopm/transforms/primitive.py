"""`jit`, `grad`, `jvp` and `vmap` of a parallel function.

The code that autopm emits is never differentiated. Instead, a transformation sees a parallel function as one
primitive. Each rule of that primitive transforms the user's single-device function, and partitions the result as a
new program. The backward program starts again from the arguments, so they are the only residuals, and they stay
sharded as they were.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import checkify
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from autopm import compat
from autopm.driver import review
from autopm.driver.overflow import tracing_at_full_size
from autopm.driver.program import Program
from autopm.driver.traced import Traced
from autopm.frontend.builder import Builder
from autopm.frontend.importer import DELICATE, inline
from autopm.frontend.registry import Equation, rule
from autopm.io import reading
from autopm.meshes import outside_spec
from autopm.transforms import staging
from planner.ir.tensor import Tensor

# The primitive's first operand, the *anchor*, is a replicated scalar that tells an outer `jit` which devices to
# use.
parallel_p = Primitive("autopm_parallel")
parallel_p.multiple_results = True
MAX_VARIANTS = 32


@dataclass(eq=False)
class Variant:
    """A parallel function, or a transformation of one. It is traced and planned only if it has to run.

    Attributes:
        root: The program of the user's own function.
        fn: The transformed single-device function, or `None` if this variant is the root itself.
        in_types: The abstract value of each argument.
        out_types: The abstract value of each result.
        tangent_of: For a tangent program, the variant that it differentiates, and with respect to which arguments.
        is_derivative: Whether the root has run already, so that its effects must not be repeated.
        bound: The axis names that this variant's own `vmap`s bind.
    """

    root: Program
    fn: Callable[..., list[Array]] | None
    in_types: Sequence[Any]
    out_types: Sequence[Any]
    tangent_of: tuple[Variant, tuple[int, ...]] | None = None
    is_derivative: bool = False
    bound: frozenset[Hashable] = frozenset()

    def __post_init__(self) -> None:
        self.derived: dict[Hashable, Variant] = {}

    def __repr__(self) -> str:
        return self.root.name

    @cached_property
    def program(self) -> Program:
        if self.fn is None:
            return self.root
        with compat.mesh_context(), tracing_at_full_size():
            trace = compat.full_trace(self.fn, *map(_struct, self.in_types))
        primal = self.root.traced if self.is_derivative else None
        return Program(Traced.of(self.root.name, trace, primal=primal), self.root.settings)

    @cached_property
    def in_slabs(self) -> Program:
        """The program to inline into an outer `jit` that flattens its arguments."""
        return staging.in_slabs(self.program)

    def __call__(self, *args: Array) -> list[Array]:
        return (self.fn or self.root.traced.on_one_device)(*args)

    def derive(self, key: Hashable, make: Callable[[], Variant]) -> Variant:
        """Returns the transformation of this variant that `key` names.

        It calls `make` only if that is not cached.
        """
        with _lock:
            if key not in self.derived:
                if len(self.derived) >= MAX_VARIANTS:
                    del self.derived[next(iter(self.derived))]
                self.derived[key] = make()
            return self.derived[key]


_lock = threading.RLock()


def _struct(aval: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)


def _unsharded(aval: Any) -> Any:
    return jax.core.ShapedArray(aval.shape, aval.dtype, weak_type=aval.weak_type)


def call(program: Program, args: Sequence[Any]) -> list[Array]:
    """Runs the program, or binds it as a primitive if a transformation is under way."""
    if not compat.is_tracing() and not any(isinstance(arg, jax.core.Tracer) for arg in args):
        return _on_ambient_mesh(program(*args), program)
    with _lock:
        program.variant = program.variant or Variant(
            program, None, program.traced.in_types, program.traced.out_types
        )
    variant, devices = program.variant, program.settings.devices
    reading.check_in_memory(program.name, args)
    args = [_read(program, at, arg) if reading.is_stored(arg) else arg for at, arg in enumerate(args)]
    ambient = jax.sharding.get_abstract_mesh()
    if ambient.manual_axes:
        raise ValueError(
            f"{program.name} is called inside shard_map, where arrays are blocks already. Call it outside."
        )

    explicit = [mesh for mesh in (ambient, *(jax.typeof(arg).sharding.mesh for arg in args)) if mesh.explicit_axes]

    def staged(*arrays: Array) -> list[Array]:
        anchor = jnp.zeros((), np.int32)
        if isinstance(devices, Mesh) and not explicit:  # An Explicit mesh has named the devices already.
            anchor = lax.with_sharding_constraint(anchor, NamedSharding(devices, PartitionSpec()))
        return parallel_p.bind(anchor, *arrays, variant=variant)

    if not explicit:
        return staged(*args)
    specs = [sharding.spec for sharding in program.compiled.out_shardings]
    with jax.sharding.use_abstract_mesh(explicit[0]):
        return jax.sharding.auto_axes(staged, out_sharding=specs)(*map(jnp.asarray, args))


def _read(program: Program, at: int, stored: Any) -> Any:
    """Reads a file argument into a `jax.Array` for a transformation, sharded over the mesh axes that divide it."""
    layout, devices = program.graph.inputs[at].layout, program.settings.devices
    if not isinstance(devices, Mesh):
        return reading.whole(stored)
    with jax.ensure_compile_time_eval():
        return reading.in_blocks(stored, NamedSharding(devices, outside_spec(layout)), layout.shape)


def _on_ambient_mesh(results: list[Array], program: Program) -> list[Array]:
    """Moves results to the mesh of `jax.set_mesh`, under which JAX refuses arrays that have other axis types."""
    ambient, own = compat.ambient_mesh(), program.settings.devices
    if ambient is None or AxisType.Explicit not in ambient.axis_types or ambient.axis_names != own.axis_names:
        return results
    if not np.array_equal(ambient.devices, own.devices):  # type: ignore[union-attr]
        return results
    return [jax.device_put(array, NamedSharding(ambient, array.sharding.spec)) for array in results]  # type: ignore[attr-defined]


@parallel_p.def_impl
def _run(_: Array, *args: Array, variant: Variant) -> list[Array]:
    return variant.program(*args, executable=variant.program.compiled.without_donation)


@parallel_p.def_effectful_abstract_eval
def _types(*_: Any, variant: Variant) -> tuple[list[Any], set[Any]]:
    effects = set() if variant.tangent_of else compat.unordered_effects(variant.root.traced.jaxpr.effects)
    return [_unsharded(aval) for aval in variant.out_types], effects


def _lower(context: Any, *operands: Any, variant: Variant) -> Any:
    program = variant.in_slabs if staging.outer_flattenings(variant.root) else variant.program
    staging.warn_of_large_constants(program)
    if compat.is_export(context):
        program = _exported(program, context.module_context.platforms)
    return mlir.lower_fun(functools.partial(_inlined, program), multiple_results=True)(context, *operands)


def _exported(program: Program, platforms: Sequence[str]) -> Program:
    """Plans the program again with XLA's kernels, because generated kernels exist only in this process."""
    settings = program.settings
    if settings.kernels == "native":
        raise ValueError(f'{program.name} has kernels="native", which cannot be exported. Pass kernels="auto".')
    if checks := review.checks(program.graph):
        raise ValueError(
            f"{checks[0].source}: {program.name} checks for [{checks[0].finding.code}] as it runs, which an "
            f"export cannot do. {checks[0].finding.remedy}"
        )
    if list(platforms) != [settings.platform]:
        raise ValueError(
            f"{program.name} is planned for {settings.platform}, not for {', '.join(platforms)}. "
            "Export it for that platform alone, or parallelize it on a mesh of the other."
        )
    return Program(program.traced, replace(settings, kernels="xla"))


def _inlined(program: Program, _: Array, *args: Array) -> list[Array]:
    program.agree()
    with compat.mesh_context(program.settings.abstract_mesh):
        return program.compiled.emit(*args, *map(jnp.asarray, program.optimised.constants))


mlir.register_lowering(parallel_p, _lower)
compat.lowers_with_devices(parallel_p)
DELICATE.add(parallel_p.name)


@rule(parallel_p.name, how="")
def nested(builder: Builder, equation: Equation) -> list[Tensor]:
    """Inlines a parallel function that is called inside another one."""
    traced, outer = equation.params["variant"].program.traced, (builder.repeats, builder.is_backward)
    if traced.primal:  # A derivative runs the function again, whose effects have happened already.
        builder.repeats, builder.is_backward = traced.primal.jaxpr, False
    results = inline(builder, traced.jaxpr, equation.inputs[1:], traced.consts)
    builder.repeats, builder.is_backward = outer
    return results


def _inexact(types: Sequence[Any]) -> list[int]:
    """Returns the positions of the types that can be differentiated."""
    return [i for i, aval in enumerate(types) if jnp.issubdtype(aval.dtype, jnp.inexact)]


def _restricted(
    variant: Variant, args: Sequence[Any], active: Sequence[int], results: Sequence[int]
) -> Callable[..., list[Array]]:
    """Returns the variant as a function of its `active` arguments alone, with only the given `results`."""

    def restricted(*values: Array) -> list[Array]:
        given = dict(zip(active, values))
        outputs = variant(*(given.get(i, arg) for i, arg in enumerate(args)))
        return [outputs[i] for i in results]

    return restricted


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], variant: Variant) -> tuple[list[Array], list[Any]]:
    """Binds the primal program and a separate tangent program, so that JAX can transpose the second alone."""
    anchor, *args = primals
    active = tuple(i for i in _inexact(variant.in_types) if not isinstance(tangents[1 + i], ad.Zero))
    inexact, count = _inexact(variant.out_types), len(args)

    def tangent(*values: Array) -> list[Array]:
        at = [values[i] for i in active]
        return jax.jvp(_restricted(variant, values[:count], active, inexact), at, list(values[count:]))[1]

    def make() -> Variant:
        in_types = [*variant.in_types, *(variant.in_types[i] for i in active)]
        return Variant(
            variant.root,
            tangent,
            in_types,
            [variant.out_types[i] for i in inexact],
            (variant, active),
            True,
            variant.bound,
        )

    results = parallel_p.bind(*primals, variant=variant)
    derived = variant.derive(("jvp", active), make)
    found = dict(zip(inexact, parallel_p.bind(anchor, *args, *(tangents[1 + i] for i in active), variant=derived)))
    return results, [
        found.get(i, ad.Zero(jax.typeof(result).to_tangent_aval())) for i, result in enumerate(results)
    ]


def _transpose(cotangents: Sequence[Any], anchor: Array, *args: Any, variant: Variant) -> list[Any]:
    """Transposes a program that is linear in its unknown arguments, by taking its pullback at zero."""
    unknown = tuple(i for i, arg in enumerate(args) if ad.is_undefined_primal(arg))
    known = [i for i in range(len(args)) if i not in unknown]
    used = tuple(i for i, cotangent in enumerate(cotangents) if not isinstance(cotangent, ad.Zero))

    def backward(*values: Array) -> list[Array]:
        given = dict(zip(known, values))
        if variant.tangent_of and min(unknown) >= len((base := variant.tangent_of[0]).in_types):
            # JAX can pull back through a custom_vjp, but not through the jvp of one.
            point = [given[i] for i in range(len(base.in_types))]
            active = [variant.tangent_of[1][i - len(point)] for i in unknown]
            fn = _restricted(base, point, active, [_inexact(base.out_types)[i] for i in used])
        else:
            point = [
                given[i] if i in given else jnp.zeros(t.shape, t.dtype) for i, t in enumerate(variant.in_types)
            ]
            active = list(unknown)
            fn = _restricted(variant, point, active, used)
        return list(jax.vjp(fn, *(point[i] for i in active))[1](list(values[len(known) :])))

    def make() -> Variant:
        in_types = [*(variant.in_types[i] for i in known), *(variant.out_types[i] for i in used)]
        return Variant(
            variant.root, backward, in_types, [variant.in_types[i] for i in unknown], None, True, variant.bound
        )

    derived = variant.derive(("transpose", unknown, used), make)
    found = parallel_p.bind(anchor, *(args[i] for i in known), *(cotangents[i] for i in used), variant=derived)
    return [None, *map(dict(zip(unknown, found)).get, range(len(args)))]


def _uses_axis(name: Hashable, variant: Variant) -> bool:
    """Returns whether the function refers to this named axis of an enclosing `vmap`."""
    return name in compat.named_axes(variant.root.traced.jaxpr.effects) - variant.bound


def _batch(
    operands: Sequence[Array], dims: Sequence[int | None], variant: Variant, axis: Any
) -> tuple[list[Array], list[int]]:
    anchor, *args = operands
    axes, name = tuple(dims[1:]), axis.name if _uses_axis(axis.name, variant) else None

    def make() -> Variant:
        in_types = [_unsharded(jax.typeof(arg)) for arg in args]
        out_types = [_unsharded(aval).update(shape=(axis.size, *aval.shape)) for aval in variant.out_types]
        fn = jax.vmap(variant, axes, axis_name=name, axis_size=axis.size)
        return Variant(variant.root, fn, in_types, out_types, None, variant.is_derivative, variant.bound | {name})

    anchor = anchor if dims[0] is None else anchor.sum()
    results = parallel_p.bind(anchor, *args, variant=variant.derive(("vmap", axes, axis.size, name), make))
    return results, [0] * len(results)


def _check(categories: Any, anchor: Array, *args: Array, variant: Variant) -> tuple[Any, list[Array]]:
    """The rule for `checkify`.

    It traces at once and keeps the jaxpr, because each trace numbers its errors anew.
    """
    with compat.mesh_context():
        trace = jax.make_jaxpr(checkify.checkify(variant, categories), return_shape=True)
        jaxpr, shapes = trace(*map(_struct, variant.in_types))
    fn = functools.partial(compat.evaluate, jaxpr)
    checked = Variant(
        variant.root, fn, variant.in_types, jaxpr.out_avals, None, variant.is_derivative, variant.bound
    )
    return jax.tree.unflatten(jax.tree.structure(shapes), parallel_p.bind(anchor, *args, variant=checked))


ad.primitive_jvps[parallel_p] = _jvp
ad.primitive_transposes[parallel_p] = _transpose
compat.register_batching(parallel_p, _batch, _uses_axis)
compat.register_checking(parallel_p, _check)
