"""The report shows, stores and loads kinds of op that it has never heard of."""

import dataclasses

import numpy as np

from planner.comm.traffic import Traffic
from planner.ir.graph import Graph, Op
from planner.ir.tensor import Source, Tensor
from planner.kernel.launch import Launch
from planner.report import graphviz, network, page, recorder, storage, summary
from planner.sharding.layout import Layout
from planner.sharding.mesh import ProcessMesh
from planner.sharding.scale import Scale

MESH, SHAPE = ProcessMesh((4,)), (16, 16, 16)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Smooth(Op):
    kind = "smooth"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Sweep(Launch):
    kind = "sweep"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Shuffle(Op):
    kind = "shuffle"
    is_auxiliary = True


def sharded_along(dim):
    layout = Layout.blocks(MESH, SHAPE, [(0,) if each == dim else () for each in range(3)])
    return Tensor(SHAPE, np.dtype("float32"), layout=layout)


def planned():
    given, moved, inner, result = map(sharded_along, (0, 1, 1, 1))
    place = {"source": Source("sim.py", 3), "origin": 0}
    fused = [Smooth(inputs=(a,), outputs=(b,), name="blur", **place) for a, b in ((moved, inner), (inner, result))]
    steps = (
        Shuffle(inputs=(given,), outputs=(moved,), traffic=(Traffic(4096, 1, (0,)),), **place),
        Sweep(inputs=(moved,), outputs=(result,), bodies=(Graph((moved,), tuple(fused), (result,)),), **place),
    )
    graph = Graph((given,), steps, (result,))
    return recorder.record("f", graph, MESH, Scale(16**3), ["x"], ["y"], [], 1, [], 1.0, "", None, lambda x: x)


def test_a_new_collective_is_listed_under_the_op_that_it_serves():
    plan = planned()
    (row,) = summary.rows_of(plan)
    assert (row.ops[0].serves, row.how, row.moved_bytes) == ("blur", "1 exchange", 4096)
    assert plan.ops[0].why.startswith("from [0, -1, -1] to [-1, 0, -1]")


def test_a_new_launch_is_drawn_as_its_source_line_and_not_as_a_loop():
    drawn = network.grouped(planned())
    (line,) = (group for group in drawn.groups if group.ops)
    assert not drawn.loops and len(line.fused) == 2
    assert "blur" in graphviz.to_dot(planned()) and "blur" in page.to_html(planned())


def test_new_ops_are_stored_and_loaded():
    plan = planned()
    assert storage.from_json(storage.to_json(plan), "plan", lambda layout: layout) == plan
    assert [op.is_launch for op in plan.ops] == [False, True, False, False]
