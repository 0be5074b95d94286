"""Rules for sharding annotations. Each becomes a copy that has the requested layout.

An invalid annotation is reported and then ignored, so that the rest of the program can still be checked.
"""

from __future__ import annotations

from collections.abc import Sequence

from jax.sharding import AbstractMesh, Mesh, NamedSharding

from autopm.frontend.annotating import Request, annotate_p
from autopm.frontend.builder import Builder
from autopm.frontend.importer import DELICATE
from autopm.frontend.registry import Equation, rule
from autopm.frontend.specs import mesh_errors, parse_spec, unconstrained
from planner.ir import ops
from planner.ir.findings import Finding
from planner.ir.tensor import Tensor
from planner.sharding.layout import Layout

# For each of JAX's own annotations: the name that users know, and the parameter that holds its sharding.
CONSTRAINTS = {
    "sharding_constraint": ("with_sharding_constraint", "sharding"),
    "reshard": ("reshard", "dst_sharding"),
}
DELICATE.update([annotate_p.name, *CONSTRAINTS])


@rule(annotate_p.name, how="")
def annotation(builder: Builder, equation: Equation) -> Tensor:
    """One of autopm's own annotations, such as `shard_tensor`."""
    return _annotated(builder, equation.inputs[0], equation.params["request"], equation.params["batched"])


@rule(*CONSTRAINTS, how="treated as an annotation")
def constraint(builder: Builder, equation: Equation) -> Tensor:
    """One of JAX's sharding constraints."""
    (x,), (name, parameter) = equation.inputs, CONSTRAINTS[equation.primitive.name]
    if not x.ndim:  # a nested parallel function constrains scalars, on a mesh of its own
        return x
    mesh = getattr(equation.params[parameter], "mesh", None)
    if name == "reshard" and isinstance(mesh, AbstractMesh) and mesh.size == 1:  # around a user's own shard_map
        return x
    return _annotated(builder, x, Request(name, builder.source, spec=equation.params[parameter]), ())


@rule("layout_constraint", how="ignored: the order in memory is left to the compiler", always=True)
def memory_order(_: Builder, equation: Equation) -> Sequence[Tensor]:
    return equation.inputs


def _annotated(builder: Builder, x: Tensor, request: Request, batched: Sequence[int]) -> Tensor:
    """Adds the annotation op, or returns `x` itself after reporting why the request is invalid.

    `batched` lists the dimensions that `vmap` added. The request does not cover them, so the planner chooses their
    sharding.
    """
    mesh, spec, source = builder.settings.mesh, request.spec, request.source
    if request.fault:
        code, text, remedy = request.fault
        builder.findings.append(Finding("error", code, source, f"{request.name} {text}", remedy))
    errors = mesh_errors(request.mesh, mesh, request.name, source)
    if errors or request.fault:
        builder.findings += errors
        return x
    dims = [dim for dim in range(x.ndim) if dim not in batched]
    what = request.name if request.label in ("", "x") else f"{request.name} for {request.label}"
    layout, errors = parse_spec(spec, [x.shape[dim] for dim in dims], mesh, what, source)
    builder.findings += errors
    if layout is None:
        return x
    requested = Layout.of(mesh, x.shape, (split._replace(dim=dims[split.dim]) for split in layout.splits))
    open_dims = tuple(sorted([*batched, *(dims[dim] for dim in unconstrained(spec))]))
    has_mesh = request.mesh is not None or (isinstance(spec, NamedSharding) and isinstance(spec.mesh, Mesh))
    with builder.at(builder.place._replace(name=request.name, source=source)):
        (result,) = builder.add(ops.Annotation(requested, open_dims, has_mesh), [x], [x.type])
    result.annotated = True
    return result
