"""Everything that differs between JAX versions, and every use of JAX's private modules."""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax._src import api_util as _api_util
from jax._src import callback as _callback
from jax._src import checkify as _checkify
from jax._src import config as _config
from jax._src import core as _core
from jax._src import debugging as _debugging
from jax._src import dispatch as _dispatch
from jax._src import distributed as _distributed
from jax._src import effects as _effects
from jax._src import lib as _lib
from jax._src import mesh as _mesh
from jax._src import util as _util
from jax._src import xla_bridge as _bridge
from jax._src.interpreters import mlir as _mlir
from jax._src.interpreters import partial_eval as _partial_eval
from jax._src.interpreters import pxla as _pxla
from jax._src.lax import lax as _lax
from jax._src.lib import xla_client as _xla_client
from jax.extend import core
from jax.interpreters import ad, batching, mlir

VERSION = jax.__version_info__
# About 200 programs with collectives in flight exhaust the CPU client's threads, which then wait for each other.
CPU_QUEUE_CAN_DEADLOCK = VERSION < (0, 12, 1)
# The value of `jit`'s `inline` that leaves no call in the jaxpr. Where JAX has `Inline`, true means a later stage.
INLINED: Any = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True
# Whether XLA turns `x * a * b` into `x * (a * b)` for constants, which rounds differently.
MERGES_CONSTANTS = VERSION < (0, 12, 0)
# Whether an FFT on a CPU gets only one core once the program has shared any loop between threads.
THREADED_LOOPS_SERIALISE_FFTS = VERSION < (0, 11, 1)

_WIDE = frozenset(map(np.dtype, ("int64", "uint64", "float64", "complex128")))

_LOWER_FUN = mlir.lower_fun(print).__code__

# A closed jaxpr: `ClosedJaxpr` before 0.11.2, `Jaxpr` since.
Jaxpr = Any
Equation = Any


class Trace(NamedTuple):
    """A traced function.

    Attributes:
        expanded: Its closed jaxpr, with high-level primitives expanded.
        as_written: Its closed jaxpr before that. Transformations need this one, because the expansion of a
            primitive may have no derivative.
        tracers: The tracers that the function closes over, which become the first arguments of both jaxprs.
    """

    expanded: Jaxpr
    as_written: Jaxpr
    tracers: list[Any]


def trace(fn: Callable[..., Any], *types: Any) -> Jaxpr:
    """Returns the jaxpr of a function of flat arguments, with high-level primitives expanded."""
    return full_trace(fn, *types).expanded


def full_trace(fn: Callable[..., Any], *types: Any) -> Trace:
    traced: Any = jax.jit(fn).trace(*types)
    return Trace(_without_references(traced.lojax.jaxpr), traced.jaxpr, list(traced._consts))


def _without_references(jaxpr: Jaxpr) -> Jaxpr:
    """Turns local `Ref`s into ordinary values, as `jit` does when it lowers."""
    if _core.internal_mutable_array_effect not in jaxpr.effects:
        return jaxpr
    return _pxla._discharge_internal_refs(jaxpr)


def pose_as(flat: Callable[..., Any], fn: Callable[..., Any], arguments: Sequence[str]) -> None:
    """Makes JAX's errors about tracers in `flat` name the user's function `fn` and its `arguments`."""
    place = _api_util.fun_sourceinfo(fn)
    flat.__fun_debug_info__ = _core.DebugInfo("parallelize", place, tuple(arguments), _core.initial_result_paths)  # type: ignore[attr-defined]


def clear_with_jax(cache: Any) -> None:
    """Makes `jax.clear_caches()` call `cache.cache_clear()`, for as long as the cache exists."""
    _util.register_cache(cache, "autopm")


# For each primitive, how many `wrapped_transpose` blocks are open, on any thread.
_wrappers = Counter[core.Primitive]()
_wrapping = threading.Lock()


