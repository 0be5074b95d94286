"""Rules for callbacks and prints. Each runs once in the whole job, on whole arrays, on the first device's host."""

from __future__ import annotations

import inspect
import math
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
from jax.extend import core

from autopm import compat
from autopm.frontend.builder import Builder
from autopm.frontend.importer import DELICATE
from autopm.frontend.registry import Equation, rule
from autopm.frontend.sources import best_source
from planner.comm.exchanges import Streamed
from planner.ir import ops
from planner.ir.dims import Pinned
from planner.ir.findings import Finding
from planner.ir.tensor import Source, Tensor, Type
from planner.sharding.layout import Layout

CALLBACKS = ("pure_callback", "io_callback", "debug_callback", "debug_print")
DELICATE.update(CALLBACKS)
# For each forward jaxpr, the ids of its effects.
_forward_effects: weakref.WeakKeyDictionary[Any, set[Hashable]] = weakref.WeakKeyDictionary()


@rule(*CALLBACKS, how="called once, on whole arrays; large ones are copied to and from the host block by block")
def callback(builder: Builder, equation: Equation) -> Sequence[Tensor]:
    """Adds one op that calls the host, and one more to fetch each large result, so that it can have any layout.

    The fetches read a scalar result of the call, the ticket, which makes them run after it.
    """
    if already_ran(builder, equation):
        return unrepeatable(builder, equation)
    mesh, is_small = builder.settings.mesh, builder.scale.is_small
    sent = [tensor for tensor in equation.inputs if not is_small(tensor.size)]
    direct = [i for i, result in enumerate(equation.results) if is_small(math.prod(result.shape))]
    returned = [Type((), np.dtype(np.int32)), *(equation.results[i] for i in direct)]
    # Equinox and diffrax raise errors from a pure callback in a branch, which costs nothing in a successful run.
    is_guard = not equation.effectful and any(scope.is_branch for scope in builder.scopes)
    if not equation.effectful and not is_guard:
        _warn_if_large(builder, equation)

    after = preceding_effect(builder) if equation.effectful else []
    layouts = Pinned(
        (*(Layout(mesh, t.shape) if is_small(t.size) else None for t in equation.inputs), *(None for _ in after)),
        tuple(Layout(mesh, result.shape) for result in returned),
        Streamed(sum(tensor.nbytes for tensor in sent), len(sent)) if sent and not is_guard else None,
    )
    note = "whole operands on one host" + ", if this branch is taken" * is_guard if sent else ""
    call = ops.Callback(_function(equation), len(equation.inputs), equation.results, tuple(direct), layouts)
    ticket, *small = builder.add(
        call.but(effectful=equation.effectful, note=note), [*equation.inputs, *after], returned
    )
    results = dict(zip(direct, small))
    for i, result in enumerate(equation.results):
        if i not in results:
            (results[i],) = builder.add(ops.FromHost(i, is_guard), [ticket], [result])
    return [results[i] for i in range(len(results))]


def _function(equation: Equation) -> Callable[..., Sequence[Any]]:
    return equation.params.get("callback") or compat.printer(equation.params)


def _warn_if_large(builder: Builder, equation: Equation) -> None:
    arrays = [*equation.inputs, *(Tensor(*result) for result in equation.results)]
    large = [tensor for tensor in arrays if builder.scale.is_large(tensor.size)]
    if large and builder.settings.mesh.size > 1:
        total = sum(tensor.nbytes for tensor in large)
        message = f"pure_callback holds {large[0]} whole on one host, {total:,} bytes in all."
        remedy = "If it can work block by block, make it an autopm.Operator with def_callback."
        builder.findings.append(Finding("warning", "host-callback", builder.source, message, remedy))


def preceding_effect(builder: Builder) -> list[Tensor]:
    """A list with the smallest result of the latest op that has an effect, or an empty list.

    The next op with an effect takes it as an extra input, which keeps the planner from reordering the two.
    """
    earlier = (op for scope in reversed(builder.scopes) for op in reversed(scope.ops))
    last = next((op for op in earlier if op.effectful and op.outputs), None)
    return [min(last.outputs, key=lambda tensor: tensor.size)] if last else []


def already_ran(builder: Builder, equation: Equation) -> bool:
    """Whether this effect already happened in the forward pass, which a derivative's program is recomputing."""
    if builder.repeats is None or not equation.effectful:
        return False
    if builder.repeats not in _forward_effects:
        _forward_effects[builder.repeats] = set(_effect_ids_in(builder.repeats, Source()))
    name, params = equation.primitive.name, equation.params
    ids = _effect_id(name, params, builder.source), _signature(name, params)
    return not _forward_effects[builder.repeats].isdisjoint((effect_id, builder.is_backward) for effect_id in ids)


def _effect_id(name: str, params: dict[str, Any], source: Source) -> Hashable:
    """Identifies an effect across traces: by its callback object, or else by its source line and signature."""
    return id(params["callback"]) if "callback" in params else (source, _signature(name, params))


def _signature(name: str, params: dict[str, Any]) -> Hashable:
    """What stays the same when a custom rule traces a function again: the format, or the callback's code."""
    if "identity" in params:
        return name, params["identity"]
    fn: Any = params.get("callback")
    if inspect.isfunction(fn):
        fn = inspect.getclosurevars(fn).nonlocals.get("callback", fn)
    fn = getattr(fn, "callback_func", fn)
    fn = getattr(fn, "func", fn)
    return name, params.get("fmt"), repr(params.get("static_args")), getattr(fn, "__code__", id(fn))


def _effect_ids_in(
    jaxpr: compat.Jaxpr, enclosing: Source, is_custom: bool = False, in_backward: bool = False
) -> Iterator[Hashable]:
    """Yields `(id, whether it is in a backward pass)` for each effect in `jaxpr` and the jaxprs inside it.

    The pass is part of the key because a backward rule may use the same callback as the forward pass.
    """
    for each in compat.opened(jaxpr)[0].eqns:
        if each.effects:
            name, source = each.primitive.name, best_source(compat.frames(each), enclosing)
            is_backward = in_backward or compat.is_transposed(each)
            yield (
                _signature(name, each.params) if is_custom else _effect_id(name, each.params, source),
                is_backward,
            )
            nested = [each.params["variant"].root.traced.jaxpr] if "variant" in each.params else []
            for body in (*core.jaxprs_in_params(each.params), *nested):
                has_rule = is_custom or name in ("custom_jvp_call", "custom_vjp_call")
                yield from _effect_ids_in(body, source, has_rule, is_backward)


def unrepeatable(builder: Builder, equation: Equation) -> Sequence[Tensor]:
    """Adds a placeholder for an effect that must not happen again. It is removed unless its results are used."""
    return builder.add(ops.Unrepeatable(), [], equation.results) if equation.results else []
