"""`shard_tensor` and `shard_op`, with which users choose layouts.

An annotation is an identity op in the trace. Only `parallelize` reads it, and checks it against the mesh.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from autopm.driver.calls import Selection
from autopm.frontend.annotating import Request
from autopm.frontend.specs import caller
from autopm.pytrees import prefixes
from autopm.transforms.annotations import annotate, annotate_function

Tree = TypeVar("Tree")


def shard_tensor(x: Tree, spec: Any, *, mesh: Any = None) -> Tree:
    """Returns `x` unchanged. Under `parallelize`, the result and its gradient have the layout `spec`.

    Args:
        x: An array, or a pytree of arrays of which `spec` is a prefix.
        spec: A dims-mapping such as `[0, 1, -1]`, axis names such as `["x", "y", None]`, a `PartitionSpec`, or
            `None` to leave the layout to the planner.
        mesh: The mesh that the spec was written for. Running on another mesh is then an error.
    """
    return annotate(x, prefixes.match(spec, x, "x"), Request("shard_tensor", caller(), mesh))


def shard_op(
    fn: Callable[..., Any], in_specs: Any = None, out_specs: Any = None, chunk_id: int = 0, *, mesh: Any = None
) -> Callable[..., Any]:
    """Returns `fn` with its arguments and results annotated.

    Args:
        in_specs: A spec or `None` for each argument, keyword arguments included, in the order of
            `fn`'s parameters; or a dict of them by parameter name; or one spec for all arrays.
        out_specs: A pytree prefix of the results.
        chunk_id: A number that the plan shows on every op of `fn`.
        mesh: The mesh that the specs were written for. Running on another mesh is then an error.
    """
    if not callable(fn):
        raise TypeError(f"shard_op needs a function first, not {fn!r:.80}. For an array, use shard_tensor.")
    if isinstance(chunk_id, bool) or not isinstance(chunk_id, int | np.integer) or chunk_id < 0:
        raise ValueError(f"chunk_id is an integer from 0, not {chunk_id!r:.80}.")
    sides = [Request("shard_op", caller(), mesh)] * 2
    return annotate_function(fn, in_specs, out_specs, sides, Selection(frozenset(), frozenset()), int(chunk_id))
