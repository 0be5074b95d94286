import copy
import io
import pickle
import re
import warnings

import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np
import pytest
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

import autopm
from tests.helpers import assert_close, mesh_of, noise
from tests.planned import corpus_plan, grid, line_of, smooth, smooth_plan

MESH = autopm.ProcessMesh((4, 2))


def assert_fits_a_screen(plan):
    lines = str(plan).splitlines()
    assert len(lines) <= 40 and max(map(len, lines)) <= 120


def test_summary_has_totals_then_steps_by_line():
    head, _, columns, *rows = str(smooth_plan()).splitlines()
    assert re.fullmatch(r"smooth on mesh \(x=4, y=2\): .*iB a device, .*iB moved a call, nothing replicated", head)
    assert columns.split() == ["line", "op", "array", "layout", "how", "trips", "moved"]
    transform = rf"{line_of(smooth, 4)} +rfft +c64\[16,16,9\] +\[.*\] +\d transposes?.* 7 +[\d.]+ KiB"
    assert any(re.match(transform, row) for row in rows)
    assert any(re.match(rf"{line_of(smooth, 8)} +reduce_sum .* 1 all-reduce +1 +4 B", row) for row in rows)
    assert repr(smooth_plan()) == str(smooth_plan())


def test_summary_tells_of_halos():
    assert re.search(
        r"_pm.py:\d+ +scatter-add .* halo \d+, strays routed, 12 B a stray", str(corpus_plan("corpus.force"))
    )


def test_summary_of_many_steps_and_findings_fits_a_screen():
    scope = {"jnp": jnp, "autopm": autopm}
    lines = ["x = jnp.fft.fftn(x).real * 2"] * 40 + ["x = autopm.shard_tensor(x + 1, [-1, -1, -1])"] * 6
    exec(compile("def fn(x):\n " + "\n ".join(lines) + "\n return x", "long_" * 30 + ".py", "exec"), scope)
    with warnings.catch_warnings(action="ignore"):
        plan = autopm.parallelize(scope["fn"], MESH).plan(grid(16, 16, 16))
    assert_fits_a_screen(plan)
    text = str(plan)
    assert "smaller steps" in text and "REPLICATED" in text and "more in plan.findings" in text
    assert f"[{plan.findings[0].code}]" in text


def test_summary_of_jaxpm_fits_a_screen():
    pytest.importorskip("jaxpm")
    plan = corpus_plan("peers.jaxpm_scan_abs", 32, (2, 2))
    assert_fits_a_screen(plan)
    assert len(plan.ops) > 300 and "scatter-add" in str(plan)


def test_notebooks_get_a_table():
    page = smooth_plan()._repr_html_()
    assert "<table>" in page and line_of(smooth, 4) in page and "<script" not in page and "<style" not in page


def test_an_op_prints_its_distribution():
    def fn(x):
        doubled = autopm.shard_op(jnp.sin, [[1, 0, -1]], chunk_id=3, mesh=MESH)(x)
        return doubled.sum()

    plan = autopm.parallelize(fn, MESH).plan(grid(16, 16, 16))
    assert [op.id for op in plan.ops] == list(range(len(plan.ops)))
    sin, total, combined = (
        next(op for op in plan.ops if op.type == name) for name in ("sin", "reduce_sum", "all_reduce")
    )
    line = f"test_plan.py:{fn.__code__.co_firstlineno + 1}"
    text = re.sub(" +", " ", str(sin))
    for fact in (
        f"op {sin.id}: sin at {line}, original id {sin.original_id}",
        "process mesh (x=4, y=2)",
        "f32[16,16,16]: dims_mapping [1, 0, -1], annotated, not a parameter, not partial",
        "f32[16,16,16]: dims_mapping [1, 0, -1], inferred",
        f"implementation local, index {sin.implementation_index}",
        "chunk id 3",
        "stream compute",
        f"why the annotation at {line}",
    ):
        assert fact in text
    assert plan.ops[0].inputs[0].parameter and plan.ops[0].mesh_annotated and not total.mesh_annotated
    assert total.outputs[0].partial == ("x", "y") and "partial sum on ['x', 'y']" in str(total)
    assert (combined.stream, combined.original_id, combined.moved_bytes) == ("communication", total.original_id, 4)


def test_why_names_the_op_that_wants_the_layout():
    plan = smooth_plan()
    transpose = next(op for op in plan.ops if op.type == "all_to_all")
    assert re.search(rf"rfft at {line_of(smooth, 4)} needs dimensions \[.*\] whole", transpose.why)
    assert "small" in plan.results[1].tensor.why
    assert all(op.why for op in corpus_plan("corpus.nbody").ops)


