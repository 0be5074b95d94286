"""Chooses the inverse real FFTs that a CPU runs as complex FFTs of half the length.

The complex result already has the bytes of the real one. XLA would copy it to change its type, but a generated
kernel takes only addresses, so it reads the result where it is. Neither changes the plan.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

import jax.numpy as jnp
from jax import Array, lax

from autopm.backend.registry import lower
from autopm.runtime import fft
from autopm.runtime.half_length import irfft_in_pairs, unpaired
from autopm.settings import Settings
from planner.ir import ops
from planner.ir.graph import Graph, Op
from planner.ir.tensor import Tensor
from planner.lower.particles.region import Region
from planner.lower.stencils.fusion import Stencil

# A smaller block stays in the cache, where XLA's own inverse is as fast.
MIN_POINTS = 2**21
# The lengths of the last dimension. Shorter rows fill no vector, and longer ones need a large table of phases.
LENGTHS = range(16, 2**16, 2)


class HalfLengthFfts:
    """Emits one graph's large inverse real FFTs, and hands their results to the kernels that read them.

    Args:
        graph: The graph or body that is being emitted.
        block_of: Returns the block of a tensor that has been emitted.
        settings: The mesh and the user's options.
    """

    def __init__(self, graph: Graph, block_of: Callable[[Tensor], Array], settings: Settings) -> None:
        self._graph, self._block_of = graph, block_of
        self._ffts = {op for op in graph.ops if isinstance(op, ops.Fft) and _runs_at_half_length(op, settings)}
        self._shared = _shared_spectra(self._ffts, graph) if self._ffts else set()
        # The complex results that stand in for real ones. The real ones are then dead code.
        self._pairs: dict[Tensor, Array] = {}

    def lower(self, op: Op) -> list[Array] | None:
        """Returns the blocks of the op's outputs, or `None` if it is to be lowered as usual."""
        if op in self._shared:
            return [lax.optimization_barrier(*lower(op, [self._block_of(tensor) for tensor in op.inputs]))]
        if not isinstance(op, ops.Fft) or op not in self._ffts:
            return None
        pairs = irfft_in_pairs(jnp.asarray(self._block_of(op.inputs[0])), len(op.axes))
        users = [each for each in self._graph.ops if op.output in each.reads]
        # If anything needs the real array, all use it, so that the two are not kept side by side.
        if op.output not in self._graph.outputs and all(_reads_by_address(user, op.output) for user in users):
            self._pairs[op.output] = pairs
        return [unpaired(pairs)]

    def operands(self, op: Op, blocks: Sequence[Array]) -> list[Array]:
        """Returns the blocks of the op's inputs, with complex results in place of their real copies."""
        return [self._pairs.get(tensor, block) for tensor, block in zip(op.inputs, blocks)]


def _runs_at_half_length(op: ops.Fft, settings: Settings) -> bool:
    """Whether this is a large inverse real FFT on a CPU, over two or more trailing dimensions."""
    if settings.platform != "cpu" or op.transform != "irfft":
        return False
    layout, ndim = op.output.layout, op.output.ndim
    is_trailing = len(op.axes) > 1 and op.axes == tuple(range(ndim - len(op.axes), ndim))
    is_large = MIN_POINTS <= layout.local_size <= fft.MAX_LOCAL
    return is_trailing and is_large and layout.local_shape[-1] in LENGTHS


def _shared_spectra(ffts: Collection[Op], graph: Graph) -> set[Op]:
    """The elementwise ops whose modes several of these FFTs start from, such as the potential of a force.

    They are worth storing. Each FFT reads a mode twice, so XLA would compute them twice for each FFT.
    """
    # The FFTs, and the ops whose results lead only to them.
    feeding = set(ffts)
    shared: set[Op] = set()
    for op in reversed(graph.ops):
        if isinstance(op, ops.Elementwise) and op.output.dtype.kind == "c":
            users = set(graph.users.get(op.output, []))
            if users <= feeding and all(user in ffts or user.output.shape == op.output.shape for user in users):
                feeding.add(op)
                if len(users) > 1:
                    shared.add(op)
    return shared


def _reads_by_address(op: Op, tensor: Tensor) -> bool:
    """Whether the op is generated code that reads the tensor and does not write over it."""
    if not isinstance(op, Region | Stencil) or op.kernel is None:
        return False
    if isinstance(op, Region) and (op.xla_tile is not None or tensor in op.initial.values()):
        return False
    return all(name != tensor for at, name in enumerate(op.kernel.operands) if at in op.kernel.program.in_place)
