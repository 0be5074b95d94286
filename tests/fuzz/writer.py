"""Writes a program line by line, under a trace that gives each line its shape and type.

A difference from one device must mean a fault, and never rounding that a comparison or a sort has amplified. So
inputs are small multiples of 1/4, each value knows how many bits it may need, and only exact values are passed to
discontinuous ops.
"""

import math
import random
import re
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# The number of fraction bits that marks a value as rounded: more than any type has.
ROUNDED = 1000
NAMESPACE = {"jax": jax, "jnp": jnp, "lax": lax, "np": np}
SIZES = (1, 2, 3, 4, 4, 5, 6, 6, 7, 8, 8, 8, 11, 12, 13, 16, 16, 24)
MAX_SIZE = 6000


class Unfit(Exception):
    """Raised when a step does not suit the values at hand. The writer then tries another."""


def require(condition):
    if not condition:
        raise Unfit


class Bits(NamedTuple):
    """A bound on the bits that a value needs. `a | b` covers either value, and `a * b` their product.

    Attributes:
        whole: Magnitudes are at most 2**whole.
        fraction: Values are multiples of 2**-fraction.
    """

    whole: float
    fraction: float

    def __or__(self, other):
        return Bits(max(self.whole, other.whole), max(self.fraction, other.fraction))

    def __mul__(self, other):
        return Bits(self.whole + other.whole, self.fraction + other.fraction)

    def summed(self, count):
        """The bound for a sum of `count` such values."""
        return Bits(self.whole + math.log2(max(count, 1)), self.fraction)

    def rounded(self):
        return Bits(self.whole, ROUNDED)


class Value(NamedTuple):
    """A variable of the program. In an f-string it stands for its name.

    Attributes:
        name: Its name in the source.
        shape: Its shape.
        dtype: Its element type.
        bits: A bound on the bits that its elements need.
    """

    name: str
    shape: tuple
    dtype: Any
    bits: Bits

    def __format__(self, _):
        return self.name

    @property
    def ndim(self):
        return len(self.shape)

    @property
    def size(self):
        return math.prod(self.shape)

    @property
    def kind(self):
        """NumPy's letter for the kind of type, or "h" for bfloat16, which only stencil chains take."""
        return "h" if self.dtype == jnp.bfloat16 else self.dtype.kind

    @property
    def exact(self):
        """Whether the type holds the value without rounding, in whatever order it is computed."""
        return self.kind in "biu" or sum(self.bits) <= jnp.finfo(self.dtype).nmant


class Origin(NamedTuple):
    """What a value was computed from. A value inherits both facts from everything that its line names.

    Attributes:
        varies: Whether it depends on an argument. If not, XLA may fold it into a constant.
        open_zeros: Whether the sign of its zeros is left open, because a sum or a hidden mask went into it.
    """

    varies: bool = False
    open_zeros: bool = False


