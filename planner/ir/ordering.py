"""Topological orders: of any graph of values, and of a graph's ops once some have been replaced."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

from planner.ir.graph import Graph, Op

Node = TypeVar("Node", bound=Hashable)


def operands_first(
    roots: Iterable[Node], operands: Callable[[Node], Iterable[Node]], known: Container[Node] = ()
) -> Iterator[Node]:
    """Yield the roots and all that they depend on, each once and after its operands, from left to right.

    It keeps its own stack, since a long chain would overflow Python's.

    Args:
        roots: Where the walk starts.
        operands: Returns the nodes that a node depends on.
        known: Nodes that are neither yielded nor entered. The caller may add to it during the walk, as when it
            is the dictionary that collects the nodes' values.
    """
    stack, entered, done = list(roots)[::-1], set[Node](), set[Node]()
    while stack:
        node = stack[-1]
        if node in done or node in known:
            stack.pop()
        elif waiting := [each for each in operands(node) if each not in done and each not in known]:
            assert node not in entered, f"{node!r} depends on its own result."
            entered.add(node)
            stack += reversed(waiting)
        else:
            done.add(stack.pop())
            yield node


def with_replacements(graph: Graph, new: Sequence[Op]) -> Graph:
    """Return the graph in which the `new` ops, given in any order, define their outputs instead of the old ops.

    A new op takes the place of the first old op whose result it computes, and what it needs is moved up before
    it. The others keep their order, effects always do, and ops that are no longer needed are dropped.
    """
    producers = {tensor: op for op in (*graph.ops, *new) for tensor in op.outputs}
    effects = [op for op in graph.ops if op.effectful]
    earlier_effect = {later: [earlier] for earlier, later in itertools.pairwise(effects)}

    def predecessors(op: Op) -> list[Op]:
        return [*earlier_effect.get(op, ()), *(producers[tensor] for tensor in op.reads if tensor in producers)]

    results = [producers[tensor] for tensor in graph.outputs if tensor in producers]
    live = set(operands_first([*effects, *results], predecessors))
    places = (each for op in graph.ops for each in (op, *map(producers.__getitem__, op.outputs)) if each in live)
    return Graph(graph.inputs, tuple(operands_first(places, predecessors)), graph.outputs)
