"""How XLA should use a CPU's cores."""

from __future__ import annotations

from typing import Any

from jax.sharding import Mesh

from autopm import compat
from autopm.backend.targets.llvm import host
from autopm.settings import Settings
from planner.ir import ops
from planner.ir.graph import Graph, Op
from planner.kernel.launch import Launch

# An operation in one of XLA's loops takes about as long as this many in an FFT.
LOOP_FLOP_COST = 3


def has_no_spare_cores(settings: Settings) -> bool:
    """Whether this process has a CPU device for each of its cores, or more."""
    devices = settings.devices
    return settings.platform == "cpu" and isinstance(devices, Mesh) and len(devices.local_devices) >= host.cores()


def _is_a_network(graph: Graph) -> bool:
    """Whether the program's large ops are matrix products rather than FFTs.

    XLA's schedule for memory puts off the gradients of the weights, and so keeps more alive than its default.
    """
    steps = [op for op, _ in graph.walk()]
    has_layers = any(isinstance(op, ops.Dot) and op.is_matrix_product for op in steps)
    return has_layers and not any(isinstance(op, ops.Fft) for op in steps)


def _ffts_need_the_threads(settings: Settings, graph: Graph) -> bool:
    """Whether to keep XLA's loops on one thread, so that its FFTs get all cores.

    An old XLA cannot use several threads for both, so they go to whichever has more work.
    """
    is_alone = settings.platform == "cpu" and settings.mesh.size == 1
    if not (compat.THREADED_LOOPS_SERIALISE_FFTS and is_alone and settings.kernels != "xla"):
        return False
    ffts = sum(trips * _flops(op) for op, trips in graph.walk() if isinstance(op, ops.Fft))
    return ffts > 0 and ffts > LOOP_FLOP_COST * _flops_in_loops(graph)


def _flops_in_loops(graph: Graph) -> float:
    """The arithmetic that is left to XLA's loops. Generated kernels use all cores, whatever XLA does."""
    steps = (op for op in graph.ops if not isinstance(op, ops.Fft | Launch))
    return sum(_flops(op) + op.trips * sum(map(_flops_in_loops, op.bodies)) for op in steps)


def _flops(op: Op) -> float:
    """The op's arithmetic. Moving an element counts as one operation."""
    inputs, outputs = ([tensor.layout for tensor in side] for side in (op.inputs, op.outputs))
    return max(op.flops(inputs, outputs), sum(layout.local_size for layout in outputs))


def compiler_options(settings: Settings, graph: Graph) -> dict[str, Any]:
    """The user's options for XLA, on top of autopm's defaults for CPUs."""
    defaults: dict[str, Any] = {}
    if settings.platform == "cpu" and not _is_a_network(graph):
        # XLA would start all independent operations together. Each of them uses every core anyway, so that only
        # keeps more arrays alive, and each fresh page of them costs a page fault.
        defaults["xla_cpu_scheduler_type"] = "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
    if has_no_spare_cores(settings):
        # XLA shares every FFT and matrix product between all cores. If the other cores are busy with their own
        # devices, that only adds waiting, and moves data from one core's cache to another's.
        defaults["xla_cpu_multi_thread_eigen"] = False
    if has_no_spare_cores(settings) or _ffts_need_the_threads(settings, graph):
        # This keeps each of its other large loops on one thread.
        defaults["xla_disable_hlo_passes"] = "cpu-parallel-task-assigner"
    return defaults | dict(settings.compiler_options)
