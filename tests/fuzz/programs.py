"""From a seed to a program, and from a program to a verdict."""

import functools
import inspect
import linecache
import os
import random
import traceback
import warnings
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np

import autopm
from autopm.driver.program import held_bytes
from planner import budget
from planner.passes.rewriting import MemoryPolicy
from planner.pipeline import PASSES
from tests.fuzz import library
from tests.fuzz.draft import NAMESPACE, Draft
from tests.fuzz.hazards import HAZARDS
from tests.fuzz.idioms import IDIOMS
from tests.fuzz.steps import STEPS
from tests.helpers import mesh_of

MESHES = [(2,), (3,), (4,), (5,), (8,), (2, 2), (2, 2), (2, 3), (3, 2), (4, 2), (2, 4), (1, 4), (3, 1)]
MESHES += [(2, 2, 2), (2, 1, 3)]
# XLA may need so many times `peak_bytes`, and so much more for buffers whose size does not follow the arrays'.
MOST_UNDERESTIMATE, FIXED_BYTES = 3, 2**15
LIBRARY = dict(inspect.getmembers(library, inspect.isfunction))


class Program(NamedTuple):
    """`sizes` bounds what went into each result that may have been rounded; the others must be equal."""

    seed: int
    source: str
    arguments: dict
    constants: dict
    sizes: list
    mesh: tuple
    halo: object
    outer_gradient: bool
    kernels: str = "auto"
    skipped: tuple = ()
    memory_policy: MemoryPolicy | None = None
    reach: float | None = None

    def __str__(self):
        given = {**self.arguments, **self.constants}
        types = ", ".join(f"{name}: {x.dtype}{list(x.shape)}" for name, x in given.items())
        order = ", gradient taken outside" if self.outer_gradient else ""
        order += f", {self.kernels} kernels, skipping {','.join(self.skipped) or 'nothing'}"
        order += f", {self.memory_policy!r}" if self.memory_policy else ""
        order += f", reach {self.reach}" * (self.reach is not None)
        return f"# seed {self.seed}, mesh {self.mesh}, halo {self.halo}{order}\n# {types}\n{self.source}"

    def function(self, shard):
        name = f"<program {self.seed}>"
        linecache.cache[name] = (len(self.source), None, self.source.splitlines(True), name)
        namespace = {**NAMESPACE, **LIBRARY, "shard": shard}
        namespace |= {name: jax.numpy.asarray(value) for name, value in self.constants.items()}
        exec(compile(self.source, name, "exec"), namespace)
        return namespace["program"]


def generate(seed):
    d = Draft(seed, random.Random(f"mesh {seed}").choice(MESHES))
    d.traced |= LIBRARY
    d.differentiated |= d.has_idioms and d.chance(0.25)

    def write():
        kinds = (None,) * 8 + ("int32", "int16", "uint8", "bool") + (() if d.wild else ("complex128",))
        d.values.append(d.fresh(d.shape(), None if d.differentiated else d.one_of(*kinds)))
        wanted = d.between(1, 2) if d.differentiated else d.between(2, 4)
        steps = (*STEPS, *HAZARDS * d.has_hazards)
        if d.has_idioms:
            steps, wanted = (*steps, *IDIOMS * 16), d.between(1, 2)
        while wanted:
            wanted -= d.attempt(d.one_of(*steps))

    jax.eval_shape(write)
    results = [value for value in d.values if value.name not in d.read]
    floats = [value.name for value in results if value.kind in "fc"]
    gradient = d.differentiated and floats and any(x.dtype.kind == "f" for x in d.arguments.values())
    returned = f"score({', '.join(floats)})" if gradient else f"[{', '.join(value.name for value in results)}]"
    source = "\n    ".join([f"def program({', '.join(d.arguments)}):", *d.lines, f"return {returned}\n"])
    sizes = None if gradient else [None if value.exact else 2**value.bits.whole for value in results]
    halo = d.one_of("auto", 0, 0, 1, 1, 2, 3, (2, 0, 1))
    outer, kernels = bool(gradient) and d.chance(0.3), d.one_of("native", "native", "xla")
    share = d.one_of(0, 0, 0.1, 0.5)
    skipped = tuple(name for name, each in PASSES.items() if not each.is_required and d.chance(share))
    memory_policy = None
    if d.has_idioms and d.chance(0.7 if gradient else 0.15):
        memory_policy = MemoryPolicy(d.chance(0.9), d.chance(0.2), d.one_of(None, None, 1, 2, 3), d.chance(0.4))
    reach = d.one_of(None, None, None, 0.0, 0.5, 3.0, 100.0) if d.has_idioms else None
    options = halo, outer, kernels, skipped, memory_policy, reach
    return Program(seed, source, d.arguments, d.constants, sizes, d.mesh, *options)


