"""Whatever differs between JAX versions, and every private JAX import."""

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
# Some 200 collective programs in flight exhaust the CPU client's threads, which then wait for each other.
CPU_QUEUE_CAN_DEADLOCK = VERSION < (0, 12, 1)
# Whether XLA turns `x * a * b` into `x * (a * b)` for constants, which rounds differently.
MERGES_CONSTANTS = VERSION < (0, 12, 0)

_WIDE = frozenset(map(np.dtype, ("int64", "uint64", "float64", "complex128")))

_LOWER_FUN = mlir.lower_fun(print).__code__

# A closed jaxpr: `ClosedJaxpr` before 0.11.2, `Jaxpr` since.
Jaxpr = Any
Equation = Any


class Trace(NamedTuple):
    """Transformations need the jaxpr `as_written`: the expansion of a primitive may have no derivative."""

    expanded: Jaxpr
    as_written: Jaxpr
    tracers: list[Any]  # those that the function closes over, which are the first arguments


def trace(fn: Callable[..., Any], *types: Any) -> Jaxpr:
    """The jaxpr of a function of flat arguments, with high-level primitives expanded."""
    return full_trace(fn, *types).expanded


def full_trace(fn: Callable[..., Any], *types: Any) -> Trace:
    traced: Any = jax.jit(fn).trace(*types)
    return Trace(_without_references(traced.lojax.jaxpr), traced.jaxpr, list(traced._consts))


def _without_references(jaxpr: Jaxpr) -> Jaxpr:
    """Local `Ref`s become values, as they do when `jit` lowers."""
    if _core.internal_mutable_array_effect not in jaxpr.effects:
        return jaxpr
    return _pxla._discharge_internal_refs(jaxpr)


def pose_as(flat: Callable[..., Any], fn: Callable[..., Any], arguments: Sequence[str]) -> None:
    """JAX's errors about a tracer in `flat` will name `fn`, and these arguments."""
    place = _api_util.fun_sourceinfo(fn)
    flat.__fun_debug_info__ = _core.DebugInfo("parallelize", place, tuple(arguments), _core.initial_result_paths)  # type: ignore[attr-defined]


def clear_with_jax(cache: Any) -> None:
    """`jax.clear_caches()` will call `cache.cache_clear()`, for as long as the cache lives."""
    _util.register_cache(cache, "autopm")


_wrappers = Counter[core.Primitive]()  # how many blocks, on any thread, want each primitive's rule wrapped
_wrapping = threading.Lock()


