"""Chains of stencils on a grid, as finite-difference and multigrid codes write them.

A chain is a sequence of stages. Each stage takes the `Chain` and the current field, writes one or more lines, and
returns the next field. Part of a chain may become the body of a loop or of `vmap`.
"""

import math

import jax.numpy as jnp
import numpy as np

from tests.fuzz.steps import at, resized
from tests.fuzz.writer import Bits, require

STAGES = []
# Tiny, prime and odd sizes, and sizes on either side of the widths of vector registers.
SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 8, 9, 12, 12, 13, 16, 16, 17, 19, 24, 31, 32, 33, 40, 67)
PAD_MODES = ("constant", "constant", "wrap", "wrap", "edge", "reflect", "symmetric")


def stage(weight):
    def register(fn):
        STAGES.extend([fn] * weight)
        return fn

    return register


class Chain:
    """The state of a chain that is being written.

    Attributes:
        d: The program's writer.
        dims: The spatial dimensions, along which stencils reach.
        component: The dimension that holds a field's components, or None.
        is_exact: Whether every value must be free of rounding. Only then may a stage branch on values.
        in_loop: Whether the stages are a loop's body. There, no stage may multiply the field by itself.
        fields: The values so far, which later stages may read again.
    """

    def __init__(self, d, x, component, is_exact, in_loop=False):
        self.d, self.component, self.is_exact, self.in_loop = d, component, is_exact, in_loop
        self.dims = [dim for dim in range(x.ndim) if dim != component]
        self.fields = [x]

    def let(self, source, bits, sums=False):
        value = self.d.let(source, bits, open_zeros=sums)
        require(value.size and (value.exact or not self.is_exact))
        self.fields.append(value)
        return value

    def extended(self, x, count, stages=STAGES):
        """Applies `count` stages to `x`, or fewer if too many do not suit it."""
        for _ in range(4 * count):
            known = len(self.fields)
            made = self.d.tried(lambda x=x: self.d.one_of(*stages)(self, x))
            if made is None:
                del self.fields[known:]
                continue
            x, count = made, count - 1
            if not count:
                break
        return x

    def dim(self):
        return self.d.one_of(*self.dims)

    def some_dims(self):
        return self.d.some(self.dims, 1)

    def offset(self, size):
        """Mostly a near neighbour. Otherwise it may pass a device's block, or the whole grid."""
        return self.d.one_of(1, -1, 1, -1, 2, -2) if self.d.chance(0.85) else self.d.between(-size - 2, size + 2)

    def other(self, x):
        """Another field of the same type: an earlier one of this chain, or a new input."""
        earlier = [v for v in self.fields if (v.shape, v.dtype) == (x.shape, x.dtype) and v != x]
        return self.d.one_of(*earlier) if earlier and self.d.chance(0.7) else self.d.fresh(x.shape, x.dtype)

    def weighted_sum(self, x, terms):
        """Adds up `terms`, which are the sources of shifted copies of `x`."""
        weights = [self.d.one_of("", "", "", "2 * ") for _ in terms]
        source = "".join(f" {self.d.one_of('+', '+', '-')} {w}{term}" for w, term in zip(weights, terms))
        source, total = source.removeprefix(" + ").strip(), len(terms) + sum(map(bool, weights))
        if x.kind in "fc" and not self.is_exact:
            return self.let(f"({source}) / {total}", x.bits.rounded(), sums=True)
        return self.let(source, x.bits.summed(total), sums=len(terms) > 1)

    def fitted(self, x, shape):
        """Crops and pads `x` to `shape`."""
        if x.shape == shape:
            return x
        crop = ", ".join(f":{n}" for n in shape)
        missing = [max(n - m, 0) for n, m in zip(shape, x.shape)]
        widths = [(n // 2, n - n // 2) for n in missing]
        return self.let(f"jnp.pad({x}[{crop}], {widths}, '{self.d.one_of('constant', 'edge', 'wrap')}')", x.bits)


def window(x, dims, offsets, margin):
    """The source of `x` without `margin` cells at each end of `dims`, moved by `offsets`."""
    starts = {dim: margin + offsets.get(dim, 0) for dim in dims}
    parts = (f"{starts[i]}:{starts[i] + n - 2 * margin}" if i in dims else ":" for i, n in enumerate(x.shape))
    return f"{x}[{', '.join(parts)}]"


def neighbours(c, dims, margin):
    """The offsets of a star-shaped stencil, or of a few cells anywhere in a box."""
    if c.d.chance(0.5) and len(dims) <= 3:
        return [{}, *({dim: by} for dim in dims for by in (-margin, margin))]
    return [{dim: c.d.between(-margin, margin) for dim in dims} for _ in range(c.d.between(1, 3))]


@stage(7)
def rolls(c, x):
    dims = c.some_dims()
    if c.d.chance(0.3):
        terms = [f"jnp.roll({x}, {by}, {dim})" for dim in dims for by in (1, -1)]
    else:
        shifts = [tuple(c.offset(x.shape[dim]) for dim in dims) for _ in range(c.d.between(1, 2))]
        terms = [f"jnp.roll({x}, {shift}, {dims})" for shift in shifts]
    return c.weighted_sum(x, terms + [x.name] * c.d.chance(0.6))


@stage(5)
def slices_of_a_pad(c, x):
    dims, margin, mode = c.some_dims(), c.d.one_of(1, 1, 1, 2, 5), c.d.one_of(*PAD_MODES)
    widths = [(margin, margin) if dim in dims else (0, 0) for dim in range(x.ndim)]
    fill = ", constant_values=1" if mode == "constant" and c.d.chance(0.4) else ""
    padded = c.let(f"jnp.pad({x}, {widths}, '{mode}'{fill})", x.bits)
    return c.weighted_sum(x, [window(padded, dims, each, margin) for each in neighbours(c, dims, margin)])


@stage(5)
def interior(c, x):
    """A stencil on the interior cells, which is mostly written back between the old boundary cells."""
    dims = tuple(dim for dim in c.some_dims() if x.shape[dim] > 2)
    require(dims)
    inner = c.weighted_sum(x, [window(x, dims, each, 1) for each in neighbours(c, dims, 1)])
    if c.d.chance(0.3):
        return inner
    place, how = ", ".join("1:-1" if i in dims else ":" for i in range(x.ndim)), c.d.one_of("set", "set", "add")
    base = c.d.one_of(x.name, x.name, f"jnp.zeros_like({x})")
    return c.let(f"{base}.at[{place}].{how}({inner})", inner.bits.summed(1 + (how == "add")), how == "add")


@stage(2)
def boundary_condition(c, x):
    dim = c.dim()
    side, source = c.d.one_of((0, 1), (-1, -2), (0, -2), (-1, 1))
    require(x.shape[dim] > 2)
    value = c.d.one_of("1", f"{x}[{at(dim, str(source))}]", f"-{x}[{at(dim, str(source))}]")
    return c.let(f"{x}.at[{at(dim, str(side))}].set({value})", x.bits)


@stage(3)
def only_moves(c, x):
    """These keep every bit, the sign of a zero included."""
    dim = c.dim()
    cut = c.d.between(0, x.shape[dim])
    forms = (
        f"jnp.roll(-{x}, {c.offset(x.shape[dim])}, {dim})",
        f"jnp.concatenate([{x}[{at(dim, f'{cut}:')}], {x}[{at(dim, f':{cut}')}]], {dim})",
        f"jnp.concatenate([{x}[{at(dim, ':1')}], {x}[{at(dim, ':-1')}]], {dim})",
        f"jnp.flip({x}, {dim})",
        f"jnp.swapaxes({x}, {dim}, {c.dim()})",
    )
    return c.let(c.d.one_of(*forms), x.bits)


@stage(3)
def differences(c, x):
    dim = c.dim()
    if x.kind == "f" and c.d.chance(0.5):
        return c.let(f"jnp.gradient({x}, axis={dim})", x.bits * Bits(1, 1), sums=True)
    order, ends = c.d.one_of(1, 1, 2), c.d.one_of("", f", append={x}[{at(dim, ':1')}]")
    return c.let(f"jnp.diff({x}, {order}, {dim}{ends})", x.bits.summed(2**order), sums=True)


@stage(3)
def convolution(c, x):
    """The components, if there are any, are the features. They are mixed, or convolved one by one."""
    d, rank = c.d, len(c.dims)
    # Whether padding times infinity counts in a gradient is left to the back end.
    require(x.kind in "fch" and rank <= 3 and not (d.wild and d.differentiated))
    features = 1 if c.component is None else x.shape[c.component]
    groups, sizes = d.one_of(1, features), tuple(d.one_of(1, 2, 3, 3) for _ in c.dims)
    weights = d.data.integers(-1, 3, (features, features // groups, *sizes))
    kernel = d.given(weights.astype(x.dtype), Bits(1, 0), constant=d.chance(0.6))
    strides, spatial = tuple(d.one_of(1, 1, 1, 2) for _ in sizes), "XYZ"[:rank]
    layout = f"N{spatial}C" if c.component else f"NC{spatial}"
    batch = "None, None" if c.component is None else "None"
    dilation = tuple(d.one_of(1, 1, 1, 2) for _ in sizes)
    source = (
        f"lax.conv_general_dilated({x}[{batch}], {kernel}, {strides}, '{d.one_of('SAME', 'SAME', 'VALID')}', "
        f"None, {dilation}, {(layout, 'OI' + spatial, layout)}, {groups})[{batch.replace('None', '0')}]"
    )
    return c.let(source, x.bits.summed(np.abs(weights).reshape(features, -1).sum(1).max()), sums=True)


@stage(3)
def pooling(c, x):
    d, dims = c.d, c.some_dims()
    require(x.kind in "fi" and not (d.wild and d.differentiated))
    sizes = tuple(d.one_of(2, 3, 3) if i in dims else 1 for i in range(x.ndim))
    strides = tuple(d.one_of(1, 1, 1, 2) if i in dims else 1 for i in range(x.ndim))
    how = d.one_of("add", "max", "min") if c.is_exact or not d.differentiated else "add"
    limits = (-np.inf, np.inf) if x.kind == "f" else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    start = str({"add": 0, "max": limits[0], "min": limits[1]}[how]).replace("inf", "np.inf")
    padding = d.one_of("SAME", "SAME", "VALID")
    source = f"lax.reduce_window({x}, np.{x.dtype}({start}), lax.{how}, {sizes}, {strides}, '{padding}')"
    return c.let(source, x.bits.summed(math.prod(sizes) if how == "add" else 1), sums=how == "add")


def restricted(c, x, dims):
    """Halves the resolution along `dims`, by injection or over blocks of two cells."""
    require(all(x.shape[dim] > 1 for dim in dims))
    if c.d.chance(0.35):
        parts = (f"{c.d.one_of('', '', 1)}::2" if i in dims else ":" for i in range(x.ndim))
        return c.let(f"{x}[{', '.join(parts)}]", x.bits)
    even = ", ".join(f":{n // 2 * 2}" if i in dims else ":" for i, n in enumerate(x.shape))
    blocks = tuple(m for i, n in enumerate(x.shape) for m in ((n // 2, 2) if i in dims else (n,)))
    source, pairs = f"{x}[{even}].reshape({blocks})", tuple(dim + k + 1 for k, dim in enumerate(dims))
    if x.kind in "fch" and c.d.chance(0.7):
        return c.let(f"{source}.mean({pairs})", x.bits * Bits(0, len(dims)), sums=True)
    return c.let(f"{source}.sum({pairs}, '{x.dtype}')", x.bits.summed(2 ** len(dims)), sums=True)


def prolonged(c, x, dims):
    """Doubles the resolution along `dims`, by repeating cells or by interpolating between them."""
    if c.d.chance(0.6):
        return c.let(x.name + "".join(f".repeat(2, {dim})" for dim in dims), x.bits)
    if c.d.chance(0.6):
        gaps = [(0, 1, 1) if i in dims else (0, 0, 0) for i in range(x.ndim)]
        spread = c.let(f"lax.pad({x}, jnp.zeros((), '{x.dtype}'), {gaps})", x.bits)
    else:
        shape = tuple(n * (1 + (i in dims)) for i, n in enumerate(x.shape))
        place = ", ".join("::2" if i in dims else ":" for i in range(x.ndim))
        spread = c.let(f"jnp.zeros({shape}, '{x.dtype}').at[{place}].set({x})", x.bits)
    return c.weighted_sum(spread, [spread.name, *(f"jnp.roll({spread}, {by}, {dims[0]})" for by in (1, -1))])


@stage(2)
def change_of_resolution(c, x):
    return c.d.one_of(restricted, prolonged)(c, x, c.some_dims())


@stage(3)
def coarse_grid_correction(c, x):
    dims = c.d.one_of(tuple(c.dims), c.some_dims())
    coarse = c.extended(restricted(c, x, dims), 1, [rolls, red_black, slices_of_a_pad])
    fine = c.fitted(prolonged(c, coarse, dims), x.shape)
    return c.let(f"{x} + {fine}", (x.bits | fine.bits).summed(2), sums=True)


@stage(4)
def red_black(c, x):
    """Updates the cells that a mask of their indices selects."""
    d, new = c.d, rolls(c, x)
    indices = [f"lax.broadcasted_iota('int32', {x.shape}, {dim})" for dim in c.dims]
    if d.chance(0.5):
        indices = [f"jnp.indices({x.shape}, sparse=True)[{dim}]" for dim in c.dims]
    parity = f"(({' + '.join(indices)}) % 2 == {d.between(0, 1)})"
    mask = d.one_of(parity, parity, f"({d.one_of(*indices)} {d.one_of('<', '>=', '!=')} {d.between(0, 5)})")
    # XLA may fold this mask into a constant, and then NaN × False is left open.
    if not d.wild and d.chance(0.25):
        return c.let(f"{x} + {mask} * {new}", new.bits.summed(2), sums=True)
    return c.let(f"jnp.where({mask}, {new}, {x})", x.bits | new.bits)


@stage(4)
def coefficients(c, x):
    """Arithmetic with a scalar, a vector along one dimension, a plane or a whole field."""
    d, dim, sign = c.d, c.dim(), c.d.one_of("+", "-", "*")
    shapes = ((), resized((1,) * x.ndim, dim, x.shape[dim]), resized(x.shape, dim, 1), x.shape[-1:])
    y = d.fresh(d.one_of(*shapes), x.dtype) if d.chance(0.6) else c.other(x)
    require(sign != "*" or not (c.in_loop and y in c.fields))
    bits = (x.bits * y.bits).summed(1 + (x.kind == "c")) if sign == "*" else (x.bits | y.bits).summed(2)
    return c.let(f"{x} {sign} {y}", bits, sums=sign != "*" or x.kind == "c")


@stage(4)
def limiter(c, x):
    d, dim = c.d, c.dim()
    require(x.kind != "c" and (c.is_exact or not d.differentiated))
    before, after = f"jnp.roll({x}, 1, {dim})", f"jnp.roll({x}, -1, {dim})"
    form = d.one_of("extremes", "clip", *("minmod", "upwind") * c.is_exact)
    if form == "extremes":
        return c.let(f"jnp.minimum(jnp.maximum({before}, {x}), {after})", x.bits)
    if form == "clip":
        return c.let(f"jnp.clip({x}, -4, 4)", Bits(2, x.bits.fraction) if x.exact else x.bits)
    if form == "upwind":
        return c.let(f"jnp.where({c.other(x)} > 0, {before}, {after})", x.bits)
    a, b = (c.let(source, x.bits.summed(2), sums=True) for source in (f"{x} - {before}", f"{after} - {x}"))
    return c.let(f"jnp.where({a} * {b} > 0, jnp.where(abs({a}) < abs({b}), {a}, {b}), 0)", a.bits)


@stage(2)
def nonlinear(c, x):
    require(x.kind == "f" and not c.is_exact and x.bits.whole < 6)
    forms = (f"jnp.tanh({x})", f"jnp.sin({x})", f"jnp.sqrt(1 + {x} * {x})", f"{x} / (2 + {x} ** 2)")
    return c.let(c.d.one_of(*forms), (x.bits | Bits(1, 0)).rounded())


@stage(4)
def mixed_components(c, x):
    require(c.component is not None)
    axis, count = c.component, x.shape[c.component]
    parts = [f"jnp.roll({x}[{at(axis, str(i))}], {c.d.one_of(1, -1)}, {i % len(c.dims)})" for i in range(count)]
    if c.d.chance(0.5):
        return c.let(f"jnp.stack([{', '.join(c.d.shuffled(parts))}], {axis})", x.bits)
    total = c.d.one_of(
        f"jnp.expand_dims({' + '.join(parts)}, {axis})", f"{x}.sum({axis}, '{x.dtype}', None, True)"
    )
    return c.let(f"{x} - {total}", x.bits.summed(count + 1), sums=True)


def function_of(c, x, shape, component, length, in_loop):
    """Writes a function that applies stages to a field of `shape`, and returns a field of the same shape.

    Returns the function's name, the chain of its body, and its result.
    """
    name, parameter = c.d.begin_function(shape, x)
    body = Chain(c.d, parameter, component, c.is_exact, in_loop)
    result = body.fitted(body.extended(parameter, length), shape)
    c.d.end_function(name, result)
    return name, body, result


def in_a_loop(c, x, length):
    d, count = c.d, c.d.one_of(1, 2, 2, 3)
    f, body, result = function_of(c, x, x.shape, c.component, length, in_loop=True)
    # No iteration adds more bits than the first, and one more for the sum in a leapfrog step.
    whole, fraction = (max(after - before, 0) for after, before in zip(result.bits, x.bits))
    growth = Bits((whole + 1) * (count - 1) + 1, fraction * (count - 1))
    require(not c.is_exact or all(v._replace(bits=v.bits * growth).exact for v in body.fields))
    scan = f"lax.scan(lambda u, _: ({f}(u), u), {x}, length={count}, reverse={d.chance(0.3)})"
    leapfrog = f"lax.fori_loop(0, {count}, lambda _, s: ({f}(s[0]) - s[1], s[0]), ({x}, {x}))[0]"
    forms = [f"lax.fori_loop(0, {count}, lambda _, u: {f}(u), {x})", f"{scan}[0]", f"{scan}[1][-1]", leapfrog]
    forms.append(f"lax.fori_loop(0, {count}, lambda _, u: jax.checkpoint({f})(u), {x})")
    if not d.differentiated and d.chance(0.2):
        forms = [f"lax.fori_loop(0, {d.given(np.array(count, np.int32), Bits(2, 0))}, lambda _, u: {f}(u), {x})"]
    source = d.one_of(*forms)
    return c.let(source, (result.bits | x.bits) * growth, sums=source == leapfrog)


def under_vmap(c, x, length):
    require(x.ndim > 1)
    axis = c.dim() if c.component is None else c.component
    f, _, result = function_of(c, x, x.shape[:axis] + x.shape[axis + 1 :], None, length, in_loop=False)
    return c.let(f"jax.vmap({f}, {axis}, {axis})({x})", result.bits)


def new_grid(d):
    """An input of rank 1 to 4, and its component dimension, which is the first, the last or None."""
    rank, others = d.one_of(1, 2, 2, 3, 3, 3, 4), ("int32", "int16", "int8", jnp.bfloat16)
    shape = (d.one_of(5, 31, 64, 97, 130, 515),)
    while len(shape) != rank or not 4 <= math.prod(shape) <= 3000:
        shape = tuple(d.one_of(*SIZES) for _ in range(rank))
    component = d.one_of(None, None, 0, rank - 1) if rank > 1 else None
    if component is not None:
        shape = resized(shape, component, min(shape[component], d.one_of(2, 3, 3)))
    others += () if d.wild else ("complex64", "complex128")
    return d.fresh(shape, d.one_of(*others) if d.chance(0.35) and not d.differentiated else None), component


def stencil_chain(d):
    """Writes a chain that starts from an earlier value, or else from a new grid. It may have several results."""
    x, component = (d.pick("fic", rank=1, filled=True), None) if d.values else new_grid(d)
    c = Chain(d, x, component, x.exact and (d.wild or x.kind in "ih" or d.chance(0.6)))
    length = d.one_of(1, 2, 3, 4) if d.differentiated else d.one_of(2, 2, 3, 3, 4, 5, 6, 9)
    if wrapper := d.one_of(None, None, None, in_a_loop, in_a_loop, under_vmap):
        inside = d.between(1, min(length, 3))
        x, length = wrapper(c, c.extended(x, d.between(0, 1)), inside), (length - inside) // 2
    x = c.extended(x, length)
    earlier = [v for v in c.fields[1:] if v != x]
    d.values.extend(d.shuffled(earlier)[: d.one_of(0, 0, 1, 2)])
    return x
