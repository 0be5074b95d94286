"""Annotations are identities in the trace. Only `parallelize` reads them, and checks them against its mesh."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import jax
import numpy as np

from autopm import compat
from autopm.driver.calls import Selection
from autopm.frontend.annotating import Request, annotate_p
from autopm.frontend.chunk_ids import in_chunk
from autopm.frontend.specs import caller
from autopm.transforms import prefixes
from autopm.transforms.prefixes import Share

Tree = TypeVar("Tree")


def shard_tensor(x: Tree, spec: Any, *, mesh: Any = None) -> Tree:
    """Returns `x`, which under `parallelize` then has the layout `spec`, as has its gradient.

    Args:
        x: An array, or a pytree of arrays for which `spec` is a prefix.
        spec: A dims-mapping such as `[0, 1, -1]`, axis names such as `["x", "y", None]`, a
            `PartitionSpec`, or `None` to leave the layout to the planner.
        mesh: The mesh that the spec was written for. It is an error to run on another.
    """
    return _annotated(x, prefixes.deal(spec, x, "x"), Request("shard_tensor", caller(), mesh))


def shard_op(
    fn: Callable[..., Any], in_specs: Any = None, out_specs: Any = None, chunk_id: int = 0, *, mesh: Any = None
) -> Callable[..., Any]:
    """Returns `fn` with its arguments and results annotated.

    Args:
        in_specs: A spec or `None` for each argument, keyword arguments included, in the order of
            `fn`'s parameters; or a dict of them by parameter name; or one spec for all arrays.
        out_specs: A pytree prefix of the results.
        chunk_id: A number that the plan shows on every op of `fn`.
        mesh: The mesh that the specs were written for. It is an error to run on another.
    """
    if not callable(fn):
        raise TypeError(f"shard_op needs a function first, not {fn!r:.80}. For an array, use shard_tensor.")
    if isinstance(chunk_id, bool) or not isinstance(chunk_id, int | np.integer) or chunk_id < 0:
        raise ValueError(f"chunk_id is an integer from 0, not {chunk_id!r:.80}.")
    sides = [Request("shard_op", caller(), mesh)] * 2
    return _wrapped(fn, in_specs, out_specs, sides, Selection(frozenset(), frozenset()), int(chunk_id))


def with_specs(fn: Callable[..., Any], in_specs: Any, out_specs: Any, static: Selection) -> Callable[..., Any]:
    """The annotations of `parallelize` itself. As with `jit`, static arguments have no spec."""
    if in_specs is None and out_specs is None:
        return fn
    return _wrapped(
        fn, in_specs, out_specs, (Request("in_specs", caller()), Request("out_specs", caller())), static, 0
    )


def _wrapped(
    fn: Callable[..., Any], in_specs: Any, out_specs: Any, sides: Sequence[Request], static: Selection, chunk: int
) -> Callable[..., Any]:
    @functools.wraps(fn, updated=())
    def annotated(*args: Any, **kwargs: Any) -> Any:
        given: dict[Any, Any] = dict([*enumerate(args), *kwargs.items()])
        dynamic = {key: value for key, value in given.items() if not static.has(key, len(args))}
        with in_chunk(chunk):
            shares = prefixes.deal_arguments(in_specs, dynamic, fn)
            given.update(zip(dynamic, _annotated(list(dynamic.values()), shares, sides[0])))
            results = fn(*(given[i] for i in range(len(args))), **{key: given[key] for key in kwargs})
            return _annotated(results, prefixes.deal_results(out_specs, results), sides[1])

    return annotated


def _annotated(value: Tree, shares: Iterable[Share], like: Request) -> Tree:
    if not compat.is_tracing():  # even an identity would convert a NumPy array
        return value
    leaves, tree = jax.tree.flatten(value)
    marked = list(leaves)
    for i, (spec, label, fault) in enumerate(shares):
        request = replace(like, spec=copy.copy(spec) if isinstance(spec, list) else spec, label=label, fault=fault)
        # A mere error rides on traced data, so that it lasts as long as that does; static values stay static.
        if i < len(leaves) and (isinstance(leaves[i], jax.core.Tracer) or (spec is not None and not fault)):
            if spec is not None or fault or like.mesh is not None:
                marked[i] = annotate_p.bind(leaves[i], request=request, batched=())
        elif fault:
            annotate_p.bind(np.int32(0), request=request, batched=())
    return value if all(new is old for new, old in zip(marked, leaves)) else jax.tree.unflatten(tree, marked)
