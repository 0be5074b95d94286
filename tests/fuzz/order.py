"""Particles in no order stream through a grid, in programs that can tell if their rows have been reordered.

A program is a time loop over positions `x`, velocities `v` and a tag `w` for each particle. Its body and the code
after it are drawn from the lists here. Every line leaves these three as small multiples of 1/4, so all is exact.
"""

import math

from tests.fuzz.neighbours import INDEX, integers, positions
from tests.fuzz.writer import Bits, require

# A grid that is small beside the particles counts as a table, by which nothing is sorted.
GRIDS = ((64,), (8, 8), (16, 8), (16, 8), (32, 4), (16, 16), (8, 4, 4), (8, 8, 4))
SMALL = Bits(14, 6)


def kick(d, shape):
    """Lines that change the velocities by way of the grid."""
    cell = f"tuple((jnp.floor(x).astype('int32') % np.array({shape}, 'int32')).T)"
    zeros, field = f"jnp.zeros({shape}, x.dtype)", d.fresh(shape, tame=True)
    painted = d.one_of(f"paint({zeros}, x, True, 'int32')", f"{zeros}.at[{cell}].add(w)", f"{field}")
    # Rounding the grid to quarters keeps what is read from it exact.
    lines = [f"grid = quarters({painted})"]
    if d.chance(0.5):
        lines += [f"grid = jnp.roll(grid, 1, {d.between(0, len(shape) - 1)}) - grid"]
    pull = d.one_of("read(grid, x, True, 'int32')", f"grid[{cell}]")
    return [*lines, f"v = quarters(v + {pull}[:, None])"]


def observation(d, count):
    """The source of a number for each particle that depends on the order of the rows."""
    rows, k = f"jnp.arange({count})", d.between(1, count - 1)
    partner = d.indices((count,), count, inside=d.chance(0.5))
    senders, receivers = (d.indices((3 * count,), count) for _ in range(2))
    key = "jax.random.fold_in(jax.random.key(3), i)"
    return d.one_of(
        f"{rows} % 5",
        f"({rows} < {k})",
        f"{rows} // {k} + i",
        f"jax.random.randint({key}, ({count},), 0, 8)",
        f"jnp.floor(8 * jax.random.uniform({key}, v.shape, v.dtype))[:, -1]",
        f"jax.vmap(lambda key: jax.random.bernoulli(key))(jax.random.split({key}, {count}))",
        f"jax.random.permutation({key}, w)",
        f"{d.fresh((count,), tame=True)}",
        f"{d.fresh((5, count), tame=True)}[i]",
        f"w[{partner}]",
        f"x[{partner}, 0] - x[:, 0]",
        f"w[{d.indices((count, d.one_of(3, 20)), count)}].sum(1)",
        f"jnp.zeros_like(w).at[{partner}].{d.one_of('add', 'set')}(w)",
        f"w[(x[:, 0] * 4).astype('int32') % {count}]",
        "jnp.zeros(64, w.dtype).at[(x[:, 0]).astype('int32')].set(w)[(x[:, 0]).astype('int32')]",
        f"jnp.roll(w, {d.one_of(1, -1, k)})",
        "w[::-1]",
        "jnp.cumsum(w)",
        "jnp.diff(w, prepend=0)",
        f"w[{k}]",
        "w[i]",
        f"w[:{k}].sum()",
        f"w.at[{k}].set(2)",
        f"w.at[:{k}].add(1)",
        "lax.dynamic_update_slice(w, jnp.ones(3, w.dtype), (3 * i,))",
        f"jnp.concatenate([w[{k}:], v[:{k}, 0]])",
        "jnp.argmax(w) % 7",
        "x[jnp.argmin(w), 0]",
        "jnp.argsort(w) % 7",
        "w[jnp.argsort(x[:, 0])]",
        "lax.top_k(w, 3)[1].sum() % 7",
        f"jnp.nonzero(w > 0, size={count})[0] % 7",
        f"jnp.repeat(w.reshape(-1, {math.gcd(count, 4)}).sum(1), {math.gcd(count, 4)})",
        f"v.ravel()[:{count}]",
        f"lax.cond(i % 2 == 0, lambda: w, lambda: ({rows} % 3).astype(w.dtype))",
        "lax.cond(i == 1, lambda: on_the_host(w), lambda: w)",
        "on_the_host(w)",
        f"jax.ops.segment_sum(w[{senders}] - w[{receivers}], {receivers}, {count})",
        # These do not depend on the order, and so must not keep the rows from being reordered.
        "w.max() - w",
        "(v**2).sum(1)",
    )


