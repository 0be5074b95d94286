"""The solver against brute force."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import autopm
from planner.comm.costs import Costs
from planner.ir.dims import Einsum
from planner.ir.graph import Graph
from planner.ir.ops import Bind
from planner.ir.primitive import Primitive
from planner.ir.tensor import Tensor
from planner.sharding.mesh import ProcessMesh
from planner.sharding.scale import Scale
from planner.sharding.target import Target
from planner.solver import problem
from planner.solver.candidates import Candidates
from planner.solver.elimination import minimise
from planner.solver.neighbourhood import ops_around
from planner.solver.solve import solve
from planner.solver.strategies import strategy_of
from tests.helpers import assert_same, noise
from tests.planned import grid


def random_tables(rng, count, links):
    domains = rng.integers(1, 5, count).tolist()
    scopes = [rng.choice(count, rng.integers(1, min(count, 3) + 1), replace=False) for _ in range(links)]
    scopes = [tuple(sorted(scope.tolist())) for scope in scopes]
    return domains, {scope: rng.integers(0, 50, [domains[v] for v in scope]).astype(float) for scope in scopes}


def all_costs(domains, tables):
    """The cost of every assignment, with one dimension for each variable."""
    total = np.zeros(domains)
    for scope, table in tables.items():
        total += table.reshape([size if variable in scope else 1 for variable, size in enumerate(domains)])
    return total


def test_elimination_is_exact():
    for seed in range(300):
        rng = np.random.default_rng(seed)
        domains, tables = random_tables(rng, rng.integers(1, 9), rng.integers(0, 16))
        costs = all_costs(domains, tables)
        assert costs[tuple(minimise(domains, tables))] == costs.min(), seed


def test_ties_go_to_the_first_value():
    assert minimise([3, 2, 4], {(0, 1): np.ones((3, 2))}) == [0, 0, 0]


@pytest.mark.parametrize("limit", [1, 16])
def test_past_the_limit_no_single_change_is_better_and_little_is_lost(limit):
    regrets = []
    for seed in range(200):
        domains, tables = random_tables(np.random.default_rng(seed), 8, 16)
        costs, values = all_costs(domains, tables), minimise(domains, tables, limit)
        assert values == minimise(domains, tables, limit)
        for variable in range(len(domains)):
            assert costs[tuple(values)] == costs[(*values[:variable], slice(None), *values[variable + 1 :])].min()
        regrets.append((costs[tuple(values)] - costs.min()) / (costs.mean() - costs.min()))
    assert 0 < np.mean(regrets) < 0.15  # 0 is exact, and 1 is a random guess


def test_a_variable_with_many_neighbours_is_still_exact():
    rng = np.random.default_rng(0)
    tables = {(0, leaf): rng.random((4, 3)) for leaf in range(1, 100)}
    values = minimise([4] + [3] * 99, tables)
    found = sum(table[values[0], values[leaf]] for (_, leaf), table in tables.items())
    assert found == pytest.approx(sum(table.min(1) for table in tables.values()).min())


def bound(inputs, output, labels):
    return Bind(Primitive("step", None, (), {}), labels, inputs=tuple(inputs), outputs=(output,))


def random_graph(rng, shape, count):
    """Sums, transposes, and ops that need one dimension whole, on grids."""
    tensors, ops, dims = [Tensor(shape, np.dtype("f4"), parameter=True)], [], tuple(range(len(shape)))
    for _ in range(count):
        x, kind = (
            tensors[-1 - rng.integers(min(2, len(tensors)))],
            rng.choice(["add", "transpose", "whole", "whole"]),
        )
        inputs, order = [x], dims
        if kind == "add":
            inputs.append(rng.choice([tensor for tensor in tensors if tensor.shape == x.shape]))
        elif kind == "transpose":
            order = tuple(rng.permutation(dims).tolist())
        whole = rng.choice(dims) if kind == "whole" else None
        labels = [tuple(None if dim == whole else dim for dim in side) for side in (dims, order)]
        tensors.append(Tensor(tuple(x.shape[dim] for dim in order), x.dtype))
        ops.append(bound(inputs, tensors[-1], Einsum((labels[0],) * len(inputs), (labels[1],))))
    return Graph((tensors[0],), tuple(ops), (tensors[-1],))


def solved(graph, mesh, rng):
    scale = Scale(graph.inputs[0].size)
    candidates, costs = Candidates(graph, mesh, scale, None), Costs(mesh, scale)
    ends = [[rng.choice(candidates.at_boundary(side[0].shape))] for side in (graph.inputs, graph.outputs)]
    return solve(graph, candidates, costs, Target(mesh), *ends), candidates, costs


@pytest.mark.parametrize(("sizes", "shape"), [((4,), (16, 12, 20)), ((2, 2), (16, 16, 16)), ((4, 2), (16, 12))])
def test_the_problems_of_random_graphs_are_solved_exactly(sizes, shape, monkeypatch):
    sizes_seen = []

    def checked(domains, tables):
        values, costs = minimise(domains, tables), all_costs(domains, tables)
        assert costs[tuple(values)] == pytest.approx(costs.min(), rel=1e-12)
        sizes_seen.append(costs.size)
        return values

    monkeypatch.setattr(problem, "minimise", checked)
    for seed in range(40):
        rng = np.random.default_rng(seed)
        solved(random_graph(rng, shape, 5), ProcessMesh(sizes), rng)
    assert len(sizes_seen) >= 40 and max(sizes_seen) > 20


def excess(graph, mesh, rng):
    """The solver's cost over the least of all: every placement of every op is tried, and none follows another."""
    solution, candidates, costs = solved(graph, mesh, rng)

    def cost(chosen):
        held = {graph.inputs[0]: solution.layouts[graph.inputs[0]]}
        wanted = {(graph.outputs[0], solution.results[graph][0])}
        for op, placement in zip(graph.ops, chosen):
            held[op.output] = placement.outputs[0]
            wanted.update(zip(op.inputs, placement.inputs))
        holding = sum(costs.holding(layout, 4) for layout in held.values())
        return holding + sum(costs.resharding(held[tensor], layout, 4) for tensor, layout in wanted)

    options = [dict.fromkeys(filter(None, strategy_of(op).candidates(candidates))) for op in graph.ops]
    return cost([solution.placements[op][1] for op in graph.ops]) / min(map(cost, itertools.product(*options)))


