"""What many tests share: meshes, inputs, and comparisons with one device."""

import math
import re

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import Mesh

import autopm

COLLECTIVES = ("all-gather", "all-reduce", "all-to-all", "collective-permute", "reduce-scatter")


def mesh_of(*shape):
    """A mesh of accelerators if there are enough, and otherwise of CPU devices."""
    devices = jax.devices(None if jax.device_count() >= math.prod(shape) else "cpu")
    return Mesh(np.array(devices[: math.prod(shape)]).reshape(shape), ("x", "y", "z")[: len(shape)])


def noise(*shape, seed=0, dtype=float):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def assert_close(got, want):
    """Asserts equal pytrees, shapes and types, and values that are equal up to floating-point rounding."""
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(want)):
        if jax.dtypes.issubdtype(jax.typeof(theirs).dtype, jax.dtypes.prng_key):
            ours, theirs = jax.random.key_data(ours), jax.random.key_data(theirs)
        ours, theirs = np.asarray(ours), np.asarray(theirs)
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if theirs.dtype.kind not in "fc":
            np.testing.assert_array_equal(ours, theirs)
            continue
        tolerance = 1e-10 if np.finfo(theirs.dtype).bits == 64 else 1e-4
        scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance * scale)


def assert_same(fn, *args, mesh=(2, 2), **options):
    """Asserts that `fn` gives the same results on the mesh as on one device. Returns the parallel function."""
    run = autopm.parallelize(fn, mesh_of(*mesh), **options)
    assert_close(run(*args), jax.jit(fn)(*args))
    return run


def planned_ops(run, *args):
    """All ops of the plan for these arguments, including those in the bodies of loops and branches."""
    return [op for op, _ in run._prepare(args, {}).program.graph.walk()]


def collectives(run, *args):
    """The kind of each collective in the compiled program."""
    return re.findall(rf" ({'|'.join(COLLECTIVES)})(?:-start)?\(", run.lower(*args).compile().as_text())


def opaque(name, fn):
    """A primitive that no rule knows, and whose lowering cannot be looked into, as a custom call's cannot."""
    primitive, lowering = Primitive(name), mlir.lower_fun(fn, multiple_results=False)
    primitive.def_abstract_eval(lambda x, **_: x)
    primitive.def_impl(fn)
    mlir.register_lowering(primitive, lambda *args, **params: lowering(*args, **params))
    return primitive
