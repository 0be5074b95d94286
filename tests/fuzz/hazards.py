"""Steps that expose a rewrite which is right for most inputs, but not for all."""

import math

from tests.fuzz.steps import NUMBERS, REAL, hidden_mask, particles
from tests.fuzz.writer import Bits, require

HAZARDS = []


def hazard(weight):
    def register(fn):
        HAZARDS.extend([fn] * weight)
        return fn

    return register


@hazard(4)
def special_values(d):
    """Signed zeros, NaN and infinities, and their products with masks."""
    x = d.pick("f", exact=True, rank=1)
    y = d.like(x, exact=True)
    mask = f"({y} > 0).astype('{x.dtype}')"
    if d.chance(0.5):
        forms = (
            f"jnp.where({y} > 1, -0.0, {x})",
            f"-{x}" if d.wild or d.has_open_zeros(x) else f"jnp.copysign({y}, {x})",
            f"jnp.isnan({x}) + 2 * jnp.isinf({x})",
            f"jnp.fmax({x}, {y})",
        )
        return d.let(d.one_of(*forms), x.bits | y.bits)
    count = d.between(1, 3)
    # XLA removes a loop of one iteration and a constant branch, and autopm may remove a map.
    source, loses_control_flow = d.one_of(
        (f"{x} * {mask}", False),
        (f"(lambda m: lax.fori_loop(0, {count}, lambda _, c: c * m, {x}))({mask})", count == 1),
        (f"(lambda m: lax.cond({y}.size > 0, lambda c: c * m, jnp.negative, {x}))({mask})", True),
        (f"lax.map(lambda r: r[0] * r[1], ({x}, {mask}))", True),
    )
    return d.let(source, x.bits | y.bits, hidden_mask(d, loses_control_flow or not d.varies(y)))


@hazard(4)
def half_precision(d):
    """Works on small integers, whose sums are exact in half precision in any order."""
    x, half = d.pick("f", exact=True, rank=1, filled=True), d.one_of("float16", "bfloat16")
    small, dim = f"jnp.clip(jnp.floor({x}), -1, 1).astype('{half}')", d.dim(x)
    require(x.shape[dim] <= 256)
    form = d.one_of("arithmetic", "sum", "histogram", "take", "running")
    index = d.indices(x.shape, 97) if form in ("histogram", "take") else None
    require(form != "histogram" or x.size <= 1200)
    sources = {
        "arithmetic": f"jnp.maximum({small} * 3, jnp.roll({small}, 1, {dim})) - 0.5",
        "sum": f"{small}.sum({dim})",
        "histogram": f"jnp.zeros(97, '{half}').at[{index}].add({small})",
        "take": f"{small}.ravel()[{index}] * 2",
        "running": f"jnp.cumsum({small}, {dim})",
    }
    require(not d.differentiated)
    return d.let(
        f"({sources[form]}).astype('{x.dtype}')", Bits(9, 1), open_zeros=form in ("sum", "histogram", "running")
    )


