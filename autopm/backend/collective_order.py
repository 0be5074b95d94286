"""Makes all CPU devices run a program's collectives in the same order.

XLA's CPU runtime starts collectives in a fixed order, but it takes a loop or a conditional as started at once, and
goes on to whatever does not depend on it. The collectives inside may then be overtaken, on some devices only.
They are matched with the wrong partners, and the program hangs or corrupts its memory.

Only a data dependency prevents that. So the traced program is searched for pairs of equations that communicate, of
which at least one is control flow and neither needs the other. The later one is made to wait for the earlier one.

XLA must not form new pairs afterwards. It inlines every `jit`, so the helpers that communicate are inlined before
this search, with `inline=INLINED`. It also lifts out of a loop whatever does not change in it, so each collective
in a loop is made to depend on the iteration.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core
from jax.interpreters import mlir

from autopm import compat
from autopm.backend.dependencies import Dependencies, masks_of, union
from autopm.runtime.blocks import is_key

COLLECTIVES = frozenset(
    ("psum", "psum_invariant", "pmax", "pmin", "ppermute", "all_to_all", "all_gather", "reduce_scatter")
)
# Waiting for an array of up to this many elements, or through one, costs next to nothing.
SMALL = 64
# The set that has only the start of a loop's iteration.
ITERATION = 1


def in_one_order(fn: Callable[..., Any], *args: Any) -> Any:
    """Calls `fn` inside a `shard_map`, with the dependencies added that its collectives lack."""
    jaxpr, results = jax.make_jaxpr(jax.jit(fn), return_shape=True)(*args)
    ordered = _Ordering().rewritten(jaxpr) or jaxpr
    return jax.tree.unflatten(jax.tree.structure(results), compat.evaluate(ordered, *jax.tree.leaves(args)))


class _Ordering:
    """Rewrites a jaxpr and those inside it. One that is shared is rewritten once, and stays shared."""

    def __init__(self) -> None:
        self._done: dict[tuple[compat.Jaxpr, int | None], compat.Jaxpr | None] = {}
        self._dependencies = Dependencies()

    def rewritten(self, jaxpr: compat.Jaxpr, constants: int | None = None) -> compat.Jaxpr | None:
        """Returns `None` if the jaxpr has no collectives. For a loop's body, `constants` counts those inputs."""
        if (jaxpr, constants) not in self._done:
            inner, _ = compat.opened(jaxpr)
            communicating = list(map(self._communicating, inner.eqns))
            changing = [] if constants is None else inner.invars[constants:]
            equations = (
                _chained(inner, communicating, changing, self._dependencies) if any(communicating) else None
            )
            self._done[jaxpr, constants] = None if equations is None else compat.with_equations(jaxpr, equations)
        return self._done[jaxpr, constants]

    def _communicating(self, equation: compat.Equation) -> compat.Equation | None:
        """Returns the equation with its bodies rewritten, or `None` if it does not communicate."""
        if equation.primitive.name in COLLECTIVES:
            return equation
        changed: dict[str, Any] = {}
        for name, value in equation.params.items():
            bodies = value if isinstance(value, tuple) else (value,)
            if bodies and isinstance(bodies[0], core.Jaxpr | core.ClosedJaxpr):
                new = [self.rewritten(body, _constants_of(equation, name)) for body in bodies]
                if any(new):
                    changed[name] = tuple(x or old for x, old in zip(new, bodies)) if bodies is value else new[0]
        return equation.replace(params=equation.params | changed) if changed else None


def _stays_whole(equation: compat.Equation) -> bool:
    """Whether the equation is control flow that XLA runs as one step. A scan of one iteration is inlined."""
    return equation.primitive.name in ("while", "cond") or equation.params.get("length", 1) > 1


def _constants_of(equation: compat.Equation, body: str) -> int | None:
    """How many inputs of the body of this name are the same in each iteration. `None` if it is no loop's."""
    if equation.primitive.name == "scan":
        # What an inlined scan waits for reaches its collectives only if they depend on one of its inputs.
        return compat.scan_arity(equation.params)[0] if _stays_whole(equation) else 0
    return equation.params[body.replace("jaxpr", "nconsts")] if equation.primitive.name == "while" else None