@pytest.mark.parametrize("make", [smooth_plan, lambda: corpus_plan("corpus.nbody")])
def test_graph_has_every_op_and_no_cycle(make):
    plan = make()
    graph = plan.graph
    assert nx.is_directed_acyclic_graph(graph)
    for op in plan.ops:
        assert graph.nodes[op.id]["op"] is op and graph.nodes[op.id]["source"] == str(op.source)
        assert {key for *_, key in graph.in_edges(op.id, keys=True)} >= {tensor.id for tensor in op.inputs}
        assert graph.out_degree(op.id)
    assert nx.has_path(graph, plan.arguments[0].name, plan.results[0].name)
    assert all(facts["dims_mapping"] == facts["tensor"].dims_mapping for *_, facts in graph.edges(data=True))


def test_moved_bytes_count_trips_and_the_most_expensive_branch():
    def turn(x):
        turned = autopm.shard_tensor(autopm.shard_tensor(x, [0, -1]) + 1, [-1, 0])
        return autopm.shard_tensor(turned * 2, [0, -1])

    def planned(fn):
        return autopm.parallelize(fn, autopm.ProcessMesh((4,))).plan(grid(16, 16))

    once = 2 * 16 * 16 * 4 // 4
    with warnings.catch_warnings(action="ignore"):
        assert planned(turn).moved_bytes == once
        assert planned(lambda x: lax.fori_loop(0, 5, lambda _, x: turn(x), x)).moved_bytes == 5 * once
        branching = planned(lambda x: lax.cond(x.sum() > 0, turn, lambda x: turn(turn(x)), x))
        looping = planned(lambda x: lax.while_loop(lambda x: x.sum() < 9, turn, x))
    assert branching.moved_bytes == 2 * once + 4 and "most expensive branch" in str(branching)
    assert looping.moved_bytes == 10 * (once + 4) and "counts as 10 trips" in str(looping)


def test_shardings_load_the_data_where_it_is_used():
    def fn(state, steps, *, weight):
        return {"field": jnp.fft.fftn(state["field"] * weight).real * steps, "mean": (state["gain"],)}

    mesh = mesh_of(2, 2)
    run = autopm.parallelize(fn, mesh, static_argnums=1)
    state, weight = {"field": noise(8, 8, 8), "gain": 2.0}, noise(8, 8, 8, seed=1)
    plan = run.plan(state, 3, weight=weight)
    assert plan.in_shardings[1] is None and plan.in_shardings[0]["gain"] == NamedSharding(mesh, P())
    placed, _ = jax.device_put((state, 3), plan.in_shardings)
    keywords = jax.device_put({"weight": weight}, plan.kwarg_shardings)
    assert placed["field"].addressable_shards[0].data.size == 8**3 // 4
    with jax.transfer_guard_device_to_device("disallow"):
        results = run(placed, 3, **keywords)
    assert_close(results, jax.jit(fn, static_argnums=1)(state, 3, weight=weight))
    assert jax.tree.map(lambda array: array.sharding, results) == plan.out_shardings
    assert [port.name for port in plan.arguments] == [
        "argument 0['field']",
        "argument 0['gain']",
        "argument weight",
    ]


def test_large_constants_are_not_arguments():
    table = noise(8, 8, 8)
    plan = autopm.parallelize(lambda x: x * table, MESH).plan(grid(8, 8, 8))
    assert len(plan.in_shardings) == len(plan.constants) == 1 and plan.constants[0].tensor.parameter


def test_a_pytree_that_refuses_shardings_stays_flat_and_pickles():
    @jax.tree_util.register_pytree_node_class
    class Particles:
        def __init__(self, pos):
            self.pos = jnp.asarray(pos)

        def tree_flatten(self):
            return (self.pos,), None

        @classmethod
        def tree_unflatten(cls, _, leaves):
            return cls(*leaves)

    plan = autopm.parallelize(lambda p: Particles(p.pos + 1), MESH).plan(Particles(np.ones((64, 3))))
    assert plan.in_shardings == (plan.out_shardings,) and isinstance(plan.out_shardings[0], NamedSharding)
    twin = pickle.loads(pickle.dumps(plan))
    assert twin == plan and twin.in_shardings == plan.in_shardings


def test_plans_copy_pickle_and_compare():
    plan = autopm.parallelize(smooth, mesh_of(4, 2)).plan(grid(16, 16, 16))
    for twin in (copy.copy(plan), copy.deepcopy(plan), pickle.loads(pickle.dumps(plan))):
        assert twin == plan and hash(twin) == hash(plan) and str(twin) == str(plan)
        assert (twin.in_shardings, twin.out_shardings) == (plan.in_shardings, plan.out_shardings)
    assert plan != autopm.parallelize(smooth, mesh_of(2, 4)).plan(grid(16, 16, 16))


