"""Three-dimensional FFTs through jaxDecomp, as global ops: inside `shard_map` they would be local, and wrong.

jaxDecomp has only complex transforms. It takes pencils (x, y, -) to a spectrum whose dimensions are
in the order (1, 2, 0), and back.
"""

from __future__ import annotations

import importlib
import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopm.rules.registry import Type
from autopm.settings import Settings
from autopm.tracing import ops
from autopm.tracing.builder import Builder
from autopm.tracing.importer import expand
from planner.graph import Tensor
from planner.layout import Layout, Shape
from planner.mesh import ProcessMesh
from planner.signature import Fft, Pinned, Traffic

SPECTRAL_ORDER, NATURAL_ORDER = (1, 2, 0), (2, 0, 1)
# The members of a batch are transformed one after another, each by ops of its own.
MAX_BATCH = 9


def through_jaxdecomp(builder: Builder, x: Tensor, kind: str, dims: Sequence[int], result: Type) -> Tensor | None:
    """`None` unless jaxDecomp was asked for. What it cannot do is an ordinary FFT with a note."""
    if builder.settings.fft != "jaxdecomp":
        return None
    shape = result.shape if kind == "irfft" else x.shape
    space, others = sorted(dims), [dim for dim in range(x.ndim) if dim not in dims]
    batch = [shape[dim] for dim in others]
    if reason := _obstacle(builder.settings.mesh, tuple(shape[dim] for dim in space), math.prod(batch)):
        note = f"built-in: jaxDecomp {reason}"
        return builder.add("fft", [x], [result], Fft(kind, tuple(dims)), name=kind, note=note)[0]

    stack = ops.transpose(builder, x, [*others, *space])
    stack = ops.reshape(builder, stack, (math.prod(batch), *stack.shape[-3:]))
    members = []
    for i in range(stack.shape[0]):
        grid = ops.reshape(builder, ops.sliced(builder, stack, 0, i, 1), stack.shape[1:])
        grid = _transformed(builder, grid, kind, space.index(dims[-1]), shape[dims[-1]])
        members.append(ops.reshape(builder, grid, (1, *grid.shape)))
    stack = ops.reshape(builder, ops.concatenate(builder, members, 0), (*batch, *members[0].shape[1:]))
    return ops.transpose(builder, stack, np.argsort([*others, *space]).tolist())


def _jaxdecomp() -> ModuleType:
    try:
        return importlib.import_module("jaxdecomp")
    except ImportError as error:
        raise ImportError(
            f'fft="jaxdecomp" needs jaxDecomp, which cannot be imported: {error}. '
            'Run `pip install jaxdecomp`, or use fft="native".'
        ) from error


def _obstacle(mesh: ProcessMesh, shape: Shape, batch: int) -> str:
    if not _jaxdecomp().config.transpose_axis_contiguous:
        return "is configured with transpose_axis_contiguous=False"
    if len(shape) != 3:
        return f"is 3D, not {len(shape)}D"
    if mesh.ndim != 2 or mesh.size == 1:
        return "needs a 2D mesh, such as (4, 1)"
    if not 1 <= batch <= MAX_BATCH:
        return f"takes batches up to {MAX_BATCH}"
    if not all(layout.is_even for layout in _layouts(mesh, shape)):
        return "needs even blocks"
    return ""


def _layouts(mesh: ProcessMesh, shape: Shape) -> tuple[Layout, Layout]:
    """Of a grid, and of its spectrum in jaxDecomp's order."""
    spectral = [(), (0,), ()] if mesh.shape[1] == 1 else [(0,), (1,), ()]
    transposed = tuple(shape[dim] for dim in SPECTRAL_ORDER)
    return Layout.blocks(mesh, shape, [(0,), (1,), ()]), Layout.blocks(mesh, transposed, spectral)


def _transformed(builder: Builder, x: Tensor, kind: str, halved: int, length: int) -> Tensor:
    """A real transform has `length` points along dimension `halved`."""
    if kind in ("fft", "rfft"):
        (x,) = expand(builder, _complex, x)
        x = ops.transpose(builder, _global(builder, x, x.shape, inverse=False), NATURAL_ORDER)
        return ops.sliced(builder, x, halved, 0, length // 2 + 1) if kind == "rfft" else x
    if kind == "irfft":
        (x,) = expand(builder, _with_mirror_weights, x, dim=halved, length=length)
        x = ops.padded(builder, x, builder.constant(np.zeros((), x.dtype)), halved, 0, length)
    x = _global(builder, ops.transpose(builder, x, SPECTRAL_ORDER), x.shape, inverse=True)
    return expand(builder, _normalised, x, real=kind == "irfft")[0]


def _complex(x: Array) -> Array:
    return x.astype(np.result_type(x.dtype, np.complex64))


def _with_mirror_weights(half: Array, dim: int, length: int) -> Array:
    """A mode and its missing mirror image add up to twice its real part."""
    mode = lax.broadcasted_iota(np.int32, half.shape, dim)
    return jnp.where((mode == 0) | (2 * mode == length), half, half + half)


def _normalised(x: Array, real: bool) -> Array:
    return (x.real if real else x) * (1 / math.prod(x.shape))


class _Transposes:
    """One all-to-all along each mesh axis."""

    def traffic(self, inputs: Sequence[Layout], outputs: Sequence[Layout], itemsize: int) -> list[Traffic]:
        return [Traffic(inputs[0].local_size * itemsize, 1, (axis,)) for axis in inputs[0].mesh.live_axes]


def _global(builder: Builder, x: Tensor, shape: Shape, inverse: bool) -> Tensor:
    source, target = _layouts(builder.settings.mesh, shape)[:: -1 if inverse else 1]
    name, backend = "pifft3d" if inverse else "pfft3d", _backend(builder.settings)

    def transform(array: Array) -> list[Any]:
        # Both norms mean no scaling here, which leaves no count of points to overflow.
        return [getattr(_jaxdecomp(), name)(array, norm="forward" if inverse else "backward", backend=backend)]

    signature = Pinned((source,), (target,), _Transposes())
    fields = {"name": name, "note": f"jaxDecomp's {backend} back end", "is_global": True}
    return builder.add("global", [x], [Type(target.shape, x.dtype)], signature, {"fn": transform}, **fields)[0]


def _backend(settings: Settings) -> str:
    """cuDecomp, where jaxDecomp was built with it and each GPU has a process of its own."""
    if settings.platform != "gpu" or not jax.process_count() == jax.device_count() == settings.mesh.size:
        return "JAX"
    return "cudecomp" if importlib.import_module("jaxdecomplib._jaxdecomp").registrations() else "JAX"