def _chained(
    jaxpr: compat.Jaxpr,
    communicating: Sequence[compat.Equation | None],
    changing: Sequence[core.Var],
    dependencies: Dependencies,
) -> list[compat.Equation]:
    """The jaxpr's equations, with the dependencies that they lack.

    An *event* is the end of an equation that communicates. Event 0 is the start of an iteration, which the
    `changing` inputs follow. A set of events is held as the bits of an integer.
    """
    live, equations = _live_variables(jaxpr), []
    starts = sorted((x for x in changing if x in live and _can_be_read(x)), key=_size)[:1]
    # For each event, the variables that show that it has happened, and all the events that those imply.
    events = [(starts, ITERATION)]
    ancestors, awaited_by_all = dict.fromkeys(changing, ITERATION), ITERATION
    for equation, rewritten in zip(jaxpr.eqns, communicating):
        name, given = equation.primitive.name, masks_of(equation.invars, ancestors)
        results = [x for x in equation.outvars if x in live and _can_be_read(x)] if rewritten else []
        if not results:
            # XLA removes a barrier before it runs anything, but only after it has lifted code out of loops.
            changes = union(given) & ITERATION if name == "optimization_barrier" else 0
            masks = dependencies.of_results(equation, given)
            ancestors.update((x, mask | changes) for x, mask in zip(equation.outvars, masks))
            equations.append(rewritten or equation)
            continue
        needs = dict(zip(equation.outvars, dependencies.of_results(equation, [1 << i for i in range(len(given))])))
        used = [i for i in range(len(given)) if any(needs[x] >> i & 1 for x in results)]
        own, awaited = union(given[i] for i in used), list[core.Var]()
        this_event, has_bodies = 2 ** len(events), name not in COLLECTIVES
        delayed = _delayed_operands(equation, used)
        missing = this_event - 1 if has_bodies else awaited_by_all
        is_cheap = _are_small(equation.invars[i] for i in delayed)
        own = 0 if name == "scan" and not _stays_whole(equation) else own
        while missing:
            variables, implied = events[latest := missing.bit_length() - 1]
            # XLA may yet simplify a dependency away, so one that costs next to nothing is added in any case.
            if not own >> latest & 1 or (is_cheap and _are_small(variables)):
                awaited += variables
            own, missing = own | implied, missing & ~implied
        equations += _waiting(rewritten, delayed, awaited)
        own, awaited_by_all = own | this_event, awaited_by_all | this_event * has_bodies
        events.append((_smallest(results) if _stays_whole(equation) else results, own))
        ancestors.update(dict.fromkeys(equation.outvars, own))
    return equations


def _variables(atoms: Sequence[Any]) -> list[core.Var]:
    return [x for x in atoms if not isinstance(x, core.Literal)]


def _size(atom: Any) -> int:
    return atom.aval.size


def _are_small(atoms: Iterable[Any]) -> bool:
    return all(_size(x) <= SMALL for x in atoms)


def _smallest(atoms: Sequence[Any]) -> list[Any]:
    """All the small ones, since XLA may find that one is constant or unused. If there is none, the least large."""
    return [x for x in atoms if _size(x) <= SMALL] or sorted(atoms, key=_size)[:1]


def _can_be_read(atom: Any) -> bool:
    """Whether the value is an array on the device that has a first element."""
    aval = atom.aval
    return (
        isinstance(aval, jax.core.ShapedArray) and aval.memory_space == jax.memory.Space.Device and aval.size > 0
    )


def _live_variables(jaxpr: compat.Jaxpr) -> set[core.Var]:
    """Waiting for any other variable would keep dead code alive."""
    live = set(_variables(jaxpr.outvars))
    for equation in reversed(jaxpr.eqns):
        if compat.has_effects(equation.effects) or not live.isdisjoint(equation.outvars):
            live.update(_variables(equation.invars))
    return live


def _delayed_operands(equation: compat.Equation, used: Sequence[int]) -> list[int]:
    """Chooses among the positions of the `used` operands those through which the equation would wait.

    Control flow starts only when it has all its operands, so a few are enough.
    """
    operands = [
        x for i, x in enumerate(equation.invars) if i in used and _can_be_read(x) and not is_key(x.aval.dtype)
    ]
    chosen = set(map(id, _smallest(operands) if _stays_whole(equation) else operands))
    return [i for i in used if id(equation.invars[i]) in chosen]


def _waiting(
    equation: compat.Equation, positions: Sequence[int], awaited: Sequence[core.Var]
) -> list[compat.Equation]:
    """Equations that do the same, but hold back the operands at these positions until the `awaited` are known."""
    if not awaited or not positions:
        return [equation]
    operands = list(equation.invars)
    early, late = [operands[i] for i in positions], [core.Var(operands[i].aval) for i in positions]
    for position, variable in zip(positions, late):
        operands[position] = variable
    wait = equation.replace(
        primitive=_after_p,
        invars=[*early, *awaited],
        outvars=late,
        params={"count": len(late)},
        effects=frozenset(),
    )
    return [wait, equation.replace(invars=operands)]


def _after(*arrays: Array, count: int) -> list[Array]:
    """Returns the first `count` arrays unchanged, by a choice that XLA cannot make without the others."""
    awaited = (jax.random.key_data(x) if is_key(x.dtype) else x for x in arrays[count:])
    flag = functools.reduce(operator.or_, (x[(0,) * x.ndim] != 0 for x in awaited))
    is_true = lax.optimization_barrier(flag) | ~flag
    return [lax.select(is_true, x, jnp.full_like(x, flag)) for x in arrays[:count]]


def _lower(context: Any, *operands: Any, count: int) -> Sequence[Any]:
    with compat.keeping(aval.dtype for aval in context.avals_in):
        return mlir.lower_fun(_after)(context, *operands, count=count)


_after_p = core.Primitive("autopm_after")
_after_p.multiple_results = True
_after_p.def_abstract_eval(lambda *types, count: types[:count])
mlir.register_lowering(_after_p, _lower)
