"""Generates the program of a seed, and judges whether autopm runs it correctly."""

import inspect
import itertools
import linecache
import random
import traceback
from typing import NamedTuple

import jax

import autopm
from planner.passes.rewriting import MemoryPolicy
from planner.pipeline import PASSES
from tests.fuzz import library
from tests.fuzz.comparison import GRADIENT, Settings, Tolerance, compare
from tests.fuzz.hazards import HAZARDS
from tests.fuzz.idioms import IDIOMS
from tests.fuzz.neighbours import interaction
from tests.fuzz.order import streaming
from tests.fuzz.sorts import sorting
from tests.fuzz.stencils import stencil_chain
from tests.fuzz.steps import STEPS
from tests.fuzz.themes import theme_of
from tests.fuzz.writer import NAMESPACE, Writer

MESHES = [(2,), (3,), (4,), (5,), (8,), (2, 2), (2, 2), (2, 3), (3, 2), (4, 2), (2, 4), (1, 4), (3, 1)]
MESHES += [(2, 2, 2), (2, 1, 3), (1,)]
# Without exchanges to interrupt them, stencils and inner loops fuse into the longest kernels.
MESHES_FOR_KERNELS = [*MESHES, *[(1,), (1, 1)] * 3, (2,), (2, 1)]
# A program of one of these themes is a single step, which makes its own inputs.
WHOLE_PROGRAMS = {"neighbours": interaction, "sorts": sorting, "order": streaming}
LIBRARY = dict(inspect.getmembers(library, inspect.isfunction))
# These ops need no rule for splitting, since lowering adds them once the layouts are chosen.
ADDED_AFTER_SPLITTING = ("region", "stray_exchange", "count_once")


class Program(NamedTuple):
    """A random program, with its inputs and the way to run it.

    Attributes:
        title: Its seed and theme, from which it can be generated again.
        source: The source of a function called `program`.
        arguments: The function's arguments, by name.
        constants: The arrays that it closes over, by name.
        tolerances: A `Tolerance` for each result, or one for all.
        settings: How it is parallelised.
    """

    title: str
    source: str
    arguments: dict
    constants: dict
    tolerances: list | Tolerance
    settings: Settings

    def __str__(self):
        given = {**self.arguments, **self.constants}
        types = ", ".join(f"{name}: {x.dtype}{list(x.shape)}" for name, x in given.items())
        return f"# {self.title}\n# {self.settings}\n# {types}\n{self.source}"

    def function(self, shard):
        """Compiles the source, in which the name `shard` stands for the given function."""
        name = f"<{self.title}>"
        linecache.cache[name] = (len(self.source), None, self.source.splitlines(True), name)
        namespace = {**NAMESPACE, **LIBRARY, "shard": shard}
        namespace |= {name: jax.numpy.asarray(value) for name, value in self.constants.items()}
        exec(compile(self.source, name, "exec"), namespace)
        return namespace["program"]


def generate(seed, theme=None, kernels=None):
    """The program of a seed. The seed also chooses the theme and the back end, unless they are given."""
    theme = theme or theme_of(seed)
    has_kernels = theme in ("stencils", "neighbours")
    d = Writer(seed, random.Random(f"mesh {seed}").choice(MESHES_FOR_KERNELS if has_kernels else MESHES))
    d.traced |= LIBRARY
    d.differentiated |= theme == "idioms" and d.chance(0.2)
    jax.eval_shape(lambda: _write(d, theme))
    results = [value for value in d.values if value.name not in d.read]
    floats = [value.name for value in results if value.kind in "fc"]
    gradient = bool(d.differentiated and floats and any(x.dtype.kind == "f" for x in d.arguments.values()))
    returned = f"score({', '.join(floats)})" if gradient else f"[{', '.join(value.name for value in results)}]"
    source = "\n    ".join([f"def program({', '.join(d.arguments)}):", *d.lines, f"return {returned}\n"])
    tolerances = [Tolerance(None if v.exact else 2**v.bits.whole, d.has_open_zeros(v)) for v in results]
    title, settings = f"seed {seed}, {theme}", _settings(d, theme, gradient)
    settings = settings._replace(kernels=kernels or settings.kernels)
    return Program(title, source, d.arguments, d.constants, GRADIENT if gradient else tolerances, settings)


