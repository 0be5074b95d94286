"""Runs many small cases in one compiled function, each with its operands in a layout that the test chooses."""

import warnings

import jax

import autopm
from tests.helpers import assert_close, mesh_of, planned_ops

# Neither axis divides the tests' sizes. The random programs try other meshes.
UNEVEN = (3, 2)
MESHES = [UNEVEN, (2, 2, 2)]


def cut(x, mesh, first=0):
    """Shards the dimensions from `first` on, so that the solver cannot avoid the split that a test is about."""
    axes = [*range(len(mesh))][::-1]  # reversed, so that it differs from the order of devices in collectives
    room = x.ndim - first
    mapping = [*axes[: room - 1], tuple(axes[room - 1 :])] if len(axes) > room else axes
    return autopm.shard_tensor(x, [*[-1] * first, *mapping, *[-1] * (room - len(mapping))])


def spiked(x):
    """A copy of `x` with a NaN and both infinities, one of them in the last place."""
    x = x.copy()
    x.flat[[x.size // 3, x.size // 2, -1]] = float("nan"), -float("inf"), float("inf")
    return x


def check(fn, *args, mesh):
    """Compares `fn` with one device. `fn` returns a dict of cases, so that a failure can name its case.

    Returns the parallel function.
    """
    run = autopm.parallelize(fn, mesh_of(*mesh))
    with warnings.catch_warnings():  # an argument or result of a prime size has to be whole
        warnings.simplefilter("ignore", autopm.PlanWarning)
        got, want = run(*args), jax.jit(fn)(*args)
    assert want and got.keys() == want.keys()
    for name in want:
        try:
            assert_close(got[name], want[name])
        except AssertionError as error:
            raise AssertionError(f"case {name}: {error}") from None
    return run


def ways(run, args, *kinds):
    """The implementations that the plan chose for the ops of these kinds."""
    return {op.implementation for op in planned_ops(run, *args) if op.kind in kinds}


def assert_scales(fn, *shapes, dtype="float32", slack=1.3):
    """Asserts that on 64 and 1,024 devices no tensor exceeds its share, and the program has much the same size."""
    types, lines = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes], []
    for side in (8, 32):
        run = autopm.parallelize(fn, autopm.ProcessMesh((side, side)), strict=True)
        tensors = [tensor for op in planned_ops(run, *types) for tensor in (*op.inputs, *op.outputs)]
        share = max(tensor.size for tensor in tensors) / side**2
        assert max(tensor.layout.local_size for tensor in tensors) <= slack * share
        lines.append(run.lower(*types).as_text().count("\n"))
    assert lines[1] <= 1.25 * lines[0]


def assert_memory_halves(fn, *shapes):
    """Asserts that XLA's temporaries nearly halve from 4 devices to 8."""
    types = [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes]
    four, eight = (
        autopm.parallelize(fn, mesh_of(*mesh)).lower(*types).compile().memory_analysis().temp_size_in_bytes
        for mesh in ((2, 2), (4, 2))
    )
    assert eight <= 0.6 * four
