"""Steps from every family of primitives. Each takes the `Writer`, adds lines, and returns the value it made."""

import math

import numpy as np

from tests.fuzz.writer import Bits, require

STEPS = []
REAL, NUMBERS = "iuf", "iufc"


def step(weight):
    """Registers a step, which is drawn in proportion to `weight`."""

    def register(fn):
        STEPS.extend([fn] * weight)
        return fn

    return register


def at(dim, index):
    """The source of a subscript that applies `index` to dimension `dim`."""
    return ":, " * dim + index


def resized(shape, dim, size):
    return (*shape[:dim], size, *shape[dim + 1 :])


def hidden_mask(d, is_hidden):
    """Returns `is_hidden`, which says that a mask is constant, or is behind a loop that may be removed.

    XLA leaves open whether such a product is a multiplication or a select. So it must meet no NaN or infinity, and
    the sign of its zeros is open.
    """
    require(not (is_hidden and d.wild))
    return is_hidden


@step(4)
def arithmetic(d):
    x = d.pick(NUMBERS)
    y = d.like(x, [1 if d.chance(0.25) else size for size in x.shape])
    sign = d.one_of("+", "-", "*")
    return d.let(f"{x} {sign} {y}", x.bits * y.bits if sign == "*" else (x.bits | y.bits).summed(2))


@step(1)
def smooth(d):
    x = d.pick("fc")
    names = ("real", "imag", "conj") if x.kind == "c" else ("sin", "tanh", "cos")
    return d.let(f"jnp.{d.one_of(*names)}({x})", (x.bits | Bits(1, 0)).rounded())


@step(2)
def choose(d):
    x = d.pick(REAL, exact=True)
    y = d.like(x, exact=True)
    forms = (f"jnp.where({x} > {y}, {x}, -{y})", f"jnp.maximum({x}, {y})", f"{x} <= {y}", f"jnp.clip({x}, 0, 2)")
    return d.let(d.one_of(*forms), x.bits | y.bits | Bits(2, 0))


@step(1)
def convert(d):
    x = d.pick("biuf", exact=True)
    dtype = d.one_of("int32", "int16", "int8", "bool", "float32", "float64")
    if x.kind == "f":
        return d.let(f"jnp.clip(jnp.nan_to_num({x}), -99, 99).astype('{dtype}')", Bits(7, x.bits.fraction))
    if x.kind == "b":  # a later step may multiply by this mask
        return d.let(f"{x}.astype('{dtype}')", Bits(5, 0), hidden_mask(d, not d.varies(x)))
    return d.let(f"({x} % 17).astype('{dtype}')", Bits(5, 0))