def _write(d, theme):
    def add(count, steps):
        for attempts in itertools.count(1):
            if not count:
                return
            count -= d.attempt(d.one_of(*steps))
            if attempts % 200 == 0:  # the values at hand may suit no step at all
                d.values.append(d.fresh(d.shape(), None))

    if theme in WHOLE_PROGRAMS:
        d.annotating = 0.25
        while not d.attempt(WHOLE_PROGRAMS[theme]):
            pass
        return
    if theme != "stencils" or d.chance(0.1):
        kinds = (None,) * 8 + ("int32", "int16", "uint8", "bool") + (() if d.wild else ("complex128",))
        d.values.append(d.fresh(d.shape(), None if d.differentiated else d.one_of(*kinds)))
    if theme == "primitives":
        add(d.one_of(1, 1, 2) if d.differentiated else d.one_of(1, 2, 2, 2, 3, 4), (*STEPS, *HAZARDS))
    elif theme == "idioms":
        add(d.one_of(1, 1, 1, 2), (*STEPS, *HAZARDS, *IDIOMS * 16))
    else:  # some chains read from another kind of step, or feed one
        add(len(d.values), STEPS)
        while not d.attempt(stencil_chain):
            d.values.clear()
        add(int(d.chance(0.1)), STEPS)


def _settings(d, theme, gradient):
    share = d.one_of(0, 0, 0.1, 0.5) if theme in ("primitives", "idioms") else d.one_of(0, 0, 0, 0.1)
    memory_policy = None
    if d.chance((0.7 if theme == "idioms" else 0.2) if gradient else 0.1):
        memory_policy = MemoryPolicy(d.chance(0.9), d.chance(0.2), d.one_of(None, None, 1, 2, 3), d.chance(0.4))
    return Settings(
        d.mesh,
        halo=d.one_of("auto", 0, 0, 1, 1, 2, 3, (2, 0, 1)),
        kernels="xla" if d.chance(0.12 if theme == "stencils" else 0.33) else "native",
        reach=d.one_of(None, None, None, None, 0.0, 0.5, 3.0, 100.0),
        gradient=("outside" if d.chance(0.3) else "inside") if gradient else None,
        skipped=tuple(name for name, each in PASSES.items() if not each.is_required and d.chance(share)),
        memory_policy=memory_policy,
        tiny_buffers=d.chance(0.9 if theme == "order" else 0.6 if theme in WHOLE_PROGRAMS else 0.3),
    )


class Verdict(NamedTuple):
    """What became of a program.

    Attributes:
        fault: The traceback of what went wrong, or "" if all is well.
        gathers: The names of the ops for which a large array was gathered.
        differentiated: Whether gradients were compared.
        features: What was tried: the back ends, and the kinds of op in the plan.
    """

    fault: str = ""
    gathers: tuple = ()
    differentiated: bool = False
    features: tuple = ()


def judge(program):
    fn, reference = program.function(autopm.shard_tensor), program.function(lambda x, _: x)
    args = list(program.arguments.values())
    single_precision = any(name in str(program) for name in ("float32", "complex64"))
    try:
        compiled = compare(fn, args, program.settings, program.tolerances, single_precision, reference)
        if compiled is None:
            return Verdict()
        kinds = sorted({op.kind for op, _ in compiled.graph.walk()})
        features = (*program.settings.back_ends, *kinds)
        return Verdict("", _gathers(compiled), bool(program.settings.gradient), features)
    except Exception:
        return Verdict(traceback.format_exc(limit=-5))


def _gathers(program):
    """The ops for which a large array was gathered.

    A gather does not count if it is for a result that no mesh axis divides, or if an annotation asks for it.
    """
    scale, gathered, readers = program.imported.scale, set(), []
    for op, _ in program.graph.walk():
        if op.kind == "reshard":
            spreads = op.output.layout.replicas > op.inputs[0].layout.replicas and not op.inputs[0].layout.partial
            if scale.is_large(op.output.size) and (spreads or op.inputs[0] in gathered):
                gathered.add(op.output)
        elif op.implementation != "annotated" and not gathered.isdisjoint(op.inputs):
            has_rule = op.can_split or op.kind in ADDED_AFTER_SPLITTING
            readers.append(op.name if has_rule else f"{op.name} (no rule)")
    return tuple(dict.fromkeys(readers))
