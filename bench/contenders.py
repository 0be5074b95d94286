"""The ways to run a JAX program that the benchmark compares. The C programs are in `bench.native`."""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import autopm
from bench import by_hand, plain_kernels
from bench.corpus import _pm

HALO = 8
# The options of `parallelize` for each way that uses autopm.
OPTIONS: dict[str, dict[str, Any]] = {
    "autopm": {},
    "autopm, default halo": {"halo": "auto"},
    "autopm, jaxDecomp's FFT": {"fft": "jaxdecomp"},
    "autopm, no kernels": {"halo": "auto", "kernels": "xla"},
}
# This way passes `parallelize` nothing but the mesh, and leaves the sharding of the arguments to the plan.
PLAIN = "autopm, no options"
Program = tuple[Callable[..., Any], tuple[Any, ...]]


class Contender(NamedTuple):
    """A program that is ready to be compiled in one particular way.

    Attributes:
        run: A function that has `lower`, as a jitted one does.
        args: Its arguments.
        devices: The number of devices that it uses.
    """

    run: Any
    args: tuple[Any, ...]
    devices: int


def mesh_of(shape: list[int]) -> Mesh:
    return Mesh(np.array(jax.devices()[: math.prod(shape)]).reshape(shape), ("x", "y"))


def program(name: str, n: int) -> Program:
    """The function and arguments of a module of `corpus` or `peers`, of JaxPM's "pm_forces", or of one "step"."""
    if name == "pm_forces":
        return _pm_forces(n), program("force", n)[1]
    if name == "step":
        particles = _pm.lattice((n, n, n))
        accelerate = functools.partial(_pm.force, shape=(n, n, n))
        return lambda pos, vel: _pm.kick_drift(pos, vel, 0.5, 0.6, accelerate), (particles, particles)
    fn, args = importlib.import_module(f"bench.{name}" if "." in name else f"bench.corpus.{name}").build(n)
    if name == "catalogue":  # at small sizes its count is odd on purpose, and JAX cannot shard it
        args = tuple(arg[: n**3 // 2] for arg in args)
    return fn, args


def shapes_only(name: str, n: int) -> Program:
    """Like `program`, but gives only the shapes of the arguments, which may be far too large to make."""
    if "." in name and hasattr(module := importlib.import_module(f"bench.{name}"), "shapes_only"):
        return module.shapes_only(n)
    functions = []

    def arguments() -> tuple[Any, ...]:
        fn, args = program(name, n)
        functions.append(fn)
        return args

    args = jax.eval_shape(arguments)
    return functions[0], args


def contender(way: str, name: str, n: int, mesh: Mesh, built: Program) -> Contender:
    fn, args = built
    if way == "one device":
        return Contender(jax.jit(fn), args, 1)
    if way == "plain kernels":
        return Contender(jax.jit(plain_kernels.force(n, jax.default_backend() == "gpu")), args, 1)
    if way == PLAIN:
        return Contender(autopm.parallelize(fn, mesh), args, mesh.size)
    if way == "by hand":
        run = by_hand.force(n, mesh, HALO)
    elif way == "JaxPM":
        run = jax.jit(_distributed_pm_forces(n, mesh))
    elif way == "sharded jit":
        run = jax.jit(fn)
    else:
        run = autopm.parallelize(fn, mesh, **{"halo": HALO} | OPTIONS[way])
    return Contender(run, jax.tree.map(lambda arg: _spread(arg, mesh), args), mesh.size)


def _spread(arg: Any, mesh: Mesh) -> Any:
    """Shards a grid in pencils, and a list of particles by rows."""
    spec = [("x", "y")] if np.ndim(arg) in (1, 2) else ["x", "y"][: np.ndim(arg)]
    sharding = NamedSharding(mesh, PartitionSpec(*spec))
    if isinstance(arg, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(arg.shape, arg.dtype, sharding=sharding)
    return jax.device_put(arg, sharding) if np.ndim(arg) else arg


def _pm_forces(n: int, **options: Any) -> Callable[..., Any]:
    from jaxpm.pm import pm_forces

    return lambda displacement: pm_forces(displacement, (n, n, n), paint_absolute_pos=False, **options)


def _distributed_pm_forces(n: int, mesh: Mesh) -> Callable[..., Any]:
    """JaxPM's force, sharded by JaxPM itself.

    Version 0.1.6 passes `shard_map` arguments that JAX has dropped, so that call is adapted. It exchanges only
    half of its `halo_size`, so that is doubled.
    """
    import jaxpm.distributed

    def shard_map(f: Any, mesh: Mesh, in_specs: Any, out_specs: Any, *_: Any, **__: Any) -> Any:
        return jax.shard_map(f, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)

    jaxpm.distributed.shard_map = shard_map
    return _pm_forces(n, halo_size=2 * HALO, sharding=NamedSharding(mesh, PartitionSpec("x", "y")))