class Writer:
    """A program that is being written, and the random choices that shape it. Steps call it `d`.

    Attributes:
        rng: The source of choices about the program.
        data: The source of the inputs' values.
        mesh: The shape of the mesh.
        wild: Whether inputs hold NaN and infinities. Then nothing may be rounded, as 1e-17 × inf is not 0 × inf.
        differentiated: Whether the program's gradient will be taken.
        annotating: How often inputs and results are annotated, relative to the usual share.
        float: The usual floating-point type.
        lines: The function's body so far.
        values: The results of the steps so far. Those that no later step has read are returned.
        arguments: The function's arguments, by name.
        constants: The arrays that it closes over, by name.
        read: The names of the values that steps have read.
        traced: The namespace in which lines are evaluated, with a tracer for each variable.
        origins: The `Origin` of each name.
    """

    def __init__(self, seed, mesh):
        self.rng, self.data, self.mesh = random.Random(seed), np.random.default_rng(seed), mesh
        self.wild, self.differentiated = self.chance(0.3), self.chance(0.25)
        self.float = np.dtype(self.one_of("float64", "float64", "float32"))
        self.lines, self.values, self.arguments, self.constants, self.read = [], [], {}, {}, set()
        self.traced = {**NAMESPACE, "shard": lambda x, _: x}
        self.origins, self.annotating = {}, 1.0

    def chance(self, probability):
        return self.rng.random() < probability

    def one_of(self, *options):
        return self.rng.choice(options)

    def between(self, low, high):
        require(low <= high)
        return self.rng.randint(low, high)

    def some(self, items, least=0):
        """A sorted random subset of at least `least` items."""
        items = list(items)
        return tuple(sorted(self.rng.sample(items, self.between(least, len(items)))))

    def shuffled(self, items):
        return tuple(self.rng.sample(list(items), len(items)))

    def dim(self, x):
        return self.between(0, x.ndim - 1)

    def shape(self, rank=None, most=1200):
        rank = self.one_of(1, 2, 2, 3, 3, 3, 4) if rank is None else rank
        while True:
            shape = tuple(0 if self.chance(0.015) else self.one_of(*SIZES) for _ in range(rank))
            if rank == 1 and self.chance(0.6):
                shape = (self.one_of(31, 48, 64, 97, 120, 216),)
            if math.prod(shape) <= most:
                return shape

    def given(self, array, bits, constant=False):
        """Makes `array` a new argument, or occasionally a constant that the function closes over."""
        table = self.constants if constant or self.chance(0.12) else self.arguments
        name = f"{'c' if table is self.constants else 'a'}{len(self.arguments) + len(self.constants)}"
        table[name], self.traced[name] = array, jnp.zeros(array.shape, array.dtype)
        self.origins[name] = Origin(varies=table is self.arguments)
        value = Value(name, array.shape, array.dtype, bits)
        return self.annotated(value) if array.ndim and self.chance(0.25 * self.annotating) else value

    def fresh(self, shape, dtype=None, tame=False):
        """A new input of random values. In a wild program it has NaN or infinities, unless it is `tame`."""
        dtype = np.dtype(dtype or self.float)
        quarters = np.asarray(self.data.integers(-12, 13, shape))
        if dtype.kind in "biu":
            return self.given(np.asarray(quarters > 0 if dtype.kind == "b" else quarters, dtype), Bits(8, 0))
        is_half = dtype == jnp.bfloat16  # its few bits leave room for sums only if the inputs are small integers
        array = np.asarray(quarters % 5 - 2 if is_half else quarters / 4).astype(dtype)
        if dtype.kind == "c":
            array += 1j * self.data.integers(-3, 4, shape)
        if self.wild and not tame and array.size:
            for _ in range(self.between(1, 3)):
                array.flat[self.data.integers(array.size)] = self.one_of(np.nan, np.inf, -np.inf)
        return self.given(array, Bits(1, 0) if is_half else Bits(3, 2))

    def indices(self, shape, extents, inside=False):
        """A new input of indices below `extents`. Unless `inside` is set, some are out of range."""
        dtype = np.dtype(self.one_of("int32", "int32", "int64", "int16", "uint8", "uint32"))
        array = np.asarray(self.data.integers(0, np.maximum(extents, 1), shape))
        if not inside:
            far = self.data.choice([-1, -2, -40, 1, 2, 30, np.iinfo(dtype).max // 2], shape)
            array = np.where(self.data.random(shape) < 0.15, np.where(far < 0, far, far + extents - 1), array)
        if dtype == np.uint32:  # from 2³¹ on, XLA reads a constant start as negative, and a computed one not
            array = array % 2**31
        array, known = np.asarray(array).astype(dtype), len(self.constants)
        value = self.given(array, Bits(64, 0))
        if dtype == np.int64 and len(self.constants) > known:  # autopm refuses a constant that JAX would wrap
            np.minimum(array, 2**30, out=array)
        return value

    def pick(self, kinds="biufc", exact=False, rank=0, filled=False):
        """An earlier value that meets the conditions. It is mostly the newest, so that programs are deep."""
        fitting = [
            v
            for v in self.values
            if v.kind in kinds and v.ndim >= rank and (v.exact or not exact) and (v.size or not filled)
        ]
        require(fitting)
        value = fitting[-1] if self.chance(0.7) else self.rng.choice(fitting)
        self.read.add(value.name)
        return value

    def like(self, x, shape=None, exact=False):
        """Another value of the type of `x`: often an earlier one, and otherwise a new input."""
        shape = x.shape if shape is None else tuple(shape)
        same = [v for v in self.values if (v.shape, v.dtype) == (shape, x.dtype) and (v.exact or not exact)]
        return self.rng.choice(same) if same and self.chance(0.6) else self.fresh(shape, x.dtype)

    def annotated(self, x):
        """Pins `x` to a layout. It is mostly a usual one, as resharding between odd ones compiles slowly."""
        owners, axes = [[] for _ in x.shape], range(len(self.mesh))
        long = [own for own, size in zip(owners, x.shape) if 3 * size >= max(x.shape)]
        usual = self.chance(0.65)
        for axis in axes if usual else self.shuffled(axes):
            if owners and usual:
                long[min(axis, len(long) - 1)].append(axis)
            elif owners and self.chance(0.85):
                self.rng.choice(owners).append(axis)
        mapping = [tuple(own) if len(own) > 1 else own[0] if own else -1 for own in owners]
        return self.let(f"shard({x}, {mapping})", x.bits)

    def let(self, source, bits, open_zeros=False):
        """Adds the line `name = source`, and returns the new value. Raises `Unfit` if JAX refuses the line.

        `open_zeros` says that the line leaves the sign of a zero open, as a sum does.
        """
        try:
            result = eval(source, self.traced)
        except (TypeError, ValueError, IndexError, ArithmeticError) as error:
            raise Unfit from error
        value = Value(f"v{len(self.lines)}", result.shape, np.dtype(result.dtype), bits)
        if value.kind in "biu":  # integers may wrap round, and then be anything
            width = 1 if value.kind == "b" else 8 * value.dtype.itemsize
            value = value._replace(bits=Bits(width if value.kind == "u" else min(bits.whole, width), 0))
        require(value.size <= MAX_SIZE and value.ndim <= 5)
        require(value.exact or (not self.wild and bits.whole < jnp.finfo(value.dtype).nmant - 9))
        self.lines.append(f"{value} = {source}")
        self.traced[value.name] = result
        origins = [self.origins[name] for name in re.findall(r"\b[acfpv]\d+\b", source)]
        open_zeros = value.kind not in "biu" and (open_zeros or any(each.open_zeros for each in origins))
        self.origins[value.name] = Origin(any(each.varies for each in origins), open_zeros)
        return value

    def let_several(self, source, count, bits):
        """As `let`, for a source that gives a list of `count` arrays, whose zeros may have either sign."""
        name = f"v{len(self.lines)}"
        self.traced[name], self.origins[name] = eval(source, self.traced), Origin(varies=True, open_zeros=True)
        self.lines.append(f"{name} = {source}")
        return [self.let(f"{name}[{i}]", bits) for i in range(count)]

    def define(self, parameters, body):
        """Adds a nested function with the lines of `body`, and returns its name."""
        name = f"f{len(self.lines)}"
        lines = [f"def {name}({parameters}):", *(f"    {line}" for line in body)]
        exec("\n".join(lines), self.traced)
        self.lines += lines
        self.origins[name] = Origin(varies=True, open_zeros=True)
        return name

    def varies(self, x):
        return self.origins[x.name].varies

    def has_open_zeros(self, x):
        return self.origins[x.name].open_zeros

    def begin_function(self, shape, like):
        """Starts a nested function of one array. Returns its name, and its parameter, which is like `like`."""
        name, parameter = f"f{len(self.lines)}", like._replace(name=f"p{len(self.lines)}", shape=shape)
        self.lines.append(f"def {name}({parameter}):")
        self.traced[parameter.name] = jnp.zeros(shape, like.dtype)
        self.origins[parameter.name] = self.origins[like.name]
        return name, parameter

    def end_function(self, name, result):
        """Makes the lines since `begin_function` the function's body."""
        start = int(name.removeprefix("f"))
        self.lines[start + 1 :] = [f"    {line}" for line in (*self.lines[start + 1 :], f"return {result}")]
        exec("\n".join(self.lines[start:]), self.traced)
        self.origins[name] = self.origins[result.name]

    def tried(self, write):
        """Returns `write()`. If that raises `Unfit`, undoes all that it wrote and returns None."""
        lines, before = len(self.lines), (dict(self.arguments), dict(self.constants), set(self.read))
        try:
            return write()
        except Unfit:
            del self.lines[lines:]
            self.arguments, self.constants, self.read = before
            return None

    def attempt(self, step):
        """Adds a step to the program if it suits the values at hand, and says whether it did."""
        made = self.tried(lambda: step(self))
        if made is not None:
            self.values.append(self.annotated(made) if self.chance(0.15 * self.annotating) else made)
        return made is not None
