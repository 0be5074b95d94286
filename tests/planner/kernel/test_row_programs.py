"""A region's body, as the program for one row."""

import textwrap

import jax
import jax.numpy as jnp
import numpy as np

import autopm
from bench.corpus import _pm
from planner.kernel.program import Load
from planner.lower.particles.by_index import phases_of
from planner.lower.particles.region import Region
from tests.helpers import planned_ops
from tests.planner.passes.printed import f32

SHAPE = (32, 32, 32)


def regions(fn, *args, mesh=(2, 2), **options):
    with jax.enable_x64(False):
        run = autopm.parallelize(fn, autopm.ProcessMesh(mesh), **options)
        return [op for op in planned_ops(run, *args) if isinstance(op, Region)]


def test_a_paint_in_one_dimension():
    def paint(x):
        return jnp.zeros(64).at[jnp.floor(x).astype(np.int32) % 64].add(x / 10)

    (region,) = regions(paint, f32(256), mesh=(1,))
    assert str(region.kernel.program) == textwrap.dedent(
        """\
        for 256 rows of in0: f32[1,256,1], in1: f32[1]
        %0: f32 = in0[0, row, 0]
        %1: f32 = floor %0
        %2: i32 = convert_element_type %1
        %3: i32 = 64
        %4: i32 = rem %2 %3
        %5: i32 = 0
        %6: bool = lt %4 %5
        %7: i32 = add %4 %3
        %8: i32 = select_n %6 %4 %7
        %9: f32 = in1[%5]
        %10: f32 = mul %0 %9
        sum into f32[64]: %10 at %8"""
    )


def test_reads_at_the_same_places_share_their_indices_and_their_route():
    def read(fields, displacement):
        return [_pm.read(field, _pm.lattice(SHAPE) + displacement) for field in fields]

    (region,) = regions(read, [f32(*SHAPE)] * 3, f32(*SHAPE, 3), halo=2)
    program = region.kernel.program
    loads = [
        step for step in program.steps if isinstance(step, Load) and program.operands[step.operand].size > 1000
    ]
    assert (len(loads), len({load.offset for load in loads})) == (24, 8)
    assert [[len(each.grids) for each in phase.messages] for phase in phases_of(region)] == [[3], []]


def test_steps_that_differ_in_their_constants_have_one_program():
    def steps(displacement):
        for length in (0.1, 0.2, 0.3, 0.4):
            displacement = displacement + length * _pm.force(_pm.lattice(SHAPE) + length * displacement, SHAPE)
        return displacement

    kernels = [region.kernel for region in regions(steps, f32(*SHAPE, 3))]
    assert len(kernels) == 5  # each step's read is one region with the next step's paint
    assert kernels[2].program == kernels[3].program and kernels[2].operands != kernels[3].operands


def test_the_phases_for_strays_do_not_grow_with_the_number_of_steps():
    def programs(steps):
        def advect(field, pos):
            for _ in range(steps):
                pos = pos + _pm.read(field, pos)[..., None]
            return pos

        (region,) = regions(advect, f32(*SHAPE), f32(*SHAPE, 3), halo=2)
        return [phase.kernel.program for phase in phases_of(region)]

    few, many = programs(5), programs(10)
    assert (len(few), len(many)) == (6, 11)
    assert set(few) == set(many)
