"""Small programs whose plans the tests of printing, export and the command line share."""

import functools

import jax
import jax.numpy as jnp

import autopm

HOSTILE = '</script><b id="x">"a" & &lt; \\N\n$name\x1b[31m'


def grid(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def line_of(fn, offset):
    return f"planned.py:{fn.__code__.co_firstlineno + offset}"


def smooth(field):
    field = autopm.shard_tensor(field, [0, 1, -1])

    def step(field, _):
        modes = jnp.fft.rfftn(field)
        return jnp.fft.irfftn(modes / 2, field.shape), None

    field, _ = jax.lax.scan(step, field, length=7)
    return field, field.sum()


@functools.cache
def smooth_plan():
    return autopm.parallelize(smooth, autopm.ProcessMesh((4, 2))).plan(grid(16, 16, 16))


@functools.cache
def corpus_plan(name, n=64, mesh=(8, 8)):
    from bench.accuracy import built

    with jax.enable_x64(False):
        fns = []
        args = jax.eval_shape(lambda: (made := built(name, n), fns.append(made[0]))[0][1])
        return autopm.parallelize(fns[0], autopm.ProcessMesh(mesh)).plan(*args)


@functools.cache
def hostile_plan():
    """The function, its file, a key of its argument and a mesh axis all have the name `HOSTILE`."""
    scope = {"jnp": jnp}
    source = "def fn(given):\n    return {key: jnp.fft.fftn(value) for key, value in given.items()}"
    exec(compile(source, HOSTILE.replace("/", "").replace("\\", ""), "exec"), scope)
    scope["fn"].__name__ = HOSTILE
    mesh = autopm.ProcessMesh((2, 2), (HOSTILE, "<i>"))
    return autopm.parallelize(scope["fn"], mesh).plan({HOSTILE: grid(8, 8, 8)})
