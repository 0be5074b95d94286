"""Interactions between particles: a list of pairs, a term for each pair, a mask, and a reduction.

Positions are multiples of 1/4 in a box whose side is a power of two, and terms are polynomials. So a distance is
exact, and a pair that lies right on a cutoff is on the same side of it in whatever order it is computed.
"""

import math
from typing import NamedTuple

import numpy as np

from tests.fuzz.writer import Bits, Value, require

BOX = 4
POSITION, SQUARE, INDEX = Bits(2, 2), Bits(6, 4), Bits(12, 0)
# The shapes that the particles may have. Most are not divisible by most meshes.
LATTICES = ((4, 4), (6, 4), (5, 5), (8, 4), (1, 37), (8, 6), (4, 4, 4), (8, 8), (3, 4, 6), (61, 1), (12, 8))
# Widths on either side of those that are unrolled, and of those of vector registers.
WIDTHS = (1, 2, 3, 5, 8, 9, 12, 16, 17, 20, 27, 32, 33, 40, 48, 64, 70)


def integers(d, array, dtype="int32"):
    return d.given(np.asarray(array, dtype), INDEX)


def positions(d, count, rank, box=BOX):
    """A new input of positions, which are spread evenly, sorted, or mostly in one clump."""
    quarters = d.data.integers(0, 4 * box, (count, rank))
    if d.chance(0.25):
        is_in_clump = d.data.random((count, 1)) < d.one_of(0.7, 1)
        quarters = np.where(is_in_clump, (quarters % 4 + d.between(0, 4 * box)) % (4 * box), quarters)
    if d.chance(0.3):
        quarters = quarters[np.argsort(quarters[:, 0], kind="stable")]
    return d.given((quarters / 4).astype(d.float), Bits(math.log2(box), 2))


def weights(d, count):
    """A new input with a number for each particle. In a wild program, some are NaN or infinite."""
    return d.fresh((count,))._replace(bits=POSITION)


def nearest(d, offset):
    """The source of an offset, mostly taken to its nearest periodic image."""
    return d.one_of(
        f"({offset})",
        f"nearest_image({offset}, {BOX})",
        f"nearest_image({offset}, {BOX})",
        f"(({offset} + {BOX // 2}) % {BOX} - {BOX // 2})",
    )


