"""Every collective is an op: no other op communicates, and a plan counts what the emitted program sends."""

from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend import core

import autopm
from autopm.backend.emitter import Emitter
from bench.accuracy import built
from planner.analysis.validate import InvalidPlan, validate
from planner.comm.traffic import Traffic
from planner.ir.graph import Graph
from planner.kernel.launch import Launch
from tests.helpers import mesh_of

pytestmark = pytest.mark.filterwarnings("ignore::autopm.PlanWarning")
COLLECTIVES = {"psum", "pmax", "pmin", "ppermute", "all_gather", "all_to_all", "reduce_scatter"}
GRID, LINE = np.zeros((24, 24, 8), np.float32), np.zeros(24 * 24 * 8, np.float32)


def pool(x, start, how):
    return lax.reduce_window(x, np.float32(start), how, (3, 3, 1), (1, 2, 1), "SAME")


def blur(x):
    return jax.scipy.signal.convolve(x, jnp.ones((3, 5, 3), x.dtype), "same")


def max_pool(x):
    return pool(x, -jnp.inf, lax.max)


shifted = autopm.Operator(lambda x: jnp.roll(x, 1, 0))


@shifted.def_sharded(in_specs=[0, 1, -1], out_specs=[0, 1, -1], halo=(1, 0, 0), fold=(0, 1, 0), uneven=True)
def _(block, wide):
    return jnp.pad(wide[:-2], [(0, 0), (1, 1), (0, 0)])


PROGRAMS = {
    "convolution": (blur, GRID),
    "two convolutions of one grid": (
        lambda x: blur(x) * jax.scipy.signal.correlate(x, x[:3, :5, :3], "same"),
        GRID,
    ),
    "pool": (max_pool, GRID),
    "pool's tangent": (lambda x: jax.jvp(max_pool, (x,), (x * x,)), GRID),
    "pool's gradient": (jax.grad(lambda x: (max_pool(x) ** 2).sum()), GRID),
    "window of one's own": (lambda x: pool(x, 1.0, lambda a, b: a * b + 0), GRID),
    "cumulative sums": (lambda x: x.cumsum(0) + lax.cummax(x, 1, reverse=True), GRID),
    "one cumulative sum": (jnp.cumsum, LINE),
    "reductions": (lambda x: (x.max(0), x.prod(), x.argmin(1), (x > 0).any(), x.astype(complex).sum(0)), GRID),
    "large product": (lambda x: jnp.tile(x, 256).prod((0, 1)), GRID),
    "top_k": (lambda x: lax.top_k(x, 5), LINE),
    "keyless draw": (lambda x: x + lax.rng_uniform(np.float32(0), np.float32(1), (8,)), GRID),
    "operator": (shifted, GRID),
    "in a loop": (lambda x: lax.scan(lambda x, _: (blur(x).cumsum(0), x.sum()), x, length=3), GRID),
    "moves and FFTs": (lambda x: jnp.fft.rfftn(jnp.roll(x, (2, 3), (0, 1))[::-1]).real, GRID),
}


def sent(equations, trips=1):
    """The collectives that these equations run, and the bytes that they deliver to a device."""
    total = Counter()
    for equation in equations:
        if equation.primitive.name in COLLECTIVES:
            size = sum(each.aval.size * each.aval.dtype.itemsize for each in equation.outvars)
            total.update(collectives=trips, bytes=trips * size)
        for body in core.jaxprs_in_params(equation.params):
            total += sent(body.eqns, trips * equation.params.get("length", 1))
    return total


def emitted_by_op(fn, args, mesh, monkeypatch):
    """What the lowering of each op sends, apart from loops and branches."""
    found, lower = {}, Emitter.lower

    def observed(emitter, op, blocks, *rest):
        if not op.bodies or isinstance(op, Launch):
            found[op] = sent(jax.make_jaxpr(lambda: lower(emitter, op, blocks, *rest))().eqns)
        return lower(emitter, op, blocks, *rest)

    monkeypatch.setattr(Emitter, "lower", observed)
    autopm.parallelize(fn, mesh_of(*mesh), kernels="xla").lower(*args)
    assert [op for op in found if found[op] and not op.is_collective] == []
    return found


@pytest.mark.parametrize("mesh", [(2, 2), (4, 2), (5, 1)])
@pytest.mark.parametrize("name", PROGRAMS)
def test_each_op_sends_what_the_plan_says(name, mesh, monkeypatch):
    fn, x = PROGRAMS[name]

    def split(x):
        return fn(autopm.shard_tensor(x, [0, 1, -1] if x.ndim == 3 else [(0, 1)]))

    found = emitted_by_op(split, [x], mesh, monkeypatch)
    for op, emitted in found.items():
        planned = sum(each.collectives for each in op.traffic), sum(each.size for each in op.traffic)
        assert (emitted["collectives"], emitted["bytes"]) == planned, op
    assert any(found.values())


@pytest.mark.parametrize("name", ["force", "stencils"])
def test_only_collective_ops_communicate_in_whole_programs(name, monkeypatch):
    assert any(emitted_by_op(*built(f"corpus.{name}", 16), (2, 2), monkeypatch).values())


def test_a_local_op_with_traffic_is_invalid():
    graph = autopm.parallelize(jnp.sin, autopm.ProcessMesh((2, 2)))._prepare([GRID], {}).program.graph
    sending = tuple(op.but(traffic=(Traffic(4, 1, (0,)),)) for op in graph.ops)
    with pytest.raises(InvalidPlan, match="not a collective"):
        validate(Graph(graph.inputs, sending, graph.outputs))
