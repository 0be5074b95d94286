"""The verifier refuses malformed graphs and names the pass at fault; the dump shows each pass's result."""

import numpy as np
import pytest

from planner.ir import ops
from planner.ir.graph import Graph
from planner.ir.tensor import Tensor
from planner.ir.verifier import InvalidGraph, verify
from planner.passes import order
from planner.passes.rewriting import Context, graph_pass
from planner.passes.simplify.prune import prune
from planner.sharding.mesh import ProcessMesh
from planner.sharding.scale import Scale

CONTEXT = Context(scale=Scale(32), mesh=ProcessMesh((2,)))


def tensor(*shape, dtype="float32"):
    return Tensor(shape, np.dtype(dtype))


X, Y, Z, PORT, FLAG = tensor(4, 8), tensor(4, 8), tensor(4, 8), tensor(4, 8), tensor(dtype="int32")


def negated(x, y):
    return ops.Elementwise("neg", inputs=(x,), outputs=(y,))


def only(op):
    return Graph(tuple(dict.fromkeys(op.reads)), (op,), op.outputs)


def scan(body, *stacks):
    return ops.Scan(1, 3, inputs=(X,), outputs=(Z, *stacks), bodies=(body,))


BODY = Graph((PORT,), (negated(PORT, Y),), (Y,))
FAULTS = {
    "defined twice": Graph((X,), (negated(X, Y), negated(X, Y)), (Y,)),
    "before it is defined": Graph((X,), (negated(Y, Z), negated(X, Y)), (Z,)),
    "outside the body": Graph((X,), (scan(BODY),), (Y,)),
    "does not broadcast": only(negated(X, tensor(8, 4))),
    "another dtype": only(negated(X, tensor(4, 8, dtype="int32"))),
    "does not follow": only(ops.Transpose((1, 0), inputs=(X,), outputs=(Y,))),
    "not an integer": only(ops.Take((None, 1), inputs=(X, Y), outputs=(Z,))),
    "a carry changes": Graph((X, FLAG), (scan(Graph((PORT,), (), (FLAG,))),), (Z,)),
    "each iteration": only(scan(Graph((PORT,), (), (PORT, PORT)), tensor(2, 4, 8))),
    "a branch": only(ops.Cond(inputs=(FLAG,), outputs=(Z,), bodies=(Graph((), (), (X,)), Graph((), (), (FLAG,))))),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_malformed_graph_is_refused(message):
    with pytest.raises(InvalidGraph, match=message):
        verify(FAULTS[message])


def test_the_pass_at_fault_is_named(monkeypatch):
    @graph_pass
    def reverse(graph, context):
        return Graph(graph.inputs, graph.ops[::-1], graph.outputs)

    graph = Graph((X,), (negated(X, Y), negated(Y, Z)), (Z,))
    monkeypatch.setenv("AUTOPM_VERIFY", "0")
    assert order.run([prune, reverse], graph, CONTEXT).ops == graph.ops[::-1]
    monkeypatch.setenv("AUTOPM_VERIFY", "1")
    with pytest.raises(InvalidGraph, match="The pass reverse made an invalid graph"):
        order.run([prune, reverse, prune], graph, CONTEXT)


def test_the_graph_is_dumped_after_each_pass(monkeypatch, tmp_path):
    monkeypatch.setenv("AUTOPM_DUMP", str(tmp_path / "graphs"))
    order.run([prune], Graph((X,), (negated(X, Y), negated(Y, Z)), (Y,)), CONTEXT)
    files = sorted((tmp_path / "graphs").iterdir())
    assert [(each.name[4:], each.read_text().count("neg")) for each in files] == [
        ("00-input.txt", 2),
        ("01-prune.txt", 1),
    ]
