"""`Operator`: a function with one implementation for a single device and another for many."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.sharding import PartitionSpec

from autopm import compat
from autopm.frontend.builder import Builder
from autopm.frontend.registry import RULES, Equation, rule
from autopm.frontend.rules import families  # noqa: F401
from autopm.frontend.rules.operators import Call, distributed
from autopm.runtime.operators import Implementation, Widths
from autopm.transforms.operators import operator_p
from planner.ir.tensor import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])
Halo = int | Sequence[int] | Mapping[int, int | Sequence[int]]
# This is far more than any stencil needs. Without a limit, a typing error could exhaust the memory.
MAX_HALO = 2**12
_USERS_RULE = "a user's operator"


class Operator:
    """A function that autopm cannot see into, such as a Pallas kernel, together with a way to distribute it.

    `Operator(fn)` is called like `fn`, and outside `parallelize` it only calls `fn`. Positional arguments are
    arrays, and keyword arguments are static. `Operator(primitive)` instead gives a rule to a JAX primitive. Add
    the distributed implementation with one of `def_sharded`, `def_global` and `def_callback`:

        difference = autopm.Operator(lambda x: jnp.roll(x, -1, 0) - x)

        @difference.def_sharded(derive=lambda spec: (spec, spec), halo=(1, 0, 0))
        def _(block, x):
            return x[2:] - x[1:-1]
    """

    def __init__(self, fn: Callable[..., Any] | Primitive) -> None:
        if isinstance(fn, Primitive):
            if fn.name in RULES and RULES[fn.name].how != _USERS_RULE:
                raise ValueError(f"autopm has a rule for {fn.name} already. Wrap a function that uses it instead.")
        elif callable(fn):
            functools.update_wrapper(self, fn, updated=())
        else:
            raise TypeError(f"Operator needs a function or a JAX primitive, not {fn!r:.80}.")
        self._fn = fn
        self._name = fn.name if isinstance(fn, Primitive) else getattr(fn, "__name__", type(fn).__name__)
        self._implementation: Implementation | None = None
        self._derivative: tuple[Callable[..., Any], ...] = ()

    def __repr__(self) -> str:
        return f"<operator {self._name}>"

    def def_sharded(
        self,
        *,
        in_specs: Any = None,
        out_specs: Any = None,
        derive: Callable[[PartitionSpec], Any] | None = None,
        halo: Halo = 0,
        fold: Halo = 0,
        periodic: bool = True,
        uneven: bool = False,
        prolog: Callable[..., Any] | None = None,
        epilog: Callable[..., Any] | None = None,
    ) -> Callable[[Function], Function]:
        """Decorates `fn(block, *arrays)`, which each device runs on its own blocks of the operands.

        Args:
            in_specs, out_specs: A spec for each operand and each result. `None` means that it is not sharded.
            derive: An alternative to those. It maps the first operand's `PartitionSpec` to `(in_specs,
                out_specs)`, or to `None` if the operator cannot work in that layout.
            halo: How many cells to fill in around the first operand: one width, or one for each dimension. A dict
                gives widths for several operands, by position.
            fold: The same for results. The cells around a result's block are added to the cells that they overlap.
            periodic: If false, the halo is zero beyond the ends of the array, and what is folded there is dropped.
            uneven: Whether `fn` can handle blocks that end in padding. If not, such blocks are an error.
            prolog, epilog: Ordinary single-device code, which runs on the operands before `fn` and on the results
                after it.
        """
        options = {"periodic": periodic, "uneven": uneven, "prolog": prolog, "epilog": epilog}
        return self._for_each_block("sharded_operator", in_specs, out_specs, derive, halo, fold, **options)

    def def_callback(
        self,
        *,
        in_specs: Any = None,
        out_specs: Any = None,
        derive: Callable[[PartitionSpec], Any] | None = None,
        halo: Halo = 0,
        fold: Halo = 0,
        periodic: bool = True,
    ) -> Callable[[Function], Function]:
        """Decorates `fn(block, *arrays)`, which runs on the host, once for each block, on NumPy arrays.

        The arguments are those of `def_sharded`. The arrays have no padding, so their shapes may differ.
        """
        options = {"periodic": periodic, "uneven": True}
        return self._for_each_block("host_operator", in_specs, out_specs, derive, halo, fold, **options)

    def def_global(self, *, in_specs: Any = None, out_specs: Any = None) -> Callable[[Function], Function]:
        """Decorates `fn(mesh, *arrays)`, which gets the global sharded arrays, outside any `shard_map`.

        Without specs, each array is sharded as an argument of the same shape would be.
        """
        return self._declaring("global", in_specs=in_specs, out_specs=out_specs)

    def defvjp(self, forward: Callable[..., Any], backward: Callable[..., Any]) -> None:
        """Works like `jax.custom_vjp`. Both rules also get the keyword arguments, and may call operators."""
        self._set_derivative(forward, backward)

    def defjvp(self, jvp: Function) -> Function:
        """Works like `jax.custom_jvp`. The rule also gets the keyword arguments, and may call operators."""
        self._set_derivative(jvp)
        return jvp

    def __call__(self, *args: Any, **static: Any) -> Any:
        if isinstance(self._fn, Primitive):
            return self._fn.bind(*args, **static)
        if not self._derivative:
            return self._bind(args, static)
        rules = [functools.partial(each, **static) for each in self._derivative]
        custom: Any = (jax.custom_vjp if rules[1:] else jax.custom_jvp)(lambda *arrays: self._bind(arrays, static))
        (custom.defvjp if rules[1:] else custom.defjvp)(*rules)
        return custom(*args)

    def _bind(self, args: Sequence[Any], static: dict[str, Any]) -> Any:
        """Calls the single-device function, or under a trace records the call as one primitive."""
        fn = self._fn
        assert not isinstance(fn, Primitive)
        if self._implementation is None or not (
            compat.is_tracing() or any(isinstance(x, jax.core.Tracer) for x in args)
        ):
            return fn(*args, **static)
        for i, arg in enumerate(args):
            try:
                jax.typeof(arg)
            except TypeError:
                raise TypeError(
                    f"Argument {i} of operator {self._name} is a {type(arg).__name__}. Pass each array as a "
                    "positional argument of its own, and anything else by keyword."
                ) from None
        trees: list[Any] = []

        def flat(*arrays: Array) -> list[Array]:
            results, tree = jax.tree.flatten(fn(*arrays, **static))
            trees.append(tree)
            return results

        jaxpr, as_written, tracers = compat.full_trace(flat, *args)
        if any(
            isinstance(x, jax.core.Tracer) for x in (*tracers, *compat.opened(jaxpr)[1], *jax.tree.leaves(static))
        ):
            raise TypeError(
                f"Operator {self._name} gets a traced array by keyword or from the code around it. "
                "Pass it as a positional argument."
            )
        return trees[0].unflatten(
            operator_p.bind(*args, jaxpr=jaxpr, call=Call(self._implementation, static, as_written))
        )

    def _set_derivative(self, *rules: Callable[..., Any]) -> None:
        if isinstance(self._fn, Primitive):
            raise TypeError(f"The primitive {self._name} has JAX's rules for its derivative. Register one there.")
        self._derivative = rules

    def _for_each_block(
        self, kind: str, in_specs: Any, out_specs: Any, derive: Any, halo: Halo, fold: Halo, **options: Any
    ) -> Callable[[Function], Function]:
        if (derive is None) == (in_specs is None and out_specs is None):
            raise ValueError(f"Operator {self._name} needs either in_specs and out_specs, or derive.")
        for name, given in (("derive", derive), *((key, options.get(key)) for key in ("prolog", "epilog"))):
            if given is not None and not callable(given):
                raise TypeError(f"{name} of operator {self._name} is a function, not {given!r:.80}.")
        widths = {"halo": _widths("halo", halo), "fold": _widths("fold", fold)}
        return self._declaring(kind, in_specs=in_specs, out_specs=out_specs, derive=derive, **widths, **options)

    def _declaring(self, kind: str, **options: Any) -> Callable[[Function], Function]:
        def declare(fn: Function) -> Function:
            if not callable(fn):
                raise TypeError(f"The distributed implementation of {self._name} is a function, not {fn!r:.80}.")
            implementation = self._implementation = Implementation(kind, self._name, fn, **options)

            def translate(builder: Builder, equation: Equation) -> Sequence[Tensor] | None:
                return distributed(
                    builder, equation, implementation, equation.params, [False] * len(equation.inputs)
                )

            if isinstance(self._fn, Primitive):
                rule(self._name, how=_USERS_RULE)(translate)
            return fn

        return declare


def _widths(option: str, given: Halo) -> dict[int, Widths]:
    """Validates a `halo` or `fold` option, and returns its non-zero widths by the position of the array."""

    def number(value: Any) -> int:
        if not 0 <= operator.index(value) <= MAX_HALO:
            raise TypeError
        return operator.index(value)

    try:
        pairs = given.items() if isinstance(given, Mapping) else [(0, given)]
        found = {
            number(i): tuple(map(number, own)) if isinstance(own, Sequence) else number(own) for i, own in pairs
        }
    except TypeError:
        raise ValueError(
            f"{option} is a number of cells from 0 to {MAX_HALO:,}, one for each dimension, or a dict of these "
            f"by position, not {given!r:.80}."
        ) from None
    return {i: own for i, own in found.items() if own != 0}