@contextlib.contextmanager
def wrapped_transpose(primitive: core.Primitive, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Replaces the primitive's transpose rule by `wrapper(original_rule, *args, **params)` inside a block."""
    rules = ad.primitive_transposes
    with _wrapping:
        if not _wrappers[primitive]:
            rules[primitive] = functools.partial(wrapper, rules[primitive])
        _wrappers[primitive] += 1
        original = rules[primitive].args[0]  # type: ignore[attr-defined]
    try:
        yield
    finally:
        with _wrapping:
            _wrappers[primitive] -= 1
            if not _wrappers[primitive]:
                rules[primitive] = original


def written_in_jax(primitive: core.Primitive) -> Callable[..., Any] | None:
    """Returns the function that implements a primitive, if its lowering was registered with `mlir.lower_fun`."""
    rule = getattr(_mlir._lowerings.get(primitive), "rule", None)
    if getattr(rule, "__code__", None) is not _LOWER_FUN:
        return None
    return inspect.getclosurevars(rule).nonlocals["fun"]  # type: ignore[arg-type]


def expanded(jaxpr: Jaxpr) -> Jaxpr:
    """Expands the high-level primitives that `trace` misses in some nested jaxprs, such as a linear solver's."""
    return _partial_eval.lower_jaxpr2(jaxpr) if opened(jaxpr)[0].is_high else jaxpr


def opened(jaxpr: Jaxpr) -> tuple[Jaxpr, Sequence[Any]]:
    """Returns the open jaxpr and the constants of a jaxpr, whether or not it is closed."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def with_equations(jaxpr: Jaxpr, equations: Sequence[Equation]) -> Jaxpr:
    """Returns a jaxpr of the same kind, closed or open, with other equations."""
    inner, _ = opened(jaxpr)
    return inner.replace(eqns=equations) if inner is jaxpr else jaxpr.replace(jaxpr=inner.replace(eqns=equations))


def evaluate(jaxpr: Jaxpr, *args: Any) -> list[Any]:
    return jax.core.eval_jaxpr(*opened(jaxpr), *args)


def used_arguments(jaxpr: Jaxpr) -> list[bool]:
    """Returns, for each argument of a jaxpr, whether one of its results or effects depends on it."""
    return _partial_eval.dce_jaxpr(opened(jaxpr)[0], True)[1]


def bind(primitive: core.Primitive, params: Mapping[str, Any], *args: Any) -> list[Any]:
    results = primitive.bind(*args, **primitive.get_bind_params(params))
    return list(results) if primitive.multiple_results else [results]


def scan_arity(params: dict[str, Any]) -> tuple[int, int]:
    """Returns the number of constants and the number of carries of a scan."""
    if "ft_in" not in params:
        return params["num_consts"], params["num_carry"]
    consts, carries, _ = params["ft_in"].unpack()
    return len(consts), len(carries)


def frames(equation: Equation) -> Iterator[tuple[str, Callable[[], int]]]:
    """Yields the stack frames that created an equation, innermost first.

    Each is a file and a function that gets the line.
    """
    if (traceback := equation.source_info.traceback) is not None:
        for code, offset in zip(*traceback.raw_frames()):
            yield code.co_filename, lambda code=code, offset=offset: traceback.code_addr2line(code, offset)  # type: ignore[misc]


def is_transposed(equation: Equation) -> bool:
    """Returns whether the equation was created by a backward pass."""
    names = equation.source_info.name_stack.stack
    return any(type(each).__name__ == "Transform" and each.name == "transpose" for each in names)


def is_partitionable(equation: Equation) -> bool:
    """Returns the value that `jax.threefry_partitionable` had where the equation was traced."""
    with equation.ctx.manager:
        return _config.threefry_partitionable.value


def tracing_context() -> Hashable:
    """Returns the settings that affect what a function traces to, such as x64."""
    return _config.trace_context()


def with_weak_type(array: jax.Array, weak: bool) -> jax.Array:
    if jax.typeof(array).weak_type == weak:
        return array
    return _lax._convert_element_type(array, array.dtype, weak_type=weak)


def ambient_mesh() -> jax.sharding.Mesh | None:
    """Returns the mesh of `jax.set_mesh`, if any. The public getter cannot be used inside `jit`."""
    mesh = _mesh.get_concrete_mesh()
    return None if mesh is None or mesh.empty else mesh


@contextlib.contextmanager
def mesh_context(abstract: jax.sharding.AbstractMesh | None = None) -> Iterator[None]:
    """Replaces the caller's ambient mesh by `abstract`, or by none, whatever its size and axis types."""
    module: Any = _mesh if hasattr(_mesh, "device_context") else _config
    states = (module.abstract_mesh_context_manager, module.device_context)
    values = (abstract or _mesh.empty_abstract_mesh, _mesh.empty_concrete_mesh)
    before = [state.swap_local(value) for state, value in zip(states, values)]
    try:
        yield
    finally:
        for state, value in zip(states, before):
            state.set_local(value)


def jaxdecomp_reference(primitive: str) -> Callable[..., jax.Array]:
    """Returns the single-device function that one of jaxDecomp's primitives computes."""
    from jaxdecomp._src.jax import fft, transpose

    return getattr(fft if primitive == "spmd_fft" else transpose, primitive)


def is_tracing() -> bool:
    return not _core.trace_state_clean()


def unordered_effects(effects: Any) -> set[Any]:
    """Returns effects that keep a call from being removed as dead code, if it has any effects.

    They are unordered because a `jit` over several devices refuses ordered effects.
    """
    return {_debugging.debug_effect} if has_effects(effects) else set()


def has_effects(effects: Any) -> bool:
    """Returns whether there are real side effects. JAX also counts the use of a named axis as an effect."""
    return any(not isinstance(each, _core.NamedAxisEffect) for each in effects)


def are_ordered(effects: Any) -> bool:
    """Returns whether a callback or print among these effects has `ordered=True`."""
    return any(map(_effects.ordered_effects.contains, effects))


def named_axes(effects: Any) -> set[Hashable]:
    return {each.name for each in effects if isinstance(each, _core.NamedAxisEffect)}


def register_checking(primitive: core.Primitive, rule: Callable[..., Any]) -> None:
    """Registers a primitive's rule for `checkify`.

    `rule(categories, *operands, **params)` returns an error and the results, as a checkified function does.
    """

    def check(*args: Any, **params: Any) -> tuple[Any, Any]:
        start = 2 + next(i for i, arg in enumerate(args) if isinstance(arg, _checkify.Error))
        error, results = rule(*args[start - 1 :], **params)
        leaves, tree = jax.tree.flatten(error)
        merge = _checkify.error_checks[_checkify.check_p]
        return merge(*args[:start], *leaves, err_tree=tree, debug=False)[0], results

    _checkify.error_checks[primitive] = check


def program_being_lowered() -> Jaxpr | None:
    """Returns the jaxpr of the whole `jit` from whose lowering this is called, or `None` if there is none.

    JAX shows a lowering rule only its own equation, so this looks for the caller that has the rest.
    """
    frame = inspect.currentframe()
    while frame and frame.f_code is not _mlir.lower_jaxpr_to_module.__code__:
        frame = frame.f_back
    return frame and frame.f_locals["jaxpr"]


def is_export(context: Any) -> bool:
    """Returns whether a lowering is for `jax.export`."""
    return context.module_context.lowering_parameters.for_export


def register_batching(
    primitive: core.Primitive, rule: Callable[..., Any], uses: Callable[..., bool] | None = None
) -> None:
    """Registers `rule(operands, dims, **params)` for `vmap`. It is called only if some operand is batched.

    If `uses` is given, the rule is also called when `uses(axis_name, **params)` is true, and it always gets the
    keyword `axis`.
    """

    def batcher(axis: Any, operands: Sequence[Any], dims: Sequence[int | None], **params: Any) -> Any:
        if any(dim is not None for dim in dims) or (uses and uses(axis.name, **params)):
            return rule(operands, dims, **params, **({"axis": axis} if uses else {}))
        results = primitive.bind(*operands, **params)
        return results, [None] * len(results) if primitive.multiple_results else None

    batching.fancy_primitive_batchers[primitive] = batcher


def job_store() -> Any:
    """Returns the key-value store of `jax.distributed`'s coordinator, or `None` outside a multi-process job."""
    return _distributed.global_state.client


def lowers_with_devices(primitive: core.Primitive) -> None:
    """Makes the devices known while the primitive is lowered, which `custom_partitioning` inside it requires."""
    _dispatch.prim_requires_devices_during_lowering.add(primitive)


def gamma_of_key(key: Any, alpha: jax.Array, log_space: bool) -> jax.Array:
    """Draws one sample as `random_gamma` does, after it has split its key into one for each element."""
    from jax._src.random import core as samplers

    return samplers._gamma_one(key, alpha, log_space)


def poisson_loops(keys: Any, rates: jax.Array, dtype: Any) -> jax.Array:
    """Runs the implementation of `random_poisson`, which has been a primitive since JAX 0.12.1."""
    from jax._src.random import core as samplers

    return samplers._poisson_impl_local(keys, rates, dtype=dtype)


def without_call_stacks(wanted: bool) -> contextlib.AbstractContextManager[Any]:
    """Leaves Python call stacks out of what is lowered, if `wanted`.

    They are part of an executable's identity, and processes whose executables differ wait for each other for ever.
    """
    return _config.traceback_in_locations_limit(0) if wanted else contextlib.nullcontext()


def numpy_callback_primitive(name: str) -> core.Primitive:
    """Returns a primitive like `io_callback`, whose `fn` gets NumPy views that are valid only until it returns."""

    def lower(context: Any, *operands: Any, fn: Callable[..., Any], types: Any) -> Any:
        sharding = _callback._callback_op_sharding(context.module_context.axis_context, None, context.avals_out)
        options: dict[str, Any] = {"has_side_effect": True, "returns_token": False, "sharding": sharding}
        avals = context.avals_in, context.avals_out
        return _callback.emit_python_callback(context, fn, None, list(operands), *avals, **options)[0]

    primitive = core.Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(functools.partial(_dispatch.apply_primitive, primitive))
    primitive.def_effectful_abstract_eval(
        lambda *_, fn, types: ([_core.ShapedArray(t.shape, t.dtype) for t in types], {_callback._IOEffect})
    )
    mlir.register_lowering(primitive, lower, cacheable=False)
    return primitive


def ordered_effect(name: str) -> Any:
    """Returns a new effect that keeps program order, as that of `io_callback` does, but is allowed in `remat`."""
    kind = type(name, (_effects.Effect,), {"__str__": lambda _: name})
    for group in (
        _effects.lowerable_effects,
        _effects.ordered_effects,
        _effects.shardable_ordered_effects,
        _effects.control_flow_allowed_effects,
        _effects.custom_derivatives_allowed_effects,
        _effects.remat_allowed_effects,
        _effects.partial_eval_kept_effects,
    ):
        group.add_type(kind)
    return kind()


def ordered_callback(
    context: Any,
    effect: Any,
    fn: Callable[..., Any],
    operands: Sequence[Any],
    in_types: Sequence[Any],
    out_types: Sequence[Any],
    follows: bool = False,
) -> list[Any]:
    """Lowers a call of `fn` on NumPy views, which runs after the earlier uses of the effect.

    `follows` says that the same lowering rule has emitted such a call already.
    """
    token = (context.tokens_out if follows else context.tokens_in).get(effect)
    sharding = _callback._callback_op_sharding(context.module_context.axis_context, None, out_types)
    options: dict[str, Any] = {"has_side_effect": True, "returns_token": True, "sharding": sharding}
    own = context.replace(avals_in=list(in_types), avals_out=list(out_types))
    results, token, _ = _callback.emit_python_callback(
        own, fn, token, list(operands), own.avals_in, own.avals_out, **options
    )
    context.tokens_out = context.tokens_in.update_tokens(mlir.TokenSet({effect: token}))
    return list(results)


def without_effects(context: Any, in_types: Sequence[Any], out_types: Sequence[Any]) -> Any:
    """Returns a context in which a lowering rule can lower code of these types, without ordered effects."""
    return context.replace(avals_in=in_types, avals_out=out_types, tokens_in=mlir.TokenSet(), tokens_out=None)


def devices_of(context: Any) -> Sequence[Any]:
    """Returns the devices that a program is being lowered for. See `lowers_with_devices`."""
    return getattr(context.module_context.axis_context, "device_assignment", None) or ()


@functools.cache
def spare_cpu() -> jax.Device:
    """Returns a CPU device that shares no threads or queues with JAX's own devices."""
    client: Any = _xla_client.make_cpu_client(asynchronous=False, num_devices=1)
    return client.local_devices()[0]


def printer(params: dict[str, Any]) -> Callable[..., Any]:
    """Returns the function of flat operands that a `debug_print` equation calls."""
    style = params["fmt"], dict(params["np_printoptions"]), params["has_placeholders"], params["logging_record"]
    write = functools.partial(_debugging._format_print_callback, *style)
    return _debugging._make_flat_callback(params["in_tree"], write, params["static_args"])


def platform_of(device: Any) -> str:
    """Returns a device's platform. JAX says "gpu" for every vendor, which this refines to cuda, rocm or oneapi."""
    if device.platform != "gpu":
        return device.platform
    described = f"{device!r} {device.client.platform_version}".lower()
    return next((name for name in ("rocm", "oneapi") if name in described), "cuda")


def keeping(dtypes: Iterable[Any]) -> contextlib.AbstractContextManager[Any]:
    """Enables x64 in a block if any of these dtypes has 64 bits, so that tracing does not narrow them."""
    return jax.enable_x64(True) if not _WIDE.isdisjoint(dtypes) else contextlib.nullcontext()


def converted(array: Any, dtype: Any) -> jax.Array:
    """Works like `lax.convert_element_type`, but does not warn again that an imaginary part is dropped."""
    return _lax._convert_element_type(array, dtype, weak_type=False, warn_on_complex_to_real_cast=False)


def has_batching_rule(primitive: core.Primitive) -> bool:
    return primitive in batching.fancy_primitive_batchers


def without_partitioner_addresses(wanted: bool) -> contextlib.AbstractContextManager[Any]:
    """Leaves the address that `custom_partitioning` embeds out of the compilation cache's key, if `wanted`.

    With the address in the key, such a program would never be found in the cache.
    """
    return _config.remove_custom_partitioning_ptr_from_cache_key(True) if wanted else contextlib.nullcontext()


def options_of(fn: Any) -> dict[str, Any]:
    """Returns the options for donated and static arguments if `fn` is jitted, and otherwise an empty dict."""
    info, names = (
        getattr(fn, "_jit_info", None),
        ("donate_argnums", "donate_argnames", "static_argnums", "static_argnames"),
    )
    return {name: getattr(info, name) for name in names} if info else {}


def cuda_root() -> str | None:
    """Returns the path at which JAX found the CUDA toolkit, or the wheels that replace it."""
    return _lib.cuda_path


def is_local(device: Any) -> bool:
    """Returns whether this process can run on the device.

    A device of a described topology can only be compiled for.
    """
    return any(device in client.local_devices() for client in _bridge.backends().values())


def has_started() -> bool:
    """Returns whether JAX has initialised its devices, after which a process can no longer join a job."""
    return _bridge.backends_are_initialized()