@contextlib.contextmanager
def wrapped_transpose(primitive: core.Primitive, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Inside the block, the primitive's transpose rule is `wrapper(original rule, *args, **params)`."""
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
    """The function of operands and params that a primitive is lowered through, if that is how it is lowered."""
    rule = getattr(_mlir._lowerings.get(primitive), "rule", None)
    if getattr(rule, "__code__", None) is not _LOWER_FUN:
        return None
    return inspect.getclosurevars(rule).nonlocals["fun"]  # type: ignore[arg-type]


def expanded(jaxpr: Jaxpr) -> Jaxpr:
    """`trace` does not reach the high-level primitives in some nested jaxprs, such as a linear solver's."""
    return _partial_eval.lower_jaxpr2(jaxpr) if opened(jaxpr)[0].is_high else jaxpr


def opened(jaxpr: Jaxpr) -> tuple[Jaxpr, Sequence[Any]]:
    """The equations and the constants of a jaxpr, closed or not."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def evaluate(jaxpr: Jaxpr, *args: Any) -> list[Any]:
    return jax.core.eval_jaxpr(*opened(jaxpr), *args)


def bind(primitive: core.Primitive, params: Mapping[str, Any], *args: Any) -> list[Any]:
    results = primitive.bind(*args, **primitive.get_bind_params(params))
    return list(results) if primitive.multiple_results else [results]


def scan_arity(params: dict[str, Any]) -> tuple[int, int]:
    """How many constants and how many carries a scan has."""
    if "ft_in" not in params:
        return params["num_consts"], params["num_carry"]
    consts, carries, _ = params["ft_in"].unpack()
    return len(consts), len(carries)


def frames(equation: Equation) -> Iterator[tuple[str, Callable[[], int]]]:
    """The file of each stack frame that made an equation, innermost first, and a way to get its line."""
    if (traceback := equation.source_info.traceback) is not None:
        for code, offset in zip(*traceback.raw_frames()):
            yield code.co_filename, lambda code=code, offset=offset: traceback.code_addr2line(code, offset)  # type: ignore[misc]


def is_transposed(equation: Equation) -> bool:
    """Whether a backward pass made the equation."""
    names = equation.source_info.name_stack.stack
    return any(type(each).__name__ == "Transform" and each.name == "transpose" for each in names)


def is_partitionable(equation: Equation) -> bool:
    """`jax.threefry_partitionable` where the equation was traced."""
    with equation.ctx.manager:
        return _config.threefry_partitionable.value


def tracing_context() -> Hashable:
    """The settings that change what a function traces to, such as x64."""
    return _config.trace_context()


def with_weak_type(array: jax.Array, weak: bool) -> jax.Array:
    if jax.typeof(array).weak_type == weak:
        return array
    return _lax._convert_element_type(array, array.dtype, weak_type=weak)


def ambient_mesh() -> jax.sharding.Mesh | None:
    """The mesh of `jax.set_mesh`; the public getter refuses to tell inside `jit`."""
    mesh = _mesh.get_concrete_mesh()
    return None if mesh is None or mesh.empty else mesh


@contextlib.contextmanager
def mesh_context(abstract: jax.sharding.AbstractMesh | None = None) -> Iterator[None]:
    """Sets aside the caller's ambient mesh, whatever its size and axis types."""
    home: Any = _mesh if hasattr(_mesh, "device_context") else _config
    states = (home.abstract_mesh_context_manager, home.device_context)
    values = (abstract or _mesh.empty_abstract_mesh, _mesh.empty_concrete_mesh)
    before = [state.swap_local(value) for state, value in zip(states, values)]
    try:
        yield
    finally:
        for state, value in zip(states, before):
            state.set_local(value)


def jaxdecomp_reference(primitive: str) -> Callable[..., jax.Array]:
    """What one of jaxDecomp's primitives computes on one device."""
    from jaxdecomp._src.jax import fft, transpose

    return getattr(fft if primitive == "spmd_fft" else transpose, primitive)


def is_tracing() -> bool:
    return not _core.trace_state_clean()


def unordered_effects(effects: Any) -> set[Any]:
    """What keeps a call with these effects from being removed; a multi-device `jit` refuses ordered ones."""
    return {_debugging.debug_effect} if has_effects(effects) else set()


def has_effects(effects: Any) -> bool:
    """JAX also counts the use of a named axis as one."""
    return any(not isinstance(each, _core.NamedAxisEffect) for each in effects)


def are_ordered(effects: Any) -> bool:
    """Whether a callback or a print among these effects has `ordered=True`."""
    return any(map(_effects.ordered_effects.contains, effects))


def named_axes(effects: Any) -> set[Hashable]:
    return {each.name for each in effects if isinstance(each, _core.NamedAxisEffect)}


def register_checking(primitive: core.Primitive, rule: Callable[..., Any]) -> None:
    """`rule(categories, *operands, **params)` gives an error and the results, as a checkified function does."""

    def check(*args: Any, **params: Any) -> tuple[Any, Any]:
        start = 2 + next(i for i, arg in enumerate(args) if isinstance(arg, _checkify.Error))
        error, results = rule(*args[start - 1 :], **params)
        leaves, tree = jax.tree.flatten(error)
        merge = _checkify.error_checks[_checkify.check_p]
        return merge(*args[:start], *leaves, err_tree=tree, debug=False)[0], results

    _checkify.error_checks[primitive] = check


def is_export(context: Any) -> bool:
    """Whether a lowering is for `jax.export`."""
    return context.module_context.lowering_parameters.for_export


def register_batching(
    primitive: core.Primitive, rule: Callable[..., Any], uses: Callable[..., bool] | None = None
) -> None:
    """`rule(operands, dims, **params)` is asked only if some operand is batched.

    Given `uses(axis name, **params)`, it is also asked if that holds, and gets the axis as a keyword.
    """

    def batcher(axis: Any, operands: Sequence[Any], dims: Sequence[int | None], **params: Any) -> Any:
        if any(dim is not None for dim in dims) or (uses and uses(axis.name, **params)):
            return rule(operands, dims, **params, **({"axis": axis} if uses else {}))
        results = primitive.bind(*operands, **params)
        return results, [None] * len(results) if primitive.multiple_results else None

    batching.fancy_primitive_batchers[primitive] = batcher


def job_store() -> Any:
    """The key-value store of `jax.distributed`'s coordinator, or `None` outside a job."""
    return _distributed.global_state.client


def lowers_with_devices(primitive: core.Primitive) -> None:
    """`custom_partitioning` inside the primitive's lowering needs to know the devices."""
    _dispatch.prim_requires_devices_during_lowering.add(primitive)


def gamma_of_key(key: Any, alpha: jax.Array, log_space: bool) -> jax.Array:
    """One sample of `random_gamma`, which splits its key into one for each element first."""
    from jax._src.random import core as samplers

    return samplers._gamma_one(key, alpha, log_space)


def poisson_loops(keys: Any, rates: jax.Array, dtype: Any) -> jax.Array:
    """What `random_poisson`, a primitive since 0.12.1, stands for."""
    from jax._src.random import core as samplers

    return samplers._poisson_impl_local(keys, rates, dtype=dtype)


def without_call_stacks(wanted: bool) -> contextlib.AbstractContextManager[Any]:
    """Call stacks are part of an executable's identity, and processes whose executables differ wait for ever."""
    return _config.traceback_in_locations_limit(0) if wanted else contextlib.nullcontext()


def numpy_callback_primitive(name: str) -> core.Primitive:
    """Like `io_callback`, but `fn` gets NumPy views of the operands, which last only until it returns."""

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


@functools.cache
def spare_cpu() -> jax.Device:
    """A CPU device that shares neither threads nor queues with JAX's own."""
    client: Any = _xla_client.make_cpu_client(asynchronous=False, num_devices=1)
    return client.local_devices()[0]


def printer(params: dict[str, Any]) -> Callable[..., Any]:
    """The function of flat operands that a `debug_print` calls."""
    style = params["fmt"], dict(params["np_printoptions"]), params["has_placeholders"], params["logging_record"]
    write = functools.partial(_debugging._format_print_callback, *style)
    return _debugging._make_flat_callback(params["in_tree"], write, params["static_args"])


def platform_of(device: Any) -> str:
    """Devices of both producers call their platform "gpu"."""
    if device.platform != "gpu":
        return device.platform
    described = f"{device!r} {device.client.platform_version}".lower()
    return next((name for name in ("rocm", "oneapi") if name in described), "cuda")


def keeping(dtypes: Iterable[Any]) -> contextlib.AbstractContextManager[Any]:
    """Lets these types be traced as they are, though some have 64 bits and x64 is off."""
    return jax.enable_x64(True) if not _WIDE.isdisjoint(dtypes) else contextlib.nullcontext()


def converted(array: Any, dtype: Any) -> jax.Array:
    """`lax.convert_element_type`, without its warning that an imaginary part is dropped: the user has had it."""
    return _lax._convert_element_type(array, dtype, weak_type=False, warn_on_complex_to_real_cast=False)


def has_batching_rule(primitive: core.Primitive) -> bool:
    return primitive in batching.fancy_primitive_batchers


def without_partitioner_addresses(wanted: bool) -> contextlib.AbstractContextManager[Any]:
    """`custom_partitioning` puts an address into its program, which then never hits the compilation cache."""
    return _config.remove_custom_partitioning_ptr_from_cache_key(True) if wanted else contextlib.nullcontext()


def options_of(fn: Any) -> dict[str, Any]:
    """Which arguments a jitted function donates, and which are static; nothing for another function."""
    info, names = (
        getattr(fn, "_jit_info", None),
        ("donate_argnums", "donate_argnames", "static_argnums", "static_argnames"),
    )
    return {name: getattr(info, name) for name in names} if info else {}


def cuda_root() -> str | None:
    """Where JAX has found the CUDA toolkit, or the wheels that stand for it."""
    return _lib.cuda_path


def is_local(device: Any) -> bool:
    """Whether this process can run on the device. One of a described topology can only be compiled for."""
    return any(device in client.local_devices() for client in _bridge.backends().values())


def has_started() -> bool:
    """Whether JAX has looked for its devices, after which a process can no longer join a job."""
    return _bridge.backends_are_initialized()