@pytest.mark.parametrize(("sizes", "shape"), [((4,), (16, 16, 16)), ((2, 2), (16, 16, 16)), ((4, 2), (16, 16))])
def test_the_solver_against_every_choice_of_placements(sizes, shape):
    for seed in range(40):
        rng = np.random.default_rng(seed)
        assert excess(random_graph(rng, shape, 3), ProcessMesh(sizes), rng) == pytest.approx(1), seed


@pytest.mark.parametrize("readers", [2, 5, 25])
def test_readers_that_want_one_layout_share_one_reshard(readers):
    def mix(x):
        y = x
        for i in range(readers):
            y = y * jnp.sin(x + i) + (x * i).transpose(2, 0, 1)
        return y

    plan = autopm.parallelize(mix, autopm.ProcessMesh((32, 32))).plan(grid(256, 256, 256))
    block = 256**3 * 4 // 32**2
    assert 0 < plan.moved_bytes <= 4 * block
    assert_same(mix, noise(8, 8, 8))


def test_the_ops_around_a_tensor_are_the_nearest_and_stop_at_a_larger_one():
    tensors = [Tensor((size,), np.dtype("f4")) for size in (8, 64, 8, 8, 8, 8, 8)]
    ops = [bound([a], b, Einsum(((None,),), ((None,),))) for a, b in itertools.pairwise(tensors)]
    graph = Graph((tensors[0],), tuple(ops), (tensors[-1],))
    assert ops_around(graph, [tensors[3]], tensors, 8) == set(ops[2:])
    assert ops_around(graph, [tensors[4]], tensors, 2) == set(ops[3:5])
    assert ops_around(graph, [tensors[1]], tensors, 8) == set(ops)


def test_a_choice_with_more_than_64_neighbours():
    def counts(values, start, at):
        return sum(jnp.zeros(8).at[values[start[at + k]].astype(int)].add(1.0) for k in range(40))

    values, indices = (jax.ShapeDtypeStruct((2**21,), dtype) for dtype in ("float32", "int32"))
    assert autopm.parallelize(counts, autopm.ProcessMesh((1, 1))).plan(values, indices, indices).moved_bytes == 0
