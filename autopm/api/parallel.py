"""`parallelize`, and the parallel function that it returns."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding

from autopm import compat, meshes
from autopm.api import plans
from autopm.api.profiling import Profile, profile_of
from autopm.api.stages import Stage
from autopm.driver import calls, review, snapshots
from autopm.driver.cache import MAX_SIGNATURES, Prepared, ProgramCache, with_current_state
from autopm.driver.calls import Selection
from autopm.io import reading, records
from autopm.io.padded import Padded, without_padding
from autopm.pytrees import trees
from autopm.settings import Settings
from autopm.transforms import primitive
from autopm.transforms.annotations import with_specs
from planner.sharding.mesh import ProcessMesh

FFT_BACK_ENDS = ("native", "jaxdecomp", "cudecomp")
KERNELS = ("auto", "native", "xla")
UNEVEN = ("replicate", "pad")


def parallelize(
    fn: Callable[..., Any] | None = None,
    mesh: meshes.AnyMesh | None = None,
    *,
    halo: str | int | Sequence[int] = "auto",
    reach: float | None = None,
    memory_limit: float | str | None = None,
    in_specs: Any = None,
    out_specs: Any = None,
    uneven: str = "replicate",
    strict: bool = False,
    fft: str = "native",
    kernels: str = "auto",
    compiler_options: Mapping[str, Any] | None = None,
    static_argnums: int | Iterable[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
    donate_argnums: int | Iterable[int] | None = None,
    donate_argnames: str | Iterable[str] | None = None,
) -> Any:
    """Distributes a function that was written for one device over `mesh`. Without `fn`, it is a decorator.

    For example, `run = autopm.parallelize(simulate, autopm.cluster_mesh())` gives a function that takes the same
    arguments as `simulate` and returns the same results, sharded.

    Args:
        fn: The single-device function.
        mesh: A `Mesh`; or a `NamedSharding`, which also sets the layout of grids; or, for planning only, an
            `AbstractMesh` or `ProcessMesh`. The default is the mesh of `jax.set_mesh`. With no mesh at all, the
            function runs under plain `jit`.
        halo: How many cells around its block each device keeps for paints and reads: "auto", a number, or a number
            for each grid dimension. A halo that is too narrow costs time, but never changes the result.
        reach: The rms displacement of the particles along one axis that you expect, in cells. The planner uses it
            to choose the halo, the layout, and how many strays are exchanged at a time. `profile(...).reach`
            measures it.
        memory_limit: The most memory that one device may use, in bytes or as a string such as "56GiB". The planner
            meets it by recomputing values, as `jax.checkpoint` would. If it cannot, `MemoryLimitError` is raised
            before anything runs.
        in_specs, out_specs: Sharding annotations for the arguments and results, as pytree prefixes.
        uneven: What becomes of a large result whose shape the mesh does not divide. With "replicate" it is a
            `jax.Array` of which several devices hold copies, and you get a warning. With "pad" it is an
            `autopm.Padded`, which stays split.
        strict: Whether to raise an error, instead of warning, when an op has to run on gathered operands.
        fft: "native" for autopm's own FFTs, "jaxdecomp" to run three-dimensional FFTs through jaxDecomp, or
            "cudecomp" for jaxDecomp's cuDecomp back end.
        kernels: What runs the kernels. "native" is generated machine code, for CPUs and NVIDIA GPUs. "xla" uses
            XLA's own ops. "auto" is "native" where that is available, and "xla" elsewhere.

    The other arguments are those of `jax.jit`.
    """
    if mesh is None and isinstance(fn, meshes.AnyMesh):  # type: ignore[arg-type]
        fn, mesh = None, fn  # type: ignore[assignment]
    if fft not in FFT_BACK_ENDS:
        raise ValueError(f"fft is one of {FFT_BACK_ENDS}, not {fft!r}.")
    if kernels not in KERNELS:
        raise ValueError(f"kernels is one of {KERNELS}, not {kernels!r}.")
    if uneven not in UNEVEN:
        raise ValueError(f"uneven is one of {UNEVEN}, not {uneven!r}.")
    width, options = meshes.checked_halo(halo), _checked_options(compiler_options)
    reach, limit = (
        meshes.checked_reach(reach),
        None if memory_limit is None else meshes.checked_bytes(memory_limit),
    )

    def settings(mesh: meshes.AnyMesh) -> Settings:
        target, devices = meshes.resolve(mesh, width)
        review.check_memory_limit(limit, devices)
        target = replace(target, reach=reach, pads_arguments=uneven == "pad", pads_results=uneven == "pad")
        return Settings(target, devices, strict, fft, kernels, options, limit)

    given = None if mesh is None else settings(mesh)

    def decorate(fn: Callable[..., Any]) -> Parallel:
        if not callable(fn):
            raise TypeError(f"parallelize needs a function first, not {fn!r:.80}: parallelize(fn, mesh).")
        static = Selection.of(fn, "static", static_argnums, static_argnames)
        donated = Selection.of(fn, "donate", donate_argnums, donate_argnames)
        fn = with_specs(fn, in_specs, out_specs, static)
        return Parallel(fn, given or functools.lru_cache(8)(settings), static, donated, options)

    return decorate if fn is None else decorate(fn)


def _checked_options(options: Mapping[str, Any] | None) -> tuple[tuple[str, Any], ...]:
    if options is None:
        return ()
    if not isinstance(options, Mapping) or not all(
        isinstance(k, str) and isinstance(v, str | int | float) for k, v in options.items()
    ):
        raise TypeError(
            "compiler_options maps the names of XLA's flags to strings, numbers or booleans, as in "
            f"{{'xla_gpu_enable_latency_hiding_scheduler': True}}, not {options!r:.80}."
        )
    return tuple(sorted(options.items()))


class Parallel:
    """A distributed function. It behaves like a jitted one, and plans and compiles once for each signature.

    `settings` is either fixed, or a function that makes the settings for the ambient mesh of each call.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        settings: Settings | Callable[[meshes.AnyMesh], Settings],
        static: Selection,
        donated: Selection,
        compiler_options: tuple[tuple[str, Any], ...],
    ) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._settings, self._static, self._donated = fn, settings, static, donated
        self._name = getattr(fn, "__name__", type(fn).__name__)
        self._programs = ProgramCache(fn, self._name, static, donated)
        self._jit = functools.partial(
            jax.jit,
            static_argnums=tuple(static.numbers),
            static_argnames=tuple(static.names),
            donate_argnums=tuple(donated.numbers),
            donate_argnames=tuple(donated.names),
            compiler_options=dict(compiler_options) or None,
        )
        # Without a mesh, calls go to plain `jit`. It caches traces by function, and does not notice that a static
        # value was mutated, so each state of the static values gets a function of its own.
        self._plain: Any = functools.lru_cache(MAX_SIGNATURES)(
            lambda state: self._jit(functools.wraps(fn, updated=())(functools.partial(fn)) if state else fn)
        )

    def __get__(self, instance: object, _: type | None = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def __repr__(self) -> str:
        return f"<parallel function {self._name}>"

    def _without_mesh(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Returns the function under plain `jit` if there is no mesh and `jit` accepts these arguments."""
        if isinstance(self._settings, Settings) or compat.ambient_mesh() is not None:
            return None
        given: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
        leaves, tree = jax.tree.flatten([value for key, value in given if not self._static.has(key, len(args))])
        if not all(trees.is_array(leaf) and not _needs_placing(leaf) for leaf in leaves):
            return None
        reading.check_in_memory(self._name, leaves)
        static = [value for key, value in given if self._static.has(key, len(args))]
        if all(map(snapshots.is_plain_value, (*static, *trees.static_values(tree)))):
            return self._plain(())
        call, _ = calls.flatten(self._name, self._static, args, kwargs)
        return self._plain(with_current_state(call, self._name).state)

    def _prepare(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Prepared:
        """Returns the program for these arguments. It traces the function if need be, but plans nothing."""
        settings = self._settings
        if not isinstance(settings, Settings):
            settings = settings(compat.ambient_mesh() or Mesh(jax.local_devices()[:1], ("x",)))
        leaves, target = jax.tree.leaves((args, kwargs)), settings.target
        if not target.pads_arguments and not any(isinstance(leaf, Padded) for leaf in leaves):
            return self._programs.prepare(settings, args, kwargs)
        # JAX's transformations know only its own arrays, so under them nothing is padded.
        if not compat.is_tracing() and not any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            padding = replace(settings, target=replace(target, pads_arguments=True))
            return self._programs.prepare(padding, args, kwargs)
        plain = replace(settings, target=replace(target, pads_arguments=False, pads_results=False))
        prepared = self._programs.prepare(plain, args, kwargs)
        return prepared._replace(
            leaves=[without_padding(x) if isinstance(x, Padded) else x for x in prepared.leaves]
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            if any(map(_needs_placing, jax.tree.leaves((args, kwargs)))):
                args, kwargs = jax.tree.map(_in_memory, records.as_dicts((args, kwargs)))
            return self._fn(*args, **kwargs)
        if plain := self._without_mesh(args, kwargs):
            return plain(*args, **kwargs)
        prepared = self._prepare(args, kwargs)
        _refuse_structs(self._name, prepared.leaves)
        return prepared.unflattened(primitive.call(prepared.program, prepared.leaves))

    def plan(self, *args: Any, **kwargs: Any) -> Any:
        """Returns the `Plan` of what each device will hold and send.

        It accepts `ShapeDtypeStruct`s, and runs nothing.
        """
        return plans.plan_of(self._prepare(args, kwargs))

    def profile(self, *args: Any, **kwargs: Any) -> Profile:
        """Runs the program once to count the strays and once to time it. No argument is donated."""
        program, leaves, *_ = self._prepare(args, kwargs)
        _refuse_structs(self._name, leaves)
        return profile_of(program, leaves)

    def eval_shape(self, *args: Any, **kwargs: Any) -> Any:
        """Works like `jax.jit(fn).eval_shape`, and plans nothing."""
        program, *_, results = self._prepare(args, kwargs)
        types = program.traced.out_types
        return results.unflatten([jax.ShapeDtypeStruct(t.shape, t.dtype, weak_type=t.weak_type) for t in types])

    def trace(self, *args: Any, **kwargs: Any) -> Any:
        """Works like `jax.jit(fn).trace`, which `jax.export` uses.

        What it compiles needs its arguments sharded as in the plan.
        """
        if plain := self._without_mesh(args, kwargs):
            return plain.trace(*args, **kwargs)
        program, _, call, _ = self._prepare(args, kwargs)
        inputs = program.graph.inputs[len(program.traced.in_types) - len(call.types) :]
        shardings = [NamedSharding(program.settings.devices, meshes.outside_spec(each.layout)) for each in inputs]
        has_devices = isinstance(program.settings.devices, Mesh)
        structs = [
            jax.ShapeDtypeStruct(shape, dtype, sharding=sharding if has_devices else None, weak_type=weak)
            for (shape, dtype, weak), sharding in zip(call.types, shardings)
        ]
        placed, keywords = call.arguments(structs)
        return self._jit(self).trace(*placed, **keywords)

    def clear_cache(self) -> None:
        """Forgets all traces, plans and executables."""
        self._programs.cache_clear()
        self._plain(()).clear_cache()
        self._plain.cache_clear()

    def lower(self, *args: Any, **kwargs: Any) -> Any:
        """Works like `jax.jit(fn).lower`. On a mesh without devices, it lowers for CUDA."""
        if plain := self._without_mesh(args, kwargs):
            return plain.lower(*args, **kwargs)
        prepared = self._prepare(args, kwargs)
        has_devices = isinstance(prepared.program.settings.devices, Mesh)
        return Stage(
            prepared.program.compiled.lower(**({} if has_devices else {"lowering_platforms": ("cuda",)})),
            self._fn,
            prepared,
        )


def settings_of(fn: Any) -> Settings | None:
    """Returns the settings of a parallel function, or `None` for any other function.

    A parallel function without a mesh of its own gives its settings for a mesh of one device.
    """
    if not isinstance(fn, Parallel):
        return None
    return fn._settings if isinstance(fn._settings, Settings) else fn._settings(ProcessMesh((1,)))


def on_mesh(
    fn: Callable[..., Any],
    mesh: meshes.AnyMesh | None,
    halo: Any = None,
    reach: float | None = None,
    *,
    donate_argnums: int | Iterable[int] | None = None,
    donate_argnames: str | Iterable[str] | None = None,
    **changes: Any,
) -> Parallel:
    """Returns `fn` parallelized for another mesh, with `changes` made to its settings.

    A parallel function keeps its options, and a jitted function keeps its static and donated arguments.
    """
    given: Parallel = fn if isinstance(fn, Parallel) else parallelize(fn, mesh, **compat.options_of(fn))
    if mesh is None:
        return given
    settings = given._settings if isinstance(given._settings, Settings) else given._settings(mesh)
    target, devices = meshes.resolve(mesh, settings.target.halo if halo is None else meshes.checked_halo(halo))
    target = replace(target, reach=settings.target.reach if reach is None else reach)
    target = replace(
        target, pads_arguments=settings.target.pads_arguments, pads_results=settings.target.pads_results
    )
    if target.real_space is None and target.mesh.axis_names == settings.mesh.axis_names:
        target = replace(target, real_space=settings.target.real_space)
    donated = given._donated
    if donate_argnums is not None or donate_argnames is not None:
        donated = Selection.of(given._fn, "donate", donate_argnums, donate_argnames)
    settings = replace(settings, target=target, devices=devices, **changes)
    return Parallel(given._fn, settings, given._static, donated, settings.compiler_options)


def _needs_placing(leaf: Any) -> bool:
    """Returns whether a leaf is an array that `jit` does not take."""
    return isinstance(leaf, Padded) or reading.is_stored(leaf)


def _in_memory(leaf: Any) -> Any:
    """Returns a `Padded` or a field of a structured array in a form that `jax.numpy` takes."""
    if isinstance(leaf, records.Field):
        return reading.whole(leaf)
    return without_padding(leaf) if isinstance(leaf, Padded) else leaf


def _refuse_structs(name: str, leaves: Sequence[Any]) -> None:
    if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in leaves):
        raise TypeError(f"{name} needs arrays to run. A ShapeDtypeStruct serves for .plan() and .lower().")