def neighbour_table(d, x, form=None):
    """An array of shape (particles, K) that names each particle's neighbours. Some of the slots are empty."""
    count, rank = x.shape
    width = d.one_of(*(k for k in WIDTHS if k * count * rank <= 6000))
    rows = f"jnp.arange({count}, dtype='int32')"
    form = form or d.one_of("stored", "stored", "near", "cells", "cells", "ranges", "band", "chain", "all")
    if form == "stored":
        table = d.indices((count, width), count, inside=d.chance(0.4))
    elif form == "near":  # neighbours are nearby rows, and lists are padded with the number of particles
        near = (np.arange(count)[:, None] + d.data.integers(-5, 6, (count, width))) % count
        table = integers(d, np.where(np.arange(width) < d.data.integers(0, width + 1, (count, 1)), near, count))
    elif form == "cells":
        capacity = d.between(1, 6000 // (count * rank * 3**rank) % 12 + 1)
        table = d.let(f"candidates({x}, {BOX}, {d.one_of(2, 4, 4, 8)}, {capacity}, {d.chance(0.5)})", INDEX)
    elif form == "ranges":
        key = d.let(f"jnp.floor({x}[:, 0] * {d.one_of(1, 2, 4)}).astype('int32')", INDEX)
        start = d.let(f"jnp.searchsorted(jnp.sort({key}), {key} - 1)", INDEX)
        forms = (
            f"jnp.argsort({key})[{start}[:, None] + jnp.arange({width})]",
            f"jax.vmap(lambda s: lax.dynamic_slice(jnp.argsort({key}), (s,), ({min(width, count)},)))({start})",
        )
        table = d.let(d.one_of(*forms), INDEX)
    elif form == "band":
        wrap = d.one_of(f" % {count}", "")
        table = d.let(f"({rows}[:, None] + jnp.arange({width}) * {d.one_of(1, 1, 3, -1)} - 2){wrap}", INDEX)
    elif form == "chain":
        cells, around = d.one_of(3, 8, 13, 64), d.between(1, 5)
        slots = d.indices((cells, -(-width // around)), count, inside=d.chance(0.5))
        table = d.let(f"{slots}[{d.indices((count, around), cells).name}].reshape({count}, -1)", INDEX)
    else:
        table = d.let(f"jnp.broadcast_to({rows}, ({count}, {count}))", INDEX)
    for _ in range(d.one_of(0, 0, 0, 1, 1, 2)):
        table = edited(d, table, x)
    return table


def edited(d, table, x):
    """A table with its rows sliced, joined, reordered or compacted."""
    count, width = table.shape
    rows = f"jnp.arange({count})[:, None]"
    if d.chance(0.4):
        kept = d.between(1, width + 2)
        offset = nearest(d, f"{x}[{table}] - {x}[:, None]")
        near = d.let(f"(({offset} ** 2).sum(-1) < {d.one_of(1, 2.25, 4)}) & ({table} < {count})", INDEX)
        empty, wide = f"jnp.full(({count}, {kept}), {count}, 'int32')", f"{table}.astype('int32')"
        forms = (
            f"{empty}.at[{rows}, jnp.where({near}, jnp.cumsum({near}, 1) - 1, {kept})].set({wide}, mode='drop')",
            f"{empty}.at[{rows}, jnp.where({near}, jnp.cumsum({near}, 1) - 1, {kept - 1})].set({wide})",
            f"jax.vmap(lambda j, m: jnp.full({width}, {count}).at[jnp.where(m, jnp.cumsum(m) - 1, {width - 1})]"
            f".set(j))({wide}, {near})[:, :{kept}]",
            f"jax.vmap(lambda j, m: j[jnp.nonzero(m, size={kept}, fill_value=0)[0]])({table}, {near})",
            f"jnp.take_along_axis({table}, jnp.argsort(~{near}, axis=1), 1)[:, :{kept}]",
        )
        return d.let(d.one_of(*forms), INDEX)
    forms = (
        f"{table}[:, {d.between(0, width - 1)} :: {d.one_of(1, 1, 2, -1)}]",
        f"{table}[:, : {d.between(1, width)}]",
        f"jnp.concatenate([{table}, {rows}], 1)",
        f"jnp.concatenate([{table}[:, : {width // 2}], jnp.roll({table}, 1, 0), {table}[:, -1:] + 1], 1)",
        f"jnp.pad({table}, ((0, 0), ({d.between(0, 2)}, {d.between(0, 9)})), constant_values={count})",
        f"jnp.roll({table}, {d.between(-3, 3)}, 1)",
        f"{table}[{table}[:, :2], : {d.between(1, 9)}].reshape({count}, -1)",
    )
    return d.let(d.one_of(*forms), INDEX)


class Pairs(NamedTuple):
    """Pairs of particles, as a table with dimensions for particles and for neighbours, or as a list of edges.

    Attributes:
        other: The second particle of each pair.
        count: The number of particles.
        inner: The dimensions of a table that run over one particle's neighbours.
        owner: The first particle of each pair in a list of edges, and None for a table.
    """

    other: Value
    count: int
    inner: tuple = ()
    owner: Value | None = None

    def own(self, x, trailing=()):
        """The source of the first particle's value of `x`, which has the `trailing` shape for each particle."""
        if self.owner:
            return f"{x}[{self.owner}]"
        lattice = tuple(n for dim, n in enumerate(self.other.shape) if dim not in self.inner)
        return f"jnp.expand_dims({x}.reshape({(*lattice, *trailing)}), {self.inner})"

    def reduced(self, term, how):
        """The source of the "sum", "min" or "max" of `term` over each particle's pairs."""
        if self.owner:
            return f"jax.ops.segment_{how}({term}, {self.owner}.astype('int32'), {self.count})"
        return f"{term}.{how}({self.inner}).reshape({(self.count, *term.shape[self.other.ndim :])})"


def arranged(d, table, lattice):
    """The pairs of a table of shape (particles, K), in one of the shapes in which codes keep them."""
    count, width = table.shape
    form = d.one_of(*["rows"] * 5, "columns", "columns", "lattice", "lattice", "blocks", "flat", *["edges"] * 4)
    if form == "columns":
        return Pairs(d.let(f"{table}.T", INDEX), count, (0,))
    if form == "lattice":
        other = d.let(f"{table}.reshape({(*lattice, width)})", INDEX)
        if d.chance(0.25):
            return Pairs(d.let(f"jnp.moveaxis({other}, -1, 0)", INDEX), count, (0,))
        return Pairs(other, count, (len(lattice),))
    if form == "blocks":
        first = d.one_of(*(n for n in range(1, width + 1) if width % n == 0))
        return Pairs(d.let(f"{table}.reshape({count}, {first}, -1)", INDEX), count, (1, 2))
    if form == "flat":
        owner = d.one_of(f"jnp.repeat(jnp.arange({count}), {width})", f"jnp.arange({count * width}) // {width}")
        return Pairs(d.let(f"{table}.ravel()", INDEX), count, owner=d.let(owner, INDEX))
    if form == "edges":
        size = d.one_of(d.between(count // 2, count * width + 5), d.between(2 * count, 6 * count))
        if d.chance(0.3):  # edges in order, between particles with nearby numbers
            owner = np.sort(d.data.integers(0, count, size))
            other = integers(d, (owner + d.data.integers(-3, 4, size)) % (count + 1))
            return Pairs(other, count, owner=integers(d, owner))
        if d.chance(0.5):
            return Pairs(d.indices((size,), count), count, owner=d.indices((size,), count, inside=d.chance(0.5)))
        kept = d.let(f"jnp.nonzero({table}.ravel() % 3 > 0, size={size}, fill_value={count * width})[0]", INDEX)
        return Pairs(d.let(f"{table}.ravel()[{kept}]", INDEX), count, owner=d.let(f"{kept} // {width}", INDEX))
    return Pairs(table, count, (1,))


class Geometry(NamedTuple):
    """What is known of each pair.

    Attributes:
        offset: The vector from the first particle to the second.
        square: Its squared length.
        mask: Whether the pair counts.
    """

    offset: Value
    square: Value
    mask: Value


def geometry(d, pairs, x):
    j, count = pairs.other, pairs.count
    mask = f"({j} < {count})"
    forms = [f"{x}[{j}]"] * 4 + [
        f"{x}.at[{j}].get(mode='fill', fill_value=1)",
        f"jnp.take({x}, {j}, 0, mode='wrap')",
    ]
    forms += [f"jnp.stack([{x}[:, k][{j}] for k in range({x.shape[1]})], -1)"]
    if d.wild:  # an empty slot reads NaN, which the mask may or may not hide
        forms += [f"{x}.at[{j}].get(mode='fill')"] * 3
    offset = d.let(nearest(d, f"{d.one_of(*forms)} - {pairs.own(x, x.shape[1:])}"), POSITION, open_zeros=True)
    forms = (f"({offset} ** 2).sum(-1)", f"({offset} * {offset}).sum(-1)", f"jnp.vecdot({offset}, {offset})")
    square = d.let(d.one_of(*forms, forms[0]), SQUARE)
    near = f"({square} {d.one_of('<', '<=')} {d.one_of(0.0625, 1, 1, 2.25, 4, 100)})"
    others = f"({j} != {pairs.own(f'jnp.arange({count})')})"
    mask = d.one_of(mask, near, f"{mask} & {near}", f"{mask} & {near} & {others}", f"~{mask} | {near}")
    return Geometry(offset, square, d.let(mask, INDEX))


def scalar_term(d, pairs, g):
    """A number for each pair. Some of the forms are NaN or infinite where the mask is false."""
    mass, square = weights(d, pairs.count), g.square
    forms = [
        (f"{square}", SQUARE),
        (f"{mass}[{pairs.other}]", POSITION),
        (f"{mass}[{pairs.other}] * {pairs.own(mass)} + {square}", Bits(7, 4)),
        (f"jnp.maximum(2 - {square}, 0) * {mass}[{pairs.other}]", Bits(3, 6)),
        (f"jnp.where({square} < 1, {square}, jnp.abs({g.offset}).max(-1))", POSITION | Bits(0, 4)),
    ]
    if not d.differentiated:
        forms += [(f"{square} / {g.mask}", SQUARE), (f"jnp.where({g.mask}, {square}, jnp.nan)", SQUARE)]
    if not d.wild:
        forms += [(f"({square} + 0.25) ** -1.5", Bits(3, 0).rounded()), (f"jnp.exp(-{square})", SQUARE.rounded())]
    return d.let(*d.one_of(*forms), open_zeros=True)


def longest_row(pairs):
    return pairs.other.size if pairs.owner else pairs.other.size // pairs.count


def force(d, pairs, x):
    """A vector for each particle: a sum of pair forces, with or without reactions, or an energy's gradient."""
    if d.chance(0.2):
        name, parameter = d.begin_function(x.shape, x)
        g = geometry(d, pairs, parameter)
        d.end_function(name, d.let(f"jnp.where({g.mask}, 1 - {g.square}, 0).sum()", Bits(0, 0)))
        return d.let(f"jax.grad({name})({x})", Bits(3, 2).summed(2 * pairs.other.size), open_zeros=True)
    g = geometry(d, pairs, x)
    term = scalar_term(d, pairs, g)
    forms = (
        f"jnp.where({g.mask}[..., None], {term}[..., None] * {g.offset}, 0)",
        f"jnp.where({g.mask}, {term}, 0)[..., None] * {g.offset}",
    )
    each = d.let(d.one_of(*forms), term.bits * POSITION)
    if d.chance(0.25):
        source = f"{pairs.reduced(each, 'sum')}.at[{pairs.other}].add(-{each})"
        return d.let(source, each.bits.summed(2 * pairs.other.size))
    return d.let(pairs.reduced(each, "sum"), each.bits.summed(longest_row(pairs)))


def statistic(d, pairs, x):
    """Any other reduction over the pairs."""
    g, j, count = geometry(d, pairs, x), pairs.other, pairs.count
    term = scalar_term(d, pairs, g)
    zeroed = d.let(f"jnp.where({g.mask}, {term}, 0)", term.bits)
    row, total = term.bits.summed(longest_row(pairs)), term.bits.summed(j.size)
    bins, bin_of = d.one_of(1, 4, 7, 40), f"jnp.floor(jnp.nan_to_num({g.square}) * 2).astype('int32')"
    forms = [
        (pairs.reduced(zeroed, "sum"), row),
        (f"{zeroed}.sum()", total),
        (
            f"jnp.zeros({bins}, '{term.dtype}').at[{bin_of}].add({zeroed}, mode='{d.one_of('drop', 'clip')}')",
            total,
        ),
        (f"jnp.bincount(jnp.where({g.mask}, {bin_of}, {bins}).ravel(), length={bins})", INDEX),
        (f"jnp.histogram({g.square}, jnp.arange({bins + 1}.0) / 2, weights={zeroed})[0]", total),
        (f"jnp.zeros({count}, '{term.dtype}').at[{j}].add({zeroed})", total),
        (f"jnp.arange({count}).at[{j}].min(jnp.where({g.mask}, {pairs.own(f'jnp.arange({count})')}, 99))", INDEX),
    ]
    if term.exact:
        forms += [(pairs.reduced(zeroed, how), term.bits) for how in ("min", "max")]
    if not pairs.owner:
        inner, last, far = pairs.inner, pairs.inner[-1], f"jnp.where({g.mask}, {g.square}, jnp.inf)"
        rows = tuple(dim for dim in range(j.ndim) if dim not in inner)
        forms += [
            (f"{g.mask}.{d.one_of('any', 'all', 'sum')}({inner})", INDEX),
            (f"{g.mask}.sum({inner}).max()", INDEX),
            (f"{far}.{d.one_of('argmin', 'argmax')}({last})", INDEX),
            (f"jnp.take_along_axis({j}, {far}.argmin({last}, keepdims=True), {last})", INDEX),
            (f"{g.mask}.argmax({last})", INDEX),
            (f"jnp.where({g.mask}, -1, 1).prod({inner})", INDEX),
            (f"{zeroed}.sum({rows})", total),
            (f"jnp.cumsum({zeroed}, {last})", row),
            (f"lax.cumsum({zeroed}, {last}, reverse=True).sum({inner})", row.summed(longest_row(pairs))),
            (f"({zeroed} - {zeroed}.max({inner}, keepdims=True)).sum({inner})", row.summed(2)),
            (f"jnp.where({g.mask}.sum({inner}, keepdims=True) > 2, {zeroed}, 1).sum({inner})", row),
            (f"{zeroed}.sum({last}).sum() + {zeroed}", total.summed(2)),
            (f"jnp.sort({g.square}, {last}).take(np.arange(1), {last})", SQUARE),
        ]
    source, bits = d.one_of(*forms)
    require(term.exact or ".max(" not in source)  # rounding could break a tie, and so change a gradient
    return d.let(source, bits, open_zeros=True)


def ragged_loops(d, x):
    """A vector for each particle, from a vmapped nest of loops and branches whose trip counts are data."""
    count, rank = x.shape
    mass = weights(d, count)

    def nest(level, depth):
        """The source of what becomes of the total `t<level>` at the particle `j<level>`."""
        j, t, offset = f"j{level}", f"t{level}", f"{x}[j{level}] - own"
        if level == depth:
            return d.one_of(
                f"{t} + {nearest(d, offset)} * {mass}[{j}]",
                f"{t} + jnp.where((({offset}) ** 2).sum() < 4, {offset}, 0)",
                f"jnp.maximum({t}, {offset})",
                f"{t}.at[{j} % {rank}].add({mass}[{j}])",
                f"{mass}[{j}] - {t}[::-1]",
            )
        body = f"(lambda j{level + 1}, t{level + 1}: {nest(level + 1, depth)})"
        form = d.one_of("scan", "cond", "fixed", *(() if d.differentiated else ("range",) * 3 + ("list", "until")))
        if form == "scan":
            table = d.indices((count, d.one_of(1, 3, 9)), count)
            return f"lax.scan(lambda t, j: ({body}(j, t), None), {t}, {table}[{j}], reverse={d.chance(0.2)})[0]"
        if form == "cond":
            return d.one_of(
                f"lax.cond({mass}[{j}] > {d.one_of(-9, 0, 2, 9)}, {body}, lambda j, t: t, {j}, {t})",
                f"lax.switch({j} % 4, [{body}, lambda j, t: -t, lambda j, t: own], {j}, {t})",
            )
        if form == "fixed":
            return f"lax.fori_loop(0, {d.one_of(0, 1, 4, 9)}, lambda k, t: {body}({j} + k, t), {t})"
        if form == "range":  # some ranges are empty or run backwards, and some pass the end of the particles
            start = d.data.integers(0, count, count)
            trips = d.data.integers(-1, d.one_of(1, 3, 10), count) * (d.data.random(count) < d.one_of(0.1, 1, 1))
            return f"lax.fori_loop({integers(d, start)}[{j}], {integers(d, start + trips)}[{j}], {body}, {t})"
        if form == "list":
            after = integers(d, np.arange(count) + d.data.integers(count // 8, count // 2, count))
            step, first = f"lambda s: ({after}[s[0]], {body}(*s))", f"jnp.abs({j}.astype('int32') % {count})"
            return f"lax.while_loop(lambda s: s[0] < {count}, {step}, ({first}, {t}))[1]"
        step = f"lambda s: (s[0] + 1, {body}({j} + s[0], s[1]))"
        return f"lax.while_loop(lambda s: (s[0] < 7) & (s[1].sum() < 3), {step}, (0, {t}))[1]"

    depth = d.one_of(1, 1, 2, 2, 3)
    one = f"lambda own, j0: (lambda t0: {nest(0, depth)})({d.one_of('own', 'jnp.zeros_like(own)')})"
    rows = f"jnp.arange({count}, dtype='int32')"
    forms = [f"jax.vmap({one})({x}, {rows})"] * 4
    forms += [
        f"jax.vmap({one}, (1, 0), 1)({x}.T, {rows}).T",
        f"lax.map(lambda r: ({one})(*r), ({x}, {rows}), batch_size={d.one_of(None, 4, 7)})",
    ]
    if count % 4 == 0:
        forms += [f"jax.vmap(jax.vmap({one}))({x}.reshape(4, -1, {rank}), {rows}.reshape(4, -1)).reshape{x.shape}"]
    return d.let(d.one_of(*forms), Bits(4, 4).summed(10**depth), open_zeros=True)


def loop_over_slots(d, x):
    """A vector for each particle, from a loop that is not vmapped but whose body works row by row."""
    table = neighbour_table(d, x)
    count, width = table.shape
    term = nearest(d, f"{x}[j] - {x}")
    trips = integers(d, d.data.integers(0, width + 1, count))
    body = f"lambda k, t: (lambda j: t + jnp.where((k < {trips})[:, None], {term}, 0))({table}[:, k])"
    forms = [
        f"lax.fori_loop(0, {width}, {body}, 0 * {x})",
        f"lax.scan(lambda t, j: (t + {term}, None), {x}, {table}.T)[0]",
        f"lax.map(lambda j: {term}, {table}.T).sum(0)",
        # This body reads other rows of its carry, so the rows must take their turns together.
        f"lax.scan(lambda t, j: (jnp.maximum(t, t[j] - 0.25), None), {x}, {table}.T)[0]",
    ]
    if not d.differentiated:
        forms += [
            f"lax.fori_loop(0, {trips}.max(), {body}, {x})",
            f"lax.while_loop(lambda s: (s[0] < {trips}).any(), lambda s: (s[0] + 1, ({body})(*s)), (0, {x}))[1]",
            # Here a row that has finished still changes, for as long as any other row is active.
            f"lax.while_loop(lambda s: (s[0] < {trips}).any(), lambda s: (s[0] + 1, s[1] + {x}), (0, {x}))[1]",
        ]
    return d.let(d.one_of(*forms), POSITION.summed(width + 1), open_zeros=True)


def all_pairs(d, x):
    """A vector for each particle, from every particle of the same or of another set."""
    y = x if d.chance(0.6) else positions(d, d.one_of(5, 19, 40), x.shape[1])
    offset = nearest(d, "b - a")
    term = f"lambda a, b: (lambda r: jnp.where((r * r).sum(-1, keepdims=True) < 2.25, r, 0))({offset})"
    forms = (
        f"({term})({x}[:, None], {y}[None]).sum(1)",
        f"({term})({x}[None], {y}[:, None]).sum(0)",
        f"jax.vmap(lambda a: ({term})(a, {y}).sum(0))({x})",
        f"jax.vmap(jax.vmap({term}, (None, 0)), (0, None))({x}, {y}).sum(1)",
        f"(jnp.triu(jnp.ones(({x.shape[0]}, {y.shape[0]}), bool), 1)[..., None] * ({x}[:, None] - {y})).sum(1)",
        f"{y}[(({x}[:, None] - {y}) ** 2).sum(-1).argmin(1)]",
    )
    return d.let(d.one_of(*forms), POSITION.summed(y.shape[0]), open_zeros=True)


def any_force(d, x, lattice, pairs=None):
    if pairs or d.chance(0.45):
        return force(d, pairs or arranged(d, neighbour_table(d, x), lattice), x)
    return d.one_of(ragged_loops, ragged_loops, ragged_loops, loop_over_slots, all_pairs)(d, x)


def moved(d, x, push):
    """Positions after a push. They are exact again, and their gradient is that of a small step."""
    require(push.exact)
    small = f"jnp.clip(jnp.nan_to_num({push}), -9, 9)"
    step = f"lax.stop_gradient(jnp.floor({small}) / 4) + ({small} - lax.stop_gradient({small})) / 16"
    return d.let(f"({x} + {step}) % {BOX}", POSITION, open_zeros=True)


def time_steps(d, x, lattice):
    """Particles move under a force. Their list of neighbours is kept, rebuilt, or rebuilt under a `cond`."""
    steps, form = d.between(2, 4), d.one_of("kept", "kept", "rebuilt", "carried", "carried")
    if form == "carried":
        # With fewer particles, a sort of them would count as small and be left alone.
        count = d.one_of(96, 101, 128)
        x = positions(d, count, d.one_of(1, 1, 2))
        build, parameter = d.begin_function(x.shape, x)
        d.end_function(build, table := neighbour_table(d, parameter, d.one_of(None, "cells", "cells")))
        require(table.shape[1] < 64)
        counts = d.one_of(*[f"j < {count}"] * 3, "j != -1", f"j < jnp.arange({count})[:, None]")
        push = f"jnp.where(({counts})[..., None], {nearest(d, 'x[j] - x[:, None]')}, 0).sum(1)"
        due = d.one_of("i % 2 == 1", "i == 0", f"jnp.abs(x - {x}).max() > 3", "x[0, 0] > 1")
        step = f"lambda i, x, j: ((x + {push}) % {BOX}, lax.cond({due}, {build}, lambda _: j, x))"
        first = d.one_of(f"{build}({x})", f"{d.indices(table.shape, count)}.astype('{table.dtype}')")
        loop = f"lax.fori_loop(0, {steps}, lambda i, s: ({step})(i, *s), ({x}, {first}))"
        last, listed = d.let_several(loop, 2, POSITION | INDEX)
        d.values += [listed] * d.chance(0.5)
        return last
    pairs = arranged(d, neighbour_table(d, x), lattice) if form == "kept" else None
    step, parameter = d.begin_function(x.shape, x)
    d.end_function(step, moved(d, parameter, any_force(d, parameter, lattice, pairs)))
    forms = (
        f"lax.fori_loop(0, {steps}, lambda _, x: {step}(x), {x})",
        f"lax.scan(lambda x, _: ({step}(x), x), {x}, length={steps})[1]",
        f"lax.scan(lambda x, _: (jax.checkpoint({step})(x), None), {x}, length={steps})[0]",
        f"lax.cond({x}[0, 0] > 0.5, {step}, lambda x: x, {x})",
    )
    return d.let(d.one_of(*forms), POSITION, open_zeros=True)


def friends(d, x):
    """Groups of friends, by spreading the lowest label until nothing changes."""
    count, table = x.shape[0], neighbour_table(d, x)
    offset = nearest(d, f"{x}[{table}] - {x}[:, None]")
    friend = d.let(f"(({offset} ** 2).sum(-1) <= {d.one_of(0.25, 1)}) & ({table} < {count})", INDEX)
    spread = d.one_of(
        f"jnp.minimum(n, jnp.where({friend}, n[{table}], {count}).min(1))",
        f"n.at[{table}].min(jnp.where({friend}, n[:, None], {count}))",
    )
    lines = ["n = state[0]", f"n = {spread}", *["n = n[n]"] * d.chance(0.5), "return n, (n != state[0]).any()"]
    step = d.define("state", lines)
    return d.let(f"lax.while_loop(lambda s: s[1], {step}, (jnp.arange({count}), True))[0]", INDEX)


def interaction(d):
    """The step that makes a program of this theme."""
    lattice = d.one_of(*LATTICES)
    x = positions(d, math.prod(lattice), d.one_of(1, 2, 2, 3, 3))
    form = d.one_of(*["force"] * 9, *["statistic"] * 5, "both", "steps", "steps", "steps", "batch", "friends")
    if form == "force":
        return any_force(d, x, lattice)
    if form == "steps":
        return time_steps(d, x, lattice)
    if form == "friends":
        return friends(d, x)
    if form == "batch":
        name, parameter = d.begin_function(x.shape, x)
        d.end_function(name, result := any_force(d, parameter, lattice))
        return d.let(f"jax.vmap({name})(jnp.stack([{x}, {x}[::-1]]))", result.bits, open_zeros=True)
    pairs = arranged(d, neighbour_table(d, x), lattice)
    result = statistic(d, pairs, x)
    if form == "both":  # two results share the pairs, or the program returns the pairs too
        d.values.append(force(d, pairs, x) if d.chance(0.7) else pairs.other)
    return result