def test_a_pickle_names_only_the_public_loader_and_loses_nothing():
    def fn(state, steps, *, weight):
        return {"field": jnp.fft.fftn(state["field"] * weight) * steps, "mode": state["mode"]}

    named = []

    class Watching(pickle.Unpickler):
        def find_class(self, module, name):
            named.append(f"{module}.{name}")
            return super().find_class(module, name)

    numbered = jax.sharding.Mesh(mesh_of(2, 2).devices, (7, 8))
    for mesh in (mesh_of(2, 2), numbered, autopm.ProcessMesh((2, 2), hardware="h100")):
        state = {"field": grid(8, 8, 8), "mode": "fast"}
        plan = autopm.parallelize(fn, mesh, static_argnums=1).plan(state, 3, weight=grid(8, 8, 8))
        twin = Watching(io.BytesIO(pickle.dumps(plan))).load()
        assert twin == plan and hash(twin) == hash(plan) and twin.mesh.hardware == plan.mesh.hardware
        for name in ("in_shardings", "kwarg_shardings", "out_shardings", "cost", "alive", "savings", "seconds"):
            assert getattr(twin, name) == getattr(plan, name), name
        assert twin.to_html() == plan.to_html() and twin.in_shardings[0]["mode"] == "fast"
    assert named == ["autopm.plan_from_json"] * 3


def test_a_plan_from_text_pickles_too():
    plan = autopm.plan_from_json(smooth_plan().to_json())
    assert pickle.loads(pickle.dumps(plan)) == plan == smooth_plan()
    with pytest.raises(ValueError, match="damaged or not JSON"):
        autopm.plan_from_json("plan.json")
    with pytest.raises(TypeError, match="use load_plan"):
        autopm.plan_from_json(None)


def test_meshes_without_devices_plan_alike():
    for mesh in (AbstractMesh((4, 2), ("x", "y")), mesh_of(4, 2)):
        assert autopm.parallelize(smooth, mesh).plan(grid(16, 16, 16)) == smooth_plan()
    (sharding,) = smooth_plan().in_shardings
    assert isinstance(sharding.mesh, AbstractMesh) and sharding.spec == P("x", "y")


@pytest.mark.parametrize("fn", [lambda x: x, lambda x: None, lambda x: (x[:0], 1.0)])
def test_trivial_programs_have_plans(fn, tmp_path):
    plan = autopm.parallelize(fn, MESH).plan(grid(8, 8))
    plan.to_json(tmp_path / "plan.json")
    assert autopm.load_plan(tmp_path / "plan.json") == plan
    assert "No step communicates" in str(plan) and "argument 0" in plan.to_html() and "argument 0" in plan.to_dot()


def spectrum(x):
    return jnp.abs(jnp.fft.fftn(x))


def test_ranking_has_every_shape_cheapest_first():
    ranked = autopm.rank_meshes(spectrum, 64, grid(16, 16, 16))
    assert sorted(option.mesh.shape for option in ranked) == [(2**i, 2 ** (6 - i)) for i in range(7)]
    costs = [round(option.cost, 6) for option in ranked]
    assert costs == sorted(costs) and costs[0] == 1 and all(option.fits for option in ranked)
    assert {option.mesh.shape for option in ranked[-2:]} == {(64, 1), (1, 64)}  # 16 planes fill only 16 slabs
    assert len(str(ranked).splitlines()) == 8


def test_ranking_says_what_fits():
    peaks = sorted(option.plan.peak_bytes for option in autopm.rank_meshes(spectrum, 64, grid(16, 16, 16)))
    ranked = autopm.rank_meshes(spectrum, 64, grid(16, 16, 16), memory_limit=f"{peaks[0] / 1024} KiB")
    fitting = [option.fits for option in ranked]
    assert fitting == sorted(fitting, reverse=True) and sum(fitting) == peaks.count(peaks[0]) < 7
    assert " no" in str(ranked)


def test_ranking_keeps_the_options_of_a_parallel_function():
    run = autopm.parallelize(
        lambda x, power: x**power, mesh_of(2, 2), in_specs=([-1, 0],), static_argnames="power"
    )
    ranked = {option.mesh.shape: option.plan for option in autopm.rank_meshes(run, 4, grid(8, 8), power=2)}
    assert ranked[4, 1].in_shardings[0].spec == P(None, "x")


@pytest.mark.parametrize(
    ("devices", "limit", "complaint"),
    [
        (0, None, "from 1"),
        (2**40, None, "limit"),
        ("8", None, "number of"),
        (8, "lots", "80GiB"),
        (8, -1, "positive"),
    ],
)
def test_ranking_refuses_bad_input(devices, limit, complaint):
    with pytest.raises((ValueError, TypeError), match=complaint):
        autopm.rank_meshes(spectrum, devices, grid(8, 8), memory_limit=limit)


def test_ranking_uses_the_solvers_cost_and_counts_donation():
    ranked = autopm.rank_meshes(spectrum, 16, grid(64, 64, 64))
    lowest = min(option.plan.cost for option in ranked)
    assert [option.cost for option in ranked] == [option.plan.cost / lowest for option in ranked]

    def peak(fn, **options):
        return autopm.rank_meshes(fn, 4, grid(64, 64, 64), **options)[0].plan.peak_bytes

    def halve(x):
        return x / 2

    assert peak(halve) > peak(halve, donate_argnums=0) == peak(jax.jit(halve, donate_argnums=0))
