"""A program being written, line by line, under a trace that gives each line its type.

A difference must be a fault, never rounding that a comparison or a sort has blown up. So inputs are small
multiples of 1/4, each value knows how many bits it may need, and only exact values meet discontinuous ops.
"""

import math
import random
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

ROUNDED = 1000
NAMESPACE = {"jax": jax, "jnp": jnp, "lax": lax, "np": np}
SIZES = (1, 2, 3, 4, 4, 5, 6, 6, 7, 8, 8, 8, 11, 12, 13, 16, 16, 24)
MAX_SIZE = 6000
# Earlier seeds keep their programs, since some of them once failed.
FIRST_WITH_HAZARDS, FIRST_WITH_IDIOMS = 10_000, 30_000


class Unfit(Exception):
    """This step does not suit the values at hand."""


def require(condition):
    if not condition:
        raise Unfit


class Bits(NamedTuple):
    """Magnitudes are below 2**whole, in multiples of 2**-fraction."""

    whole: float
    fraction: float

    def __or__(self, other):
        return Bits(max(self.whole, other.whole), max(self.fraction, other.fraction))

    def __mul__(self, other):
        return Bits(self.whole + other.whole, self.fraction + other.fraction)

    def summed(self, count):
        return Bits(self.whole + math.log2(max(count, 1)), self.fraction)

    def rounded(self):
        return Bits(self.whole, ROUNDED)


class Value(NamedTuple):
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
        return self.dtype.kind

    @property
    def exact(self):
        return self.kind in "biu" or sum(self.bits) <= np.finfo(self.dtype).nmant


class Draft:
    """A `wild` program has NaN and infinities in its inputs, and so rounds nothing: 1e-17 × inf is not 0 × inf."""

    def __init__(self, seed, mesh):
        self.rng, self.data, self.mesh = random.Random(seed), np.random.default_rng(seed), mesh
        self.has_hazards, self.has_idioms = seed >= FIRST_WITH_HAZARDS, seed >= FIRST_WITH_IDIOMS
        self.wild, self.differentiated = self.chance(0.3), self.chance(0.3)
        self.float = np.dtype(self.one_of("float64", "float64", "float32"))
        self.lines, self.values, self.arguments, self.constants, self.read = [], [], {}, {}, set()
        self.traced = {**NAMESPACE, "shard": lambda x, _: x}

    def chance(self, probability):
        return self.rng.random() < probability

    def one_of(self, *options):
        return self.rng.choice(options)

    def between(self, low, high):
        require(low <= high)
        return self.rng.randint(low, high)

    def some(self, items, least=0):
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

    def given(self, array, bits):
        """A new argument, or now and then a constant that the function closes over."""
        table = self.constants if self.chance(0.12) else self.arguments
        name = f"{'c' if table is self.constants else 'a'}{len(self.arguments) + len(self.constants)}"
        table[name], self.traced[name] = array, jnp.zeros(array.shape, array.dtype)
        value = Value(name, array.shape, array.dtype, bits)
        return self.annotated(value) if array.ndim and self.chance(0.25) else value

    def fresh(self, shape, dtype=None, tame=False):
        dtype = np.dtype(dtype or self.float)
        quarters = np.asarray(self.data.integers(-12, 13, shape))
        if dtype.kind in "biu":
            return self.given(np.asarray(quarters > 0 if dtype.kind == "b" else quarters, dtype), Bits(8, 0))
        array = np.asarray(quarters / 4, dtype)
        if dtype.kind == "c":
            array += 1j * self.data.integers(-3, 4, shape)
        if self.wild and not tame and array.size:
            for _ in range(self.between(1, 3)):
                array.flat[self.data.integers(array.size)] = self.one_of(np.nan, np.inf, -np.inf)
        return self.given(array, Bits(3, 2))

    def indices(self, shape, extents, inside=False):
        """Integers below `extents`, which broadcasts against them; unless `inside`, some are out of range."""
        dtype = np.dtype(self.one_of("int32", "int32", "int64", "int16", "uint8", "uint32"))
        array = np.asarray(self.data.integers(0, np.maximum(extents, 1), shape))
        if not inside:
            far = self.data.choice([-1, -2, -40, 1, 2, 30, np.iinfo(dtype).max // 2], shape)
            array = np.where(self.data.random(shape) < 0.15, np.where(far < 0, far, far + extents - 1), array)
        if dtype == np.uint32:  # from 2³¹ on, XLA reads a constant start as negative, and a computed one not
            array = array % 2**31
        return self.given(np.asarray(array).astype(dtype), Bits(64, 0))

    def pick(self, kinds="biufc", exact=False, rank=0, filled=False):
        """Mostly the newest value that fits, so that programs are deep."""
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
        """Another value of this type, an earlier one if there is any."""
        shape = x.shape if shape is None else tuple(shape)
        same = [v for v in self.values if (v.shape, v.dtype) == (shape, x.dtype) and (v.exact or not exact)]
        return self.rng.choice(same) if same and self.chance(0.6) else self.fresh(shape, x.dtype)

    def annotated(self, x):
        """Mostly a usual layout: a way between two odd ones takes long to compile."""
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

    def let(self, source, bits):
        """Adds a line. What JAX itself refuses is no test."""
        try:
            result = eval(source, self.traced)
        except (TypeError, ValueError, IndexError, ArithmeticError) as error:
            raise Unfit from error
        value = Value(f"v{len(self.lines)}", result.shape, np.dtype(result.dtype), bits)
        if value.kind in "biu":  # integers may wrap round, and then be anything
            width = 1 if value.kind == "b" else 8 * value.dtype.itemsize
            value = value._replace(bits=Bits(width if value.kind == "u" else min(bits.whole, width), 0))
        require(value.size <= MAX_SIZE and value.ndim <= 5)
        require(value.exact or (not self.wild and bits.whole < np.finfo(value.dtype).nmant - 9))
        self.lines.append(f"{value} = {source}")
        self.traced[value.name] = result
        return value

    def attempt(self, step):
        lines, arguments, constants, read = (
            len(self.lines),
            dict(self.arguments),
            dict(self.constants),
            {*self.read},
        )
        try:
            made = step(self)
        except Unfit:
            del self.lines[lines:]
            self.arguments, self.constants, self.read = arguments, constants, read
            return False
        self.values.append(self.annotated(made) if self.chance(0.15) else made)
        return True