def streaming(d):
    """The step that makes a program of this theme."""
    shape = d.one_of(*GRIDS)
    count, steps = d.one_of(48, 64, 97, 120, 128, 256, 301), d.between(2, 5)
    x = positions(d, count, len(shape), max(shape))
    v, w = d.fresh(x.shape, tame=True), d.fresh((count,), tame=True)
    link = integers(d, d.data.integers(0, count, count))
    body = ["x, v, w, link = state", *kick(d, shape)]
    for _ in range(d.one_of(0, 1, 1, 2)):
        body.insert(d.one_of(1, len(body)), f"w = quarters(w + ({observation(d, count)}).astype(w.dtype))")
    if d.chance(0.2):  # indices into the particles are themselves carried, and change
        body += [
            "w = quarters(w - x[link, 0])",
            d.one_of(
                "link = link[link]", f"link = (link + 1) % {count}", "link = jnp.where(w > 0, link, link[0])"
            ),
        ]
    body += [f"x = (x + v + {d.one_of('0', 'w[:, None]')}) % np.array({shape}, x.dtype)"]
    stacked = d.one_of("w.sum()", "w.sum()", "x", "w", "x[:5]", "v[::7]", "w[3]", "grid", "jnp.argmax(w)")
    step = d.define("state, i", [*body, f"return (x, v, w, link), {stacked}"])
    first, times = f"({x}, {v}, {w}, {link})", f"jnp.arange({steps})"
    forms = [f"lax.scan({step}, first, {times}, reverse={d.chance(0.2)})"] * 4
    forms += [
        f"lax.scan(jax.checkpoint({step}), first, {times})",
        f"lax.fori_loop(0, {steps}, lambda i, s: {step}(s, i)[0], first), {times}",
        f"lax.scan(lambda s, _: lax.scan({step}, s, {times}), first, length=2)",
        f"lax.scan(lambda s, i: (lax.cond(i != 1, lambda: {step}(s, i)[0], lambda: s), i), first, {times})",
        f"{step}(first, jnp.array(1))",
    ]
    if not d.differentiated:
        going = f"lambda s: (s[1] < {steps}) & (s[0][2][0] < 3)"
        forms += [f"lax.while_loop({going}, lambda s: ({step}(*s)[0], s[1] + 1), (first, jnp.array(0)))"]
    ends = ["x", "x", "v", "w", "link", "stacked", "stacked", f"x[:{count // 3}]", f"({observation(d, count)})"]
    ends += [f"paint(jnp.zeros({shape}, x.dtype), x, True, 'int32')", "x - first[0]"]
    returned = [d.one_of(*ends) for _ in range(d.between(1, 3))]
    run = d.define(
        "first",
        [f"(x, v, w, link), stacked = {d.one_of(*forms)}", "i = jnp.array(2)", f"return [{', '.join(returned)}]"],
    )
    call = f"{run}({first})"
    if d.chance(0.1):
        call = f"jax.vmap(lambda x: {run}((x, {v}, {w}, {link})))(jnp.stack([{x}, {x}[::-1]]))"
    *results, last = d.let_several(call, len(returned), SMALL | INDEX)
    require(last.exact)
    d.values += results
    return last
