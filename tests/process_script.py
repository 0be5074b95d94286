"""What each process of a test job runs: `python -m tests.process_script PORT COUNT ID SCENARIO...`.

A scenario returns what this process saw, and test_processes.py judges it.
"""

import importlib
import json
import os
import sys
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback, multihost_utils
from jax.sharding import Mesh

import autopm
from autopm import meshes
from autopm.cluster import agreement
from autopm.driver import program
from autopm.driver.executable import held_bytes
from planner.analysis.memory import Peak, peak_of

SHAPE = (16, 16, 16)


def mesh():
    return Mesh(np.array(jax.devices()).reshape(2, 2), ("x", "y"))


def whole(arrays):
    return multihost_utils.process_allgather(arrays, tiled=True)


def noise(seed=0):
    return np.random.default_rng(seed).normal(size=SHAPE)


def corpus(name):
    fn, args = importlib.import_module(f"bench.corpus.{name}").build(16)
    out = jax.tree.leaves(autopm.parallelize(fn, mesh())(*args))
    np.savez(f"{name}-{jax.process_index()}.npz", *whole(out))
    largest = max(out, key=np.size)
    return sum(shard.data.size for shard in largest.addressable_shards) / largest.size


def links():
    return meshes.resolve(mesh(), "auto")[0].mesh.link_costs


def placement():
    table, on_one = noise(1), jnp.asarray(noise(2))

    def fn(x, key, scale):
        return jnp.roll(x, 1, 0) * table + scale * on_one + jax.random.normal(key, SHAPE)

    run, args = autopm.parallelize(fn, mesh()), (noise(), jax.random.key(3), 0.5)
    once = run(*args)
    closed = autopm.parallelize(lambda x: x + once, mesh())
    expected = np.asarray(fn(*args))
    along_z = jax.NamedSharding(mesh(), jax.P(None, None, ("y", "x")))
    elsewhere = jax.make_array_from_callback(SHAPE, along_z, expected.__getitem__)
    pairs = [
        (once, expected),
        (run(once, *args[1:]), fn(expected, *args[1:])),
        (run(elsewhere, *args[1:]), fn(expected, *args[1:])),
        (closed(noise()), noise() + expected),
        (jax.jit(lambda x: run(x, *args[1:]) + 1)(once), fn(expected, *args[1:]) + 1),
    ]
    constants = run._prepare(args, {}).program.constants
    return {
        "errors": [float(np.abs(whole(got) - np.asarray(want)).max()) for got, want in pairs],
        "shares": [sum(shard.data.size for shard in each.addressable_shards) / each.size for each in constants],
    }


def effects():
    seen = []

    def fn(x):
        jax.debug.print("printed {}", x.size)
        io_callback(lambda total: seen.append(float(total)), None, x.sum())
        return x + io_callback(lambda: np.float64(7), jax.ShapeDtypeStruct((), float))

    out = whole(autopm.parallelize(fn, mesh())(np.ones(SHAPE)))
    jax.effects_barrier()
    return {"seen": seen, "values": np.unique(out).tolist()}


def refusal(fn, *args, **options):
    try:
        jax.block_until_ready(autopm.parallelize(fn, mesh(), **options)(*args))
    except RuntimeError as error:
        return str(error)
    return None


def disagreements():
    odd, x = jax.process_index() == jax.process_count() - 1, noise()
    table = noise(int(odd))
    nested = autopm.parallelize(jnp.cos if odd else jnp.sin, mesh())
    found = {
        "op": refusal(lambda x: (jnp.cos(x) if odd else jnp.sin(x)).sum(), x),
        "shape": refusal(jnp.sum, x[:8] if odd else x),
        "scalar": refusal(lambda x: x * (2.5 + odd), x),
        "table": refusal(lambda x: x * table, x),
        "option": refusal(jnp.sum, x, halo=2 + odd),
        "seed": refusal(lambda key: jax.random.normal(key, SHAPE), jax.random.key(int(odd))),
        "trips": refusal(lambda x: jax.lax.fori_loop(0, 2 + odd, lambda _, x: x / x.sum(), x), x),
        "none": refusal(jnp.sum, x),
    }
    found["large argument"] = refusal(jnp.sum, table)
    draw = autopm.parallelize(lambda key: jax.random.normal(key, SHAPE), mesh())
    try:
        draw(jax.random.key(0))
        draw(jax.random.key(int(odd)))
    except RuntimeError as error:
        found["later seed"] = str(error)
    try:
        jax.jit(nested)(autopm.parallelize(jnp.negative, mesh())(x))
    except RuntimeError as error:
        found["nested"] = str(error)
    return found


def planning_alone():
    run = autopm.parallelize(lambda x: jnp.fft.fftn(x).real.sum(), mesh())
    if jax.process_index() == 0:
        str(run.plan(noise()))
        run.lower(noise()).compile()
    return float(run(np.ones(SHAPE)))


def memory_limit():
    """XLA's count decides, although one process plans before the others. The estimate is made far too low."""

    def too_low(*args):
        return Peak(peak_of(*args).bytes - 2 * limit, ())

    def evolved(x):
        return jax.lax.fori_loop(0, 16, lambda _, x: jnp.sin(jnp.roll(x, 1, 0)) * x, x).sum()

    limit = 24 * noise().nbytes // 4
    run = autopm.parallelize(jax.grad(evolved), mesh(), memory_limit=limit)
    with mock.patch.object(program, "peak_of", too_low):
        if jax.process_index() == 0:
            run.plan(noise())
        jax.block_until_ready(run(noise()))
    return held_bytes(run.lower(noise()).compile()) / limit


def absence():
    """It comes last, because it leaves the processes out of step."""
    os.environ[agreement.WAIT_VARIABLE] = "2"
    return refusal(jnp.sum, noise()) if jax.process_index() == 0 else None


if __name__ == "__main__":
    port, count, me, *scenarios = sys.argv[1:]
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, int(count), int(me), cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    seen = {name: globals()[name]() if name in globals() else corpus(name) for name in scenarios}
    Path(f"seen-{me}.json").write_text(json.dumps(seen))
