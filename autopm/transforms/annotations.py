"""Adds sharding annotations to a trace: on a pytree, or on the arguments and results of a function."""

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
from autopm.pytrees import prefixes
from autopm.pytrees.prefixes import LeafSpec

Tree = TypeVar("Tree")


def with_specs(fn: Callable[..., Any], in_specs: Any, out_specs: Any, static: Selection) -> Callable[..., Any]:
    """Applies the `in_specs` and `out_specs` of `parallelize`. As with `jit`, static arguments have no spec."""
    if in_specs is None and out_specs is None:
        return fn
    return annotate_function(
        fn, in_specs, out_specs, (Request("in_specs", caller()), Request("out_specs", caller())), static, 0
    )


def annotate_function(
    fn: Callable[..., Any], in_specs: Any, out_specs: Any, sides: Sequence[Request], static: Selection, chunk: int
) -> Callable[..., Any]:
    """Returns `fn` with annotated arguments and results. `sides` has the request to copy for each of the two."""

    @functools.wraps(fn, updated=())
    def annotated(*args: Any, **kwargs: Any) -> Any:
        given: dict[Any, Any] = dict([*enumerate(args), *kwargs.items()])
        dynamic = {key: value for key, value in given.items() if not static.has(key, len(args))}
        with in_chunk(chunk):
            leaf_specs = prefixes.match_arguments(in_specs, dynamic, fn)
            given.update(zip(dynamic, annotate(list(dynamic.values()), leaf_specs, sides[0])))
            results = fn(*(given[i] for i in range(len(args))), **{key: given[key] for key in kwargs})
            return annotate(results, prefixes.match_results(out_specs, results), sides[1])

    return annotated


def annotate(value: Tree, leaf_specs: Iterable[LeafSpec], like: Request) -> Tree:
    """Annotates each leaf of `value` with a copy of the request `like` that has the leaf's own spec."""
    # Outside a trace, even an identity op would convert a NumPy array to a JAX array.
    if not compat.is_tracing():
        return value
    leaves, tree = jax.tree.flatten(value)
    marked = list(leaves)
    for i, (spec, label, fault) in enumerate(leaf_specs):
        request = replace(like, spec=copy.copy(spec) if isinstance(spec, list) else spec, label=label, fault=fault)
        # A request that only reports an error is attached to the leaf if that is traced, so that the error stays
        # in the jaxpr as long as the data does. Binding it to a static leaf would turn that into a tracer.
        if i < len(leaves) and (isinstance(leaves[i], jax.core.Tracer) or (spec is not None and not fault)):
            if spec is not None or fault or like.mesh is not None:
                marked[i] = annotate_p.bind(leaves[i], request=request, batched=())
        elif fault:
            annotate_p.bind(np.int32(0), request=request, batched=())
    return value if all(new is old for new, old in zip(marked, leaves)) else jax.tree.unflatten(tree, marked)