@step(4)
def reshape(d):
    x = d.pick()
    dims = list(x.shape)
    for _ in range(d.between(1, 2)):
        i = d.between(0, max(len(dims) - 1, 0))
        size = math.prod(dims[i : (stop := i + d.between(1, 3))])
        part = d.one_of(*(k for k in range(1, size + 1) if size % k == 0), 1)
        dims[i:stop] = d.one_of([size], [part, size // part])
    return d.let(f"{x}.reshape({tuple(dims)})", x.bits)


@step(3)
def rearrange(d):
    x = d.pick(rank=1)
    dim, count = d.dim(x), d.one_of(2, 3, 8)
    forms = (
        f"{x}.transpose({d.shuffled(range(x.ndim))})",
        f"{x}.transpose({d.shuffled(range(x.ndim))})",
        f"jnp.repeat({x}, {count}, {dim})",
        f"jnp.tile({x}, {resized((1,) * x.ndim, dim, count)})",
        f"jnp.broadcast_to({x}, {(count, *x.shape)})",
        f"jnp.stack([{x}, {(y := d.like(x))}], {dim})",
        f"jnp.tril({x})",
        f"jnp.diagonal({x})",
    )
    return d.let(d.one_of(*forms), x.bits | y.bits)


@step(1)
def count(d):
    x = d.pick(REAL, rank=1)
    source = f"{x} + lax.broadcasted_iota('{x.dtype}', {x.shape}, {d.dim(x)})"
    return d.let(source, (x.bits | Bits(math.log2(max(*x.shape, 1)), 0)).summed(2))


def a_slice(d, size):
    if d.chance(0.4):
        return ":"
    low = d.between(0, size // 2)
    high, stride = d.between(max(low, size // 2), size), d.one_of(1, 1, 1, 2, 3, -1, -2)
    return f"{low}:{high}:{stride}" if stride > 0 else f"{high}:{low or ''}:{stride}"


@step(6)
def move(d):
    x = d.pick(rank=1)
    dims = d.some(range(x.ndim), 1)
    widths = [(d.between(0, 3), d.one_of(0, 1, 2, 9)) if dim in dims else (0, 0) for dim in range(x.ndim)]
    gaps = [(d.between(-2, 3), d.between(-2, 3), d.one_of(0, 0, 1, 2)) if any(w) else (0, 0, 0) for w in widths]
    forms = (
        f"{x}[{', '.join(a_slice(d, size) for size in x.shape)}]",
        f"{x}[{', '.join(a_slice(d, size) for size in x.shape)}]",
        f"jnp.roll({x}, {tuple(d.between(-9, 9) for _ in dims)}, {dims})",
        f"jnp.flip({x}, {dims})",
        f"jnp.fft.fftshift({x}, {dims})",
        f"jnp.pad({x}, {widths}, '{d.one_of('constant', 'wrap', 'edge', 'reflect', 'symmetric')}')",
        f"lax.pad({x}, np.array({d.one_of(0, 1)}, '{x.dtype}'), {gaps})",
        f"jnp.array_split({x}, 3, {dims[0]})[{d.between(0, 2)}]",
        f"jnp.diff({x}, axis={dims[0]})",
    )
    return d.let(d.one_of(*forms), x.bits.summed(2))


@step(2)
def concatenate(d):
    x = d.pick(rank=1)
    dim = d.dim(x)
    y = d.like(x, resized(x.shape, dim, d.one_of(0, 1, 3, x.shape[dim])))
    parts = ", ".join(v.name for v in d.shuffled([x, y, *[x] * d.chance(0.3)]))
    return d.let(f"jnp.concatenate([{parts}], {dim})", x.bits | y.bits)


@step(2)
def write_in_place(d):
    x = d.pick(REAL, exact=True, rank=1, filled=True)
    place = ", ".join(str(d.between(-n, n - 1)) if d.chance(0.35) else a_slice(d, n) for n in x.shape)
    y = d.like(x, eval(f"x[{place}]", {"x": np.empty(x.shape)}).shape, exact=True)
    how = d.one_of("set", "set", "add", "max")
    return d.let(f"{x}.at[{place}].{how}({y})", (x.bits | y.bits).summed(2), open_zeros=how == "add")


@step(3)
def dynamic_window(d):
    x = d.pick(rank=1)
    sizes = tuple(n if d.chance(0.5) else d.between(min(n, 1), n) for n in x.shape)
    starts = d.indices((x.ndim,), np.array(x.shape))
    if d.chance(0.5):
        return d.let(f"lax.dynamic_slice({x}, list({starts}), {sizes})", x.bits)
    y = d.like(x, sizes)
    return d.let(f"lax.dynamic_update_slice({x}, {y}, list({starts}))", x.bits | y.bits)


def windows_at_points(d, x, inside):
    """Chooses the windows of a gather or scatter on `x`.

    Returns the index vectors, the five lists of dimension numbers, one window's sizes, and the shape of all
    windows.
    """
    batch = d.some(range(x.ndim))[:1] if x.ndim > 1 and d.chance(0.25) else ()
    others = [dim for dim in range(x.ndim) if dim not in batch]
    addressed = d.shuffled(d.some(others, 1))
    sizes = [1 if i in batch else d.one_of(1, 1, min(n, 2), n) for i, n in enumerate(x.shape)]
    sizes = [d.one_of(n, n, size) if i in others and i not in addressed else size for i, (n, size) in
             enumerate(zip(x.shape, sizes))]  # fmt: skip
    collapsed = tuple(dim for dim in others if sizes[dim] == 1 and d.chance(0.8))
    window = [sizes[dim] for dim in others if dim not in collapsed]
    points = list(d.shape(d.one_of(0, 1, 1, 2, 3), most=max(24, 1500 // math.prod(window))))
    paired = tuple(d.between(0, len(points)) for _ in batch)
    for dim, place in zip(batch, paired):
        points.insert(place, x.shape[dim])
    rank = len(points) + len(window)
    offsets = tuple(sorted(d.shuffled(range(rank))[: len(window)]))
    extents = np.array([x.shape[dim] - sizes[dim] + 1 for dim in addressed])
    vectors = d.indices((*points, len(addressed)), extents, inside)
    shape = tuple((window if dim in offsets else points).pop(0) for dim in range(rank))
    require(math.prod(shape) < 4000 and rank <= 5)
    return vectors, (offsets, collapsed, addressed, batch, paired), tuple(sizes), shape


@step(4)
def gather(d):
    x, mode = d.pick(rank=1, filled=True), d.one_of("clip", "fill", "promise_in_bounds")
    vectors, numbers, sizes, _ = windows_at_points(d, x, mode == "promise_in_bounds")
    fill = ", fill_value=1" if mode == "fill" and not (d.wild and x.kind == "f") else ""
    source = f"lax.gather({x}, {vectors}, lax.GatherDimensionNumbers{numbers}, {sizes}, mode='{mode}'{fill})"
    return d.let(source, x.bits)


@step(4)
def scatter(d):
    how = d.one_of("", "_add", "_add", "_sub", "_min", "_max", "_mul")
    linear = how in ("", "_add", "_sub")
    x = d.pick(NUMBERS if linear else REAL, exact=not linear, rank=1, filled=True)
    require(how != "_mul" or not d.differentiated)
    # Ties share a gradient, which rounds it.
    require(linear or not (d.wild and d.differentiated))
    mode = d.one_of("clip", "drop", "promise_in_bounds")
    vectors, numbers, _, shape = windows_at_points(d, x, mode == "promise_in_bounds")
    y = d.like(x, shape, exact=not linear)
    if how == "_mul":
        y = d.let(f"jnp.where({y} > 0, 1, -1).astype('{x.dtype}')", Bits(0, 0))
    source = f"lax.scatter{how}({x}, {vectors}, {y}, lax.ScatterDimensionNumbers{numbers}, mode='{mode}')"
    sums = how in ("_add", "_sub")
    return d.let(source, (x.bits | y.bits).summed(y.size + 1 if sums else 1), open_zeros=sums)


@step(2)
def fancy_index(d):
    x = d.pick(rank=1, filled=True)
    dim = d.dim(x)
    if d.chance(0.4):
        index = d.indices(resized(x.shape, dim, d.one_of(1, 3, x.shape[dim])), x.shape[dim])
        return d.let(f"jnp.take_along_axis({x}, {index}, {dim}, mode='clip')", x.bits)
    index = d.indices(d.shape(1), x.shape[dim])
    forms = (f"{x}[{at(dim, index.name)}]", f"jnp.take({x}, {index}, {dim}, mode='wrap')")
    return d.let(d.one_of(*forms, f"{x}.at[{at(dim, index.name)}].set(1)"), x.bits)


@step(1)
def histogram(d):
    x, bins = d.pick("f", filled=True), d.one_of(1, 5, 16, 97)
    index = d.indices(x.shape, bins)
    return d.let(f"jnp.zeros({bins}, '{x.dtype}').at[{index}].add({x})", x.bits.summed(x.size), open_zeros=True)


def particles(d, grid):
    """Positions on a lattice with the grid's proportions, displaced by a little or by a lot."""
    lattice = tuple(max(1, int(n * ratio)) for ratio in [d.one_of(1, 1, 1, 0.5, 2)] for n in grid.shape)
    require(math.prod(lattice) * 2**grid.ndim * grid.ndim <= 20000 and math.prod(lattice) <= 1800)
    home = np.stack(np.meshgrid(*(np.arange(m) * n // m for m, n in zip(lattice, grid.shape)), indexing="ij"), -1)
    reach = d.one_of(2, 6, 6, 60)
    moved = home + d.data.integers(-reach, reach + 1, home.shape) / 2
    flat = d.chance(0.5)
    positions = d.given((moved.reshape(-1, grid.ndim) if flat else moved).astype(grid.dtype), Bits(7, 1))
    return positions if flat else d.let(f"{positions}.reshape(-1, {grid.ndim})", positions.bits)


@step(5)
def cloud_in_cell(d):
    grid = d.pick("f", rank=1, filled=True)
    require(grid.ndim <= 3)
    x, bits = particles(d, grid), grid.bits * Bits(0, grid.ndim)
    options = f"{d.chance(0.8)}, '{d.one_of('int32', 'int32', 'int16')}'"
    paints = d.chance(0.5)
    one = f"(paint(g, p, {options}), None)" if paints else f"(g, read(g, p, {options}))"
    bits = (bits | Bits(0, 0)).summed(x.shape[0] + 1) if paints else bits
    if d.chance(0.6):
        return d.let(f"{'paint' if paints else 'read'}({grid}, {x}, {options})", bits, open_zeros=True)
    chunk = max(1, x.shape[0] // d.between(2, 4) - d.one_of(0, 0, 1, 5))
    source = f"chunked(lambda g, p: {one}, {grid}, {x}, {chunk}, {d.chance(0.5)})[{int(not paints)}]"
    return d.let(source, bits, open_zeros=True)


@step(5)
def reduce(d):
    how = d.one_of("sum", "sum", "mean", "max", "min", "any", "all", "argmax", "argmin", "prod")
    x = d.pick(rank=1) if how in ("sum", "mean") else d.pick("biuf", exact=True, rank=1)
    dims = d.one_of(None, d.dim(x), d.dim(x)) if how.startswith("arg") else d.some(range(x.ndim), 1)
    operand = f"jnp.where({x} > 0, 1, -1)" if how == "prod" else x.name
    require(how != "mean" or (x.size and x.kind in "fc"))
    bits = {"sum": x.bits.summed(x.size), "mean": x.bits.rounded(), "max": x.bits, "min": x.bits}
    return d.let(
        f"jnp.{how}({operand}, {dims}, keepdims={d.chance(0.3)})",
        bits.get(how, Bits(13, 0)),
        open_zeros=how == "sum",
    )


@step(2)
def cumulative(d):
    how = d.one_of("sum", "sum", "max", "min")
    x = d.pick(REAL, exact=how != "sum", rank=1)
    dim = d.dim(x)
    require(how == "sum" or not d.differentiated)  # those derivatives unroll into long programs
    return d.let(
        f"lax.cum{how}({x}, {dim}, {d.chance(0.4)})", x.bits.summed(x.shape[dim]), open_zeros=how == "sum"
    )


@step(4)
def fourier(d):
    x = d.pick("fc", rank=1, filled=True)
    dims = d.shuffled(d.some(range(x.ndim), 1))[:3]
    name = d.one_of("fftn", "ifftn", "rfftn" if x.kind == "f" else "irfftn")
    bits = x.bits.summed(math.sqrt(math.prod(x.shape[dim] for dim in dims))).rounded()
    if x.kind == "f" and d.chance(0.5):
        k = d.let(f"jnp.fft.rfftn({x}, axes={dims})", bits)
        kernel = d.fresh([d.one_of(1, n) for n in k.shape], x.dtype)
        sizes = tuple(x.shape[dim] for dim in dims)
        return d.let(f"jnp.fft.irfftn({k} * {kernel}, {sizes}, {dims})", bits * kernel.bits)
    sizes = tuple(x.shape[dim] + d.between(0, 3) for dim in dims) if d.chance(0.2) else None
    return d.let(f"jnp.fft.{name}({x}, {sizes}, {dims})", bits)


@step(3)
def dot(d):
    x = d.pick(NUMBERS, rank=1)
    dims = d.shuffled(range(x.ndim))
    summed, batch = dims[: (cut := d.between(0, min(2, x.ndim)))], dims[cut : cut + d.between(0, 1)]
    sizes = [*(x.shape[dim] for dim in (*summed, *batch)), *d.shape(d.between(0, 1), 24)]
    order = d.shuffled(range(len(sizes)))
    y = d.like(x, [sizes[i] for i in order])
    places = [order.index(i) for i in range(len(summed) + len(batch))]
    numbers = ((summed, tuple(places[:cut])), (batch, tuple(places[cut:])))
    return d.let(
        f"lax.dot_general({x}, {y}, {numbers})", (x.bits * y.bits).summed(math.prod(sizes[:cut])), open_zeros=True
    )


@step(2)
def sort(d):
    x = d.pick("biuf", exact=True, rank=1)
    dim = d.dim(x)
    # The sign of a zero or NaN that arithmetic made is not fixed, and top_k would tell.
    plain = f"jnp.where({x} == 0, 0, jnp.where({x} != {x}, np.nan, {x}))" if x.kind == "f" else x.name
    forms = (
        f"jnp.sort({x}, {dim}, descending={d.chance(0.3)})",
        f"jnp.argsort({x}, {dim})",
        f"lax.top_k({plain}, {min(x.shape[dim], d.one_of(1, 2, 9))}, axis={dim})[{d.between(0, 1)}]",
    )
    return d.let(d.one_of(*forms), x.bits | Bits(13, 0))


def sliding(d, sizes):
    strides = tuple(d.one_of(1, 1, 2, 3) for _ in sizes)
    padding = tuple((d.between(0, 2), d.between(0, 2)) for _ in sizes)
    return tuple(d.between(1, 3) for _ in sizes), strides, padding


@step(2)
def convolve(d):
    x = d.pick("f", rank=1, filled=True)
    require(x.ndim <= 3)
    window, strides, padding = sliding(d, x.shape)
    kernel = d.fresh((d.between(1, 2), 1, *window), x.dtype, tame=True)
    require(not (d.wild and d.differentiated))  # whether padding times infinity counts is left to the back end
    dilations = [tuple(d.one_of(1, 1, 1, 2) for _ in window) for _ in range(2)]
    source = f"lax.conv_general_dilated({x}[None, None], {kernel}, {strides}, {padding}, *{dilations})[0]"
    return d.let(source, (x.bits * kernel.bits).summed(kernel.size), open_zeros=True)


@step(2)
def pool(d):
    x = d.pick("f", exact=True, rank=1, filled=True)
    window, strides, padding = sliding(d, x.shape)
    padding = tuple((min(low, size - 1), min(high, size - 1)) for (low, high), size in zip(padding, window))
    how = d.one_of("0.0, lax.add", "-np.inf, lax.max", "np.inf, lax.min")
    require(not (d.wild and d.differentiated))
    return d.let(
        f"lax.reduce_window({x}, {how}, {window}, {strides}, {padding})",
        x.bits.summed(math.prod(window)),
        open_zeros="add" in how,
    )


def a_map(d, x):
    """The source of an expression in `c` that has the type of `c`, and at most twice its magnitude."""
    dim = d.dim(x)
    forms = (
        f"c + jnp.roll(c, {d.between(-3, 3)}, {dim})",
        f"jnp.flip(c, {dim}) - c",
        f"c + {x}",
        f"c.transpose({d.shuffled(range(x.ndim))}).reshape(c.shape)",
        f"c - c[{at(dim, ':1')}]",
        "c.ravel().at[:1].set(0).reshape(c.shape)",
    )
    return d.one_of(*forms)


@step(5)
def control_flow(d):
    x = d.pick(NUMBERS, rank=1)
    iterations, form = d.between(0, 3), d.one_of("fori", "while", "switch", "scan", "rows", "remat")
    number = d.given(np.array(iterations, np.int32), Bits(2, 0)) if form in ("while", "switch") else None
    require(form != "while" or not d.differentiated)
    one, other, reverse = a_map(d, x), a_map(d, x), d.chance(0.3)
    sources = {
        "fori": f"lax.fori_loop(0, {iterations}, lambda _, c: {one}, {x})",
        "while": f"lax.fori_loop(0, {number}, lambda _, c: {one}, {x})",
        "switch": f"lax.switch({number}, [lambda c: {one}, lambda c: {other}, jnp.zeros_like], {x})",
        "scan": f"lax.scan(lambda c, _: ({one}, {other}), {x}, length={iterations}, reverse={reverse})[1]",
        "rows": f"lax.scan(lambda c, r: (c + r, {d.one_of('c - r', 'r + r', 'r.sum()')}), "
        f"jnp.zeros({x.shape[1:]}, '{x.dtype}'), {x}, reverse={reverse})[{d.between(0, 1)}]",
        "remat": f"jax.checkpoint(lambda c: {one})({x})",
    }
    return d.let(sources[form], x.bits.summed(x.size + 1 if form == "rows" else 16), open_zeros=form == "rows")


@step(2)
def draw(d):
    x = d.pick("f")
    seed = d.given(np.array(d.between(0, 99), np.int32), Bits(7, 0))
    key = f"jax.random.key({seed})"
    if x.ndim and d.chance(0.25):
        each = f"lambda k: jax.random.bernoulli(k, 0.5, {x.shape[1:]})"
        return d.let(
            f"{x} * jax.vmap({each})(jax.random.split({key}, {x.shape[0]}))",
            x.bits,
            hidden_mask(d, not d.varies(seed)),
        )
    if d.chance(0.5):
        return d.let(f"{x} + jax.random.bits({key}, {x.shape}, 'uint8')", (x.bits | Bits(8, 0)).summed(2))
    name = d.one_of("uniform", "normal")
    source = f"{x} + jax.random.{name}({key}, {x.shape}, '{x.dtype}')"
    return d.let(source, (x.bits | Bits(3, 0)).summed(2).rounded())
