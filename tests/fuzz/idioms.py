"""Loops and stencils as simulations write them, and near misses that the same passes must leave alone."""

import itertools
import math

import numpy as np

from tests.fuzz.steps import particles
from tests.fuzz.writer import Bits, require

IDIOMS = []


def idiom(weight):
    def register(fn):
        IDIOMS.extend([fn] * weight)
        return fn

    return register


def grid_and_particles(d):
    """Returns a grid, particles on it, and the bits that a value read from the grid may need."""
    grid = d.pick("f", rank=1, filled=True)
    require(grid.ndim <= 3 and grid.size >= 16)
    return grid, particles(d, grid), (grid.bits | Bits(0, 0)) * Bits(0, grid.ndim)


@idiom(8)
def loop_by_counter(d):
    """A loop that slices particles at its counter.

    The slices mostly tile the particles. Otherwise they overlap, leave gaps, run backwards or are clamped.
    """
    grid, x, bits = grid_and_particles(d)
    count, options = x.shape[0], f"{d.chance(0.8)}, 'int32'"
    size = d.one_of(1, *(count // n for n in (2, 3, 4, 6) for _ in "ab" if count >= n))
    iterations = max(1, count // size + d.one_of(0, 0, 0, 0, -1, 1))
    low = d.one_of(0, 0, 0, 1)
    odd = (
        f"i * {size} + 1",
        f"i * {size + 1}",
        f"i * {size - 1}",
        f"({iterations - 1} - i) * {size}",
        f"(i - 1) * {size}",
    )
    start, target = (d.one_of(*odd) if d.chance(0.2) else f"i * {size}" for _ in "ab")
    rows = d.one_of(
        f"lax.dynamic_slice_in_dim({x}, {start}, {size})",
        f"lax.dynamic_slice({x}, ({start}, 0 * i), ({size}, {grid.ndim}))",
        f"{x}[{start} + jnp.arange({size})]",
        f"{x}[{start}][None]"
        if size == 1
        else f"{x}[:{count // size * size}].reshape(-1, {size}, {grid.ndim})[i]",
    )
    values, numbers = f"read({grid}, {rows}, {options})", f"({start} + jnp.arange({size}))"
    column = d.one_of(f"jnp.zeros({count}, '{x.dtype}')", f"{x}[:, 0]")
    # In a loop of one iteration this mask is a constant, and XLA leaves NaN × False open.
    masked = values if d.wild and iterations - low == 1 else f"{values} * ({numbers} < {count - 2})"
    body, first = d.one_of(
        (f"paint(c, {rows}, {options})", grid),
        (f"paint(c, {rows} + ({numbers} % 2)[:, None].astype(c.dtype), {options})", grid),
        (f"paint(c, {rows} + (i % 3).astype(c.dtype), {options})", grid),
        (f"c + {values}.sum()", f"jnp.zeros((), '{x.dtype}')"),
        (f"lax.dynamic_update_slice(c, {values}, ({target},))", column),
        (f"c.at[{target} + jnp.arange({size})].{d.one_of('set', 'add')}({values})", column),
        (f"lax.dynamic_update_slice(c, {masked}, ({target},))", column),
        (f"lax.dynamic_update_slice(c, {values} - c[0], ({target},))", column),
        (f"lax.dynamic_update_slice(c, {rows} + {values}[:, None], ({target}, 0 * i))", x),
    )
    step = f"lambda i, c: (lambda i: {body})(jnp.asarray(i, 'int32'))"
    loop = d.one_of(
        f"lax.fori_loop({low}, {iterations}, {step}, {first})",
        f"lax.scan(lambda c, i: (({step})(i, c), None), {first}, jnp.arange({low}, {iterations}), "
        f"reverse={d.chance(0.3)})[0]",
    )
    return d.let(loop, (bits | x.bits).summed(iterations * size + 2), open_zeros=True)


@idiom(4)
def padded_chunks(d):
    grid, x, bits = grid_and_particles(d)
    count, options = x.shape[0], f"{d.chance(0.8)}, 'int32'"
    size = count // d.between(2, 5) + d.between(1, 3)
    spare = -count % size
    fill = d.one_of("", "", ", constant_values=-7", ", constant_values=1.5", ", mode='edge'", ", mode='wrap'")
    widths = (spare, 0) if d.chance(0.15) else (0, spare)
    chunks = f"jnp.pad({x}, ({widths}, (0, 0)){fill}).reshape(-1, {size}, {grid.ndim})"
    kept = d.one_of(count, count, count, count - 1, count + spare)
    forms = (
        f"lax.scan(lambda g, p: (paint(g, p, {options}), None), {grid}, {chunks})[0]",
        f"lax.map(lambda p: read({grid}, p, {options}), {chunks}).ravel()[:{kept}]",
        f"lax.map(lambda p: read({grid}, p[None], {options})[0], {x}, batch_size={size})",
        f"jnp.concatenate([read({grid}, {x}[i : i + {size}], {options}) "
        f"for i in range(0, {count}, {size - d.one_of(0, 0, 0, 1)})])",
        f"unrolled(lambda g, i: paint(g, {x}[i : i + {size}], {options}), {grid}, "
        f"range(0, {count}, {size + d.one_of(0, 0, 0, 1)}))",
    )
    return d.let(d.one_of(*forms), bits.summed(2 * count + 1), open_zeros=True)


@idiom(3)
def loop_over_corners(d):
    grid, x, bits = grid_and_particles(d)
    corners = d.shuffled(list(itertools.product((0, 1), repeat=grid.ndim)))
    cell = f"tuple(((jnp.floor({x}).astype('int32') + o) % np.array({grid.shape}, 'int32')).T)"
    weight = f"(1 - jnp.abs({x} - jnp.floor({x}) - o.astype('{x.dtype}'))).prod(-1)"
    body, first, part = d.one_of(
        (f"c.at[{cell}].add({weight}), None", grid, 0),
        (f"c.at[{cell}].max({weight}), None" if not d.differentiated else "c, None", grid, 0),
        (f"c + {grid}[{cell}] * {weight}, None", f"0 * {x}[:, 0]", 0),
        (f"c, {grid}[{cell}] * {weight}", "0", 1),
        (f"c.at[{cell}].add({weight}), c[{cell}]", grid, 1),
    )
    loop = f"lax.scan(lambda c, o: ({body}), {first}, np.array({corners}, 'int32'), reverse={d.chance(0.3)})"
    return d.let(f"{loop}[{part}]", bits.summed(x.shape[0] + 8), open_zeros=True)


def neighbour(d, name, size):
    """The source of an index computed from `name`: mostly a shift, and otherwise something that is not."""
    by = d.one_of(0, 1, 1, -1, -1, 2, -3)
    usual = (name, f"({name} + {by}) % {size}", f"({name} + {by}) % {size}", f"{name} + {by}")
    odd = (f"jnp.clip({name} + {by}, 0, {size - 1})", f"{size - 1} - {name}", f"{name} // 2", f"2 * {name}")
    return d.one_of(
        *usual * 3, *odd, f"jnp.abs({name} - 1)", f"-{name}", f"{name} * 3 % {size}", f"0 * {name} + 1"
    )


@idiom(6)
def stencil_by_indices(d):
    grid = d.pick("fi", rank=1, filled=True)
    require(grid.ndim <= 3 and grid.size >= 16)
    names = "ijk"[: grid.ndim]
    dtype = d.one_of("int32", "int32", "int64", "int8", "uint8")
    require(max(grid.shape) < 120)

    def place():
        order = d.shuffled(names) if d.chance(0.1) else names
        return ", ".join(neighbour(d, name, size) for name, size in zip(order, grid.shape))

    mode = d.one_of("", "", "mode='clip'", "mode='fill', fill_value=2")
    term = f"{grid}.at[{place()}].get({mode}) - {grid}[{place()}]"
    shape = tuple(size - d.one_of(0, 0, 0, 0, 1) * (size > 1) for size in grid.shape)
    given, indices = ", ".join(names), f"jnp.indices({shape}, '{dtype}', sparse={d.chance(0.3)})"
    nested = f"lambda {given}: {term}"
    for name in reversed(names):
        nested = f"jax.vmap({nested}, {tuple(0 if each == name else None for each in names)})"
    forms = (
        f"(lambda {given}: {term})(*{indices})",
        f"{nested}(*(jnp.arange(n, dtype='{dtype}') for n in {shape}))",
        f"jax.vmap(lambda {given}: {term})(*jnp.unravel_index(jnp.arange({math.prod(shape)}), {shape}))",
        f"(lambda {given}: {grid}.at[{place()}].{d.one_of('add', 'add', 'set')}"
        f"({grid}[{given}], {d.one_of('', 'mode=' + repr('clip'))}))(*jnp.indices({shape}, '{dtype}'))",
    )
    source = d.one_of(*forms)
    return d.let(source, (grid.bits | Bits(2, 0)).summed(grid.size + 2), open_zeros=".add(" in source)


@idiom(4)
def many_steps(d):
    """Time steps that each leave residuals, which a gradient under a memory limit recomputes."""
    require(d.differentiated and not d.wild)
    x = d.pick("f", rank=1, filled=True)
    require(x.bits.whole < 6)
    dim, iterations = d.dim(x), d.between(2, 9)
    forms = (
        f"jnp.sin(c) * jnp.cos(jnp.roll(c, 1, {dim})) + t",
        f"jnp.tanh(c * t + {x}) - jnp.sin(c).mean()",
        f"jnp.sin(jnp.fft.ifft(jnp.fft.fft(c, axis={dim}) * 0.5j, axis={dim}).imag + t) * jnp.cos(c)",
        "jnp.sin(c + jax.random.uniform(jax.random.fold_in(jax.random.key(1), t * 8), c.shape, c.dtype))",
        f"lax.cond(t > 0.3, jnp.sin, lambda c: jnp.cos(jnp.flip(c, {dim})), c)",
        f"lax.fori_loop(0, 2, lambda _, c: jnp.sin(c + t) + jnp.cumsum(c, {dim}) / {4 * x.shape[dim]}, c)",
    )
    return d.let(stepped(d, f"lambda c, t: {d.one_of(*forms)}", x, iterations, x.dtype), Bits(6, 0).rounded())


def stepped(d, step, first, iterations, dtype):
    """The source of one of the many ways to apply `step` repeatedly to `first`."""
    step = f"jax.checkpoint({step})" if d.chance(0.15) else f"({step})"
    times = f"(jnp.arange({iterations}, dtype='{dtype}') / 8)"
    scan = f"lax.scan(lambda c, t: ({step}(c, t), None), {{}}, {{}}, reverse={d.chance(0.3)})[0]"
    return d.one_of(
        scan.format(first, times),
        scan.format(first, times),
        scan.format(scan.format(first, times), times),
        f"lax.scan(lambda c, ts: ({scan.format('c', 'ts')}, None), {first}, jnp.stack([{times}] * 2))[0]",
        f"(lambda c, y: c + y[::2].mean(0))(*lax.scan(lambda c, t: ({step}(c, t), jnp.sin(c)), {first}, {times}))",
        f"lax.fori_loop(0, {iterations}, lambda i, c: {step}(c, {times}[i]), {first})",
        f"unrolled({step}, {first}, {times}[:5])",
        f"unrolled({step}, {first}, {times}[:5])",
    )


@idiom(1)
def simulation(d):
    """A small N-body run. Positions are far from the edges of cells, where rounding would change a gradient."""
    require(not d.wild and d.float == np.float64 and not d.lines)
    shape = d.shape(d.one_of(1, 2, 2), most=150)
    require(math.prod(shape) >= 16)
    x = particles(d, d.let(f"jnp.zeros({shape})", Bits(0, 0)))
    step = f"lambda c, t: c + force(c, {shape}) * (t + 1) / 64"
    return d.let(stepped(d, step, f"({x} + 0.2173)", d.between(2, 5), x.dtype), Bits(8, 0).rounded())