class Verdict(NamedTuple):
    """`gathers` says where an op reads a large array that was gathered for it; `fault` is empty if all is well."""

    fault: str = ""
    gathers: tuple = ()
    differentiated: bool = False


def judge(program):
    args = list(program.arguments.values())
    transform = lambda fn: fn  # noqa: E731
    if program.sizes is None:
        transform = functools.partial(jax.grad, argnums=[i for i, x in enumerate(args) if x.dtype.kind == "f"])
    single = transform(program.function(lambda x, _: x))
    try:
        want = jax.jit(single)(*args)
    except ZeroDivisionError:  # JAX's own gradient of a transform of no points
        return Verdict(differentiated=True)
    distribute = functools.partial(
        autopm.parallelize,
        mesh=mesh_of(*program.mesh),
        halo=program.halo,
        kernels=program.kernels,
        reach=program.reach,
    )
    if program.memory_policy:
        distribute = functools.partial(distribute, memory_limit=2**40)
    fn = program.function(autopm.shard_tensor)
    try:
        with (
            warnings.catch_warnings(),
            mock.patch.dict(os.environ, AUTOPM_SKIP_PASSES=",".join(program.skipped)),
            # No limit would lead to every way of saving memory, so the way is dictated.
            mock.patch.object(budget, "as_compiled", lambda _, plan, *__: plan(program.memory_policy)),
        ):
            warnings.simplefilter("ignore")
            run = distribute(fn if program.outer_gradient else transform(fn))
            got = (transform(run) if program.outer_gradient else run)(*args)
            planned = run._prepare(args, {}).program
            gathers, estimate, held = _gathers(planned), planned.planned.peak_bytes, _held_bytes(planned, args)
        assert held <= MOST_UNDERESTIMATE * estimate + FIXED_BYTES, (
            f"peak_bytes is {estimate}, but XLA needs {held}"
        )
        try:
            _compare(program, got, want)
        except AssertionError:
            # XLA's optimiser is sometimes wrong itself, as on nested dynamic slices that clamp. Op by op decides.
            _compare(program, got, single(*map(jax.numpy.asarray, args)))
    except Exception:
        return Verdict(traceback.format_exc(limit=-5))
    return Verdict("", gathers, program.sizes is None)


def _held_bytes(program, args):
    """Lowered as the call was, so that JAX's caches spare a second compilation."""
    with program.context():
        return held_bytes(program.executable.lower(*program.placed(args), *program.constants).compile())


def _compare(program, got, want):
    single = "float32" in program.source or any(x.dtype == np.float32 for x in program.arguments.values())
    single |= any(x.dtype == np.float32 for x in program.constants.values())
    for i, (ours, theirs) in enumerate(zip(got, want, strict=True)):
        ours, theirs, name = np.asarray(ours), np.asarray(theirs), f"result {i}"
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), name
        size = 256 if program.sizes is None else program.sizes[i]
        if size is None:
            np.testing.assert_array_equal(ours, theirs, name)
            if ours.dtype.kind == "f":
                np.testing.assert_array_equal(*(np.signbit(x[x == 0]) for x in (ours, theirs)), f"zeros of {name}")
        else:
            size = max(size, np.abs(theirs[np.isfinite(theirs)]).max(initial=0))
            np.testing.assert_allclose(ours, theirs, 0, size * (1e-5 if single else 1e-12), err_msg=name)


def _gathers(program):
    """Gathers for a result that no mesh axis divides, or for an annotation that asks for one, do not count."""
    scale, gathered, readers = program.scale, set(), []
    for op, _ in program.partitioned.graph.walk():
        if op.kind == "reshard":
            spreads = op.output.layout.replicas > op.inputs[0].layout.replicas and not op.inputs[0].layout.partial
            if scale.is_large(op.output.size) and (spreads or op.inputs[0] in gathered):
                gathered.add(op.output)
        elif op.implementation != "annotated" and not gathered.isdisjoint(op.inputs):
            has_rule = op.can_split or op.kind in ("region", "stray_exchange")  # these are made after splitting
            readers.append(op.name if has_rule else f"{op.name} (no rule)")
    return tuple(dict.fromkeys(readers))
