"""Lowerings that call the distributed implementations of users' operators. Their halos are separate ops."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from autopm.backend.registry import lowering
from autopm.runtime import host
from autopm.runtime.blocks import is_key, masked
from autopm.runtime.operators import Use
from planner.ir import ops
from planner.ir.graph import Op
from planner.sharding.layout import Layout


def _unpacked(
    op: ops.UsersOperator, blocks: Sequence[Array]
) -> tuple[Use, list[Layout], list[Layout], list[Array]]:
    """Return the implementation, the layouts of its operands and results without halos, and its operands.

    Users are promised zeros in whatever padding the halo does not cover.
    """
    count = len(op.halos.operands)
    operands = [
        block if is_key(block.dtype) else masked(jnp.asarray(block), tensor.layout, None, 0)
        for block, tensor in zip(blocks[:count], op.inputs)
    ]
    return op.use, list(op.array_layouts[:count]), list(op.array_layouts[count:]), operands


def _result_types(op: ops.UsersOperator) -> list[ShapeDtypeStruct]:
    """Return the types of the blocks that the implementation has to return, halos included."""
    return [ShapeDtypeStruct(tensor.layout.local_shape, tensor.dtype) for tensor in op.outputs]


@lowering(ops.ShardedOperator)
def sharded(op: ops.UsersOperator, *blocks: Array) -> list[Array]:
    use, inputs, outputs, operands = _unpacked(op, blocks)
    results = use.call(use.block(inputs, outputs), operands)
    if (got := host.described(results)) != (wanted := host.described(_result_types(op))):
        raise TypeError(f"{op.source}: in layout {inputs[0]}, {op.name} returns {got} but has to return {wanted}.")
    return results


def host_operator(op: ops.UsersOperator, status: Array, *blocks: Array) -> tuple[Array, list[Array]]:
    """Return the new status and the results. The function on the host never sees padding."""
    use, inputs, outputs, operands = _unpacked(op, blocks)
    types = _result_types(op)

    def on_host(device: np.ndarray, *values: np.ndarray) -> list[np.ndarray]:
        block, padded = use.block(inputs, outputs, int(device)), [np.zeros(t.shape, t.dtype) for t in types]
        if all(0 in each.extent for each in (block, *block.results)):
            return padded
        arrays = [
            value.item() if weak and not value.ndim else host.corner(value, halo.around(own.extent))
            for value, weak, halo, own in zip(values, use.weak, use.halos.operands, block.operands)
        ]
        wanted = [
            ShapeDtypeStruct(halo.around(own.extent), kind.dtype)
            for halo, own, kind in zip(use.halos.results, block.results, types)
        ]
        results = host.checked(jax.tree.leaves(use.implementation.fn(block, *arrays, **use.static)), wanted)
        for whole, result in zip(padded, results):
            host.corner(whole, result.shape)[...] = result
        return padded

    axes = {axis for layout in (*inputs, *outputs) for axis in layout.axes}
    label, mesh = f"{op.source}: {op.name}", use.settings.mesh
    status, results = host.call_for_each_block(on_host, label, status, operands, types, mesh, axes)
    return status, results


@lowering(ops.GlobalOperator)
def on_whole_arrays(op: ops.UsersOperator, *arrays: Array) -> list[Array]:
    return op.use(*arrays)


@lowering(ops.Unrepeatable)
def refuse_to_repeat(op: Op) -> Array:
    raise NotImplementedError(
        f"{op.source}: the derivative needs the result of {op.name}, and would have to call it a second time. "
        "Differentiate inside, as parallelize(jax.grad(f)), or pass that value in as an argument."
    )