@hazard(3)
def long_sum(d):
    """A total that stays within the range of half precision in chunks, but would overflow if summed at once."""
    x = d.pick("f", exact=True, rank=2, filled=True)
    require(not d.differentiated and not d.wild and 2 <= x.shape[0] <= 64)
    rows = 2 ** int(math.log2(x.size // x.shape[0]))
    require(2 <= rows <= 32)
    chunks = f"(({x} > -2) * {2**15 // rows}).astype('float16').reshape({x.shape[0]}, -1)[:, :{rows}]"
    term = d.one_of(
        "r.sum()", "jnp.zeros(2, 'float16').at[(r < 0).astype('int32')].add(r)", "r @ jnp.ones_like(r)"
    )
    start = f"jnp.zeros({(2,) if 'zeros' in term else ()}, 'float16')"
    total = f"lax.scan(lambda c, r: (c + {term} / 1024, None), {start}, {chunks})[0]"
    return d.let(f"{total}.astype('{x.dtype}')", Bits(11, 0))


def on_a_row(d):
    """The source of an expression in a row `r`, of the same type. Some would never end on the wrong branch."""
    whole = "jnp.clip(jnp.nan_to_num(r.sum()), -9, 9).astype('int32')"
    key = f"jax.random.key({whole}, impl='{d.one_of('rbg', 'threefry2x32')}')"
    doubling = f"lax.while_loop(lambda c: c[0] < 9, lambda c: (2 * c[0], -c[1]), ({whole}, r))[1]"
    forms = [
        "lax.cond(r.sum() > 0, jnp.negative, lambda r: r + 1, r)",
        f"lax.switch({whole}, [jnp.negative, jnp.flip, jnp.zeros_like], r)",
        "lax.scan(lambda c, _: (r - c, None), r, length=3)[0]",
        "jax.custom_batching.sequential_vmap(jnp.flip)(r)" if not d.differentiated else "jnp.flip(r)",
        f"r + jax.random.bernoulli({key}, 0.5, r.shape)",
    ]
    if not (d.wild and d.differentiated):  # the gradient of a maximum multiplies by a mask; see `hidden_mask`
        forms.append("jnp.broadcast_to(r[..., None], (*r.shape, 12)).max(-1)")
    if not d.differentiated:
        forms += [f"lax.cond({whole} > 0, lambda r: {doubling}, lambda r: r, r)"] * 2
        forms.append(f"lax.fori_loop(0, {whole}, lambda _, c: -c, r)")
    return d.one_of(*forms)


@hazard(8)
def map_with_control_flow(d):
    x = d.pick(REAL, exact=True, rank=1, filled=True)
    width = d.one_of(*(n for n in (1, 2, 3, 4) if x.size % n == 0))
    rows, one = f"{x}.reshape({(-1,) if width == 1 else (-1, width)})", on_a_row(d)
    forms = (
        f"lax.map(lambda r: {one}, {rows})",
        f"lax.map(lambda r: {one}, {rows})",
        f"lax.scan(lambda c, r: (c + 1, {one}), 0, {rows}, reverse={d.chance(0.3)})[1]",
    )
    require(x.bits.whole < 12)
    return d.let(d.one_of(*forms), (x.bits | Bits(1, 0)).summed(4))


@hazard(3)
def loop_over_chunks(d):
    x = d.pick(REAL, exact=True, rank=2, filled=True)
    steps = (
        "(c + r.sum(), r * 2)",
        "(jnp.maximum(c, r.max()), r - c)",
        "(jnp.maximum(c + r.sum(), 0), -r)",
        "(c - r.sum() + 1, r[::-1])",
        "(r.sum() - c, r - r[:1])",
        "(c + r.min(), r.sum())",
    )
    step = d.one_of(*steps)
    # The gradient of an extreme multiplies by a mask; see `hidden_mask`.
    require(not (d.wild and d.differentiated and (".max()" in step or ".min()" in step)))
    loop = f"lax.scan(lambda c, r: {step}, jnp.zeros((), {x}.sum().dtype), {x}, reverse={d.chance(0.3)})"
    return d.let(f"{loop}[{d.between(0, 1)}]", (x.bits | Bits(1, 0)).summed(2 * x.size), open_zeros=True)


@hazard(3)
def inner_setting(d):
    """Changes one of JAX's settings for a part of the program."""
    x = d.pick("f", exact=True, rank=1)
    key = f"jax.random.key({d.between(0, 9)})"
    words = f"jax.random.key_data(jax.random.split({key}, {x.shape}))"
    draw = f"lambda: {x} + jax.random.bits({key}, {x.shape}, 'uint8')"
    forms = (
        f"under(jax.threefry_partitionable(False), {draw})",
        f"under(jax.threefry_partitionable(False), lambda: jax.jit({draw})())",
        f"under(jax.threefry_partitionable(False), lambda: {x} + {words}[..., 0] % 7)",
        f"under(jax.default_matmul_precision('highest'), lambda: {x} @ jnp.ones({x.shape[-1]}, {x}.dtype))",
    )
    source = d.one_of(*forms)
    return d.let(source, (x.bits | Bits(8, 0)).summed(x.shape[-1] + 1), open_zeros="@" in source)


@hazard(2)
def statistic_of_a_read(d):
    grid = d.pick("f", rank=1, filled=True)
    require(grid.ndim <= 2)
    x = particles(d, grid)
    name = d.one_of("var", "var", "mean", "sum")
    return d.let(
        f"read({grid}, {x}, True, 'int32').{name}()", (grid.bits * grid.bits).summed(x.shape[0] + 1).rounded()
    )


@hazard(4)
def spectral(d):
    x = d.pick("f", rank=1, filled=True)
    dims = d.shuffled(d.some(range(x.ndim), 1))[:3]
    bits = x.bits.summed(math.prod(x.shape[dim] for dim in dims)).rounded()
    k = d.let(f"jnp.fft.fftn({x}, axes={dims})", bits)
    a, b = (d.fresh([d.one_of(1, 1, n) for n in x.shape], d.one_of(x.dtype, k.dtype), tame=True) for _ in "ab")
    # This makes the mean mode negative. It is real, so only the sign of its imaginary zero says on which side of
    # the square root's branch cut it is.
    below = f"jnp.fft.fftn({x} - {2 ** math.ceil(x.bits.whole + 1)}, axes={dims})"
    mean = f"(sum(lax.broadcasted_iota('int32', {x.shape}, i) for i in {dims}) == 0)"
    # The square root has no derivative at zero, and only rounding decides whether another mode is exactly that.
    below = f"jnp.where({mean}, {below}, 1)" if d.differentiated else below
    forms = (
        f"jnp.fft.ifftn({k} * {a}, axes={dims}).{d.one_of('real', 'imag')}",
        f"jnp.fft.ifftn({k}.conj() * {a} + {b}, axes={dims}).real",
        f"jnp.fft.ifftn({k} * {a}, axes={dims}) - jnp.fft.ifftn({k} * {b}, axes={dims})",
        f"{k} * {a} + jnp.fft.fftn(-{x}, axes={dims}) * {b}",
        f"jnp.fft.ifftn(jnp.where({mean}, jnp.sqrt({below}), 0), axes={dims}).real",
    )
    return d.let(d.one_of(*forms), bits * Bits(4, 0))


@hazard(2)
def transposed_spectrum(d):
    """Fourier space with its dimensions in another order, and a norm that is undone, as in jaxDecomp."""
    x = d.pick("f", rank=2, filled=True)
    dims, order = d.some(range(x.ndim), 1)[:3], d.shuffled(range(x.ndim))
    back, moved = [order.index(dim) for dim in range(x.ndim)], [order.index(dim) for dim in dims]
    bits, sizes = x.bits.summed(math.prod(x.shape[dim] for dim in dims)).rounded(), [x.shape[dim] for dim in dims]
    real = d.one_of("", "r")
    k = d.let(f"jnp.fft.{real}fftn({x}, axes={dims}).transpose({order})", bits)
    a, b = (d.fresh([d.one_of(1, n) for n in k.shape], d.one_of(x.dtype, k.dtype), tame=True) for _ in "ab")
    modes = d.one_of(f"{k} * {a}", f"{k} * {a} + {b}", f"jnp.where({b}.real > 0, {k}, {a})")
    inverse = f"jnp.fft.i{real}fftn({modes}, {sizes}, {moved}).transpose({back}).real"
    return d.let(d.one_of(inverse, f"{inverse} * 12 / 12"), bits * Bits(4, 0))


@hazard(2)
def own_reduction(d):
    """A `lax.reduce` whose initial value is not neutral. Sums are short, as XLA repeats it in long ones."""
    x = d.pick("i", rank=1, filled=True) if d.chance(0.5) else d.pick(REAL, exact=True, rank=1, filled=True)
    require(not d.differentiated)
    dim, how = d.dim(x), d.one_of("a + b", "jnp.maximum(a, b)")
    require(x.shape[dim] > 1 and (x.shape[dim] <= 24 or "max" in how))
    source = f"lax.reduce(lax.optimization_barrier({x}), np.array(2, '{x.dtype}'), lambda a, b: {how}, ({dim},))"
    return d.let(source, (x.bits | Bits(2, 0)).summed(x.shape[dim] + 1), open_zeros="+" in how)


@hazard(2)
def borrowed_feature(d):
    """A mutable reference, or a `shard_map` of the user's own."""
    x = d.pick(NUMBERS, rank=1, filled=True)
    require(not d.differentiated)
    return d.let(
        f"{d.one_of('through_a_reference', 'through_a_shard_map')}({x})", x.bits.summed(2), open_zeros=True
    )
