"""A function's graph as a pass finds it and as it leaves it, with no other pass in between."""

import dataclasses
import textwrap

import jax
import numpy as np

import autopm
from planner import pipeline
from planner.ir.printer import show
from planner.passes import order

CANONICALIZERS = [each.name for each in order.BEFORE_LAYOUTS if each.canonicalizer]


def f32(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def i32(*shape):
    return jax.ShapeDtypeStruct(shape, np.int32)


def around(name, fn, *args, mesh=(2, 2), **options):
    """The printed graph before and after a pass. Any pass but a canonicalizer gets a canonicalized graph."""
    with jax.enable_x64(False):
        program = autopm.parallelize(fn, autopm.ProcessMesh(mesh), **options)._prepare(args, {}).program
        graph, context = program.imported.graph, program.optimised.context
    context = dataclasses.replace(context, scale=program.imported.scale)

    def after(graph, names):
        return order.run([pipeline.PASSES[each] for each in names], graph, context)

    if name == "prune":
        return show(graph), show(after(graph, [name]))
    first = ["prune"] if name in CANONICALIZERS else [*CANONICALIZERS, "prune"]
    return show(after(graph, first)), show(after(graph, [*first, name, "prune"]))


def assert_rewrites(found, before, after):
    assert found == tuple(textwrap.dedent(text).strip() for text in (before, after))


def assert_keeps(found):
    assert found[0] == found[1]
