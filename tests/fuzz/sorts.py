"""Sorts of long arrays and what is built on them, on keys with ties, NaN, signed zeros and extreme values."""

import jax.numpy as jnp
import numpy as np

from tests.fuzz.writer import Bits, require

KEY, INDEX = Bits(10, 2), Bits(12, 0)
LENGTHS = (1, 2, 7, 16, 31, 48, 64, 97, 120, 216, 256, 500, 1031)
TYPES = ("float32", "float32", "float64", "int32", "int32", "int64", "uint32", "int8", "uint16", "bool")


def keys(d, shape, dtype=None):
    """A new input whose values are distinct, tied or all equal, in any order from sorted to reversed."""
    dtype = np.dtype(dtype or (d.float if d.differentiated else d.one_of(*TYPES)))
    spread = d.one_of(0, 1, 4, 30, 2000, 2000)
    whole = d.data.integers(-spread, spread + 1, shape)
    array = (whole / 4 if dtype.kind == "f" else whole > 0 if dtype.kind == "b" else whole).astype(dtype)
    special = []
    if dtype.kind == "f":
        special = [0.0, -0.0, *([np.nan, -np.nan, np.inf, -np.inf] if d.wild else [])]
    elif dtype.kind in "iu" and d.chance(0.4):
        special = [np.iinfo(dtype).min, np.iinfo(dtype).max]
    if special:
        chosen = d.data.choice(np.array(special, dtype), shape)
        array = np.where(d.data.random(shape) < d.one_of(0.03, 0.2, 0.7), chosen, array)
    order = d.one_of("random", "random", "random", "sorted", "nearly", "reversed", "rotated")
    if order != "random":
        array = np.sort(array, axis=None)
        if order == "nearly":
            array = array[np.argsort(np.arange(array.size) + d.data.normal(0, 3, array.size))]
        array = array[::-1] if order == "reversed" else np.roll(array, array.size // 3 * (order == "rotated"))
    return d.given(np.array(array).reshape(shape), KEY if dtype.kind == "f" else Bits(64, 0))


def sort(d, x):
    dim, down = d.dim(x), d.chance(0.25)
    other, rows = keys(d, x.shape), f"lax.broadcasted_iota('int32', {x.shape}, {dim})"
    forms = [
        (f"jnp.sort({x}, {dim}, descending={down})", x.bits),
        (f"jnp.argsort({x}, {dim}, descending={down})", INDEX),
        (f"jnp.argsort({x}, axis=None)", INDEX),
        (f"jnp.argsort(jnp.argsort({x}, {dim}), {dim})", INDEX),
        (f"jnp.take_along_axis({other}, jnp.argsort({x}, {dim}), {dim})", other.bits),
        (f"lax.sort(({x}, {other}, {rows}), {dim}, num_keys={d.between(1, 2)})[1]", other.bits),
        (f"jnp.lexsort(({other}, {x}), {dim})", INDEX),
        (f"lax.top_k({x}, {d.between(1, x.shape[-1])})[1]", INDEX),
    ]
    if x.kind == "f":
        forms += [(f"jnp.argsort({x}.astype('{d.one_of('float16', 'bfloat16')}'), {dim})", INDEX)]
    return d.let(*d.one_of(*forms))


def search(d, x):
    table, side = f"jnp.sort({x}.ravel())", d.one_of("left", "right")
    queries = x if d.chance(0.3) else keys(d, d.one_of((d.one_of(*LENGTHS),), (12, 5), ()), x.dtype)
    method = d.one_of("scan", "scan", "scan", "sort", "compare_all", "scan_unrolled")
    forms = [
        f"jnp.searchsorted({table}, {queries}, '{side}', method='{method}')",
        f"jnp.searchsorted({table}, {queries}, '{side}')",
        f"jnp.searchsorted({table}, jnp.arange(-9, {d.one_of(*LENGTHS)}).astype('{x.dtype}'), '{side}')",
        f"jnp.searchsorted({x}.ravel(), {queries}, '{side}', jnp.argsort({x}.ravel()))",
        f"jnp.digitize({queries}, {table}, {d.chance(0.5)})",
        f"jnp.isin({queries}, {x}, method='{d.one_of('binary_search', 'sort')}')",
        # The search in a table that is not sorted means little, but it has one answer.
        f"jnp.searchsorted({x}.ravel(), {queries}, '{side}')",
    ]
    return d.let(d.one_of(*forms), INDEX)


def compaction(d, x):
    size, flat = d.one_of(1, x.size // 3 + 1, x.size, x.size + 5), f"{x}.ravel()"
    mask, rows = f"({flat} {d.one_of('>', '!=', '==')} 0)", f"jnp.arange({x.size})"
    counts = d.given(d.data.integers(0, 4, x.size) * (d.data.random(x.size) < d.one_of(0.1, 1)), INDEX)
    forms = (
        (f"jnp.unique({x}, size={size}{d.one_of('', ', fill_value=1')})", x.bits),
        (f"jnp.unique({x}, True, True, True, size={size})[{d.between(1, 3)}]", INDEX),
        (f"jnp.stack(jnp.nonzero({x}, size={size}, fill_value={d.one_of(None, -1)}))", INDEX),
        (f"jnp.compress({mask}, {flat}, size={size})", x.bits),
        (f"jnp.repeat({flat}, {counts}, total_repeat_length={size})", x.bits),
        (f"jnp.full({size}, -1).at[jnp.where({mask}, jnp.cumsum({mask}) - 1, {size})].set({rows})", INDEX),
    )
    return d.let(*d.one_of(*forms))


def permutation(d, x):
    count, unique = x.shape[0], d.chance(0.6)
    order = d.one_of(
        f"jnp.argsort({x}.reshape({count}, -1)[:, 0])",
        f"jax.random.permutation(jax.random.key({d.between(0, 9)}), {count})",
        f"{d.given(d.data.permutation(count + 3)[:count], INDEX)}",
    )
    how = d.one_of("set", "set", "add" if x.kind != "b" else "max")
    forms = (
        (f"jnp.zeros_like({x}).at[{order}].{how}({x}, unique_indices={unique})", x.bits),
        (f"jnp.zeros({count}, int).at[{order}].set(jnp.arange({count}), unique_indices={unique})", INDEX),
        (f"{x}[{order}]", x.bits),
    )
    return d.let(*d.one_of(*forms), open_zeros=how == "add")


def quantile(d, x):
    require(x.kind == "f")
    dim = d.one_of(None, d.dim(x))
    method = d.one_of("linear", "lower", "higher", "nearest", "midpoint")
    forms = (
        f"jnp.{d.one_of('median', 'nanmedian')}({x}, {dim})",
        f"jnp.quantile({x}, jnp.array([0, 0.25, 0.5, 1], '{x.dtype}'), {dim}, method='{method}')",
    )
    return d.let(d.one_of(*forms), x.bits * Bits(0, 2), open_zeros=True)


def repeated(d, x):
    """A sort in a loop, in a branch or under `vmap`."""
    name, parameter = d.begin_function(x.shape, x)
    d.end_function(name, result := d.one_of(sort, sort, search, compaction)(d, parameter))
    both = f"jnp.stack([{x}, jnp.flip({x})])"
    forms = (
        f"jax.vmap({name})({both})",
        f"lax.map({name}, {both})",
        f"lax.cond({x}.ravel()[0] > 0, {name}, lambda x: {name}(jnp.flip(x)), {x})",
    )
    return d.let(d.one_of(*forms), result.bits)


def sorting(d):
    """The step that makes a program of this theme."""
    x = keys(d, (d.one_of(*LENGTHS),) if d.chance(0.75) else d.shape(d.one_of(2, 2, 3)))
    for _ in range(d.one_of(1, 1, 1, 1, 2)):
        require(x.size and x.ndim and x.dtype != jnp.bfloat16)
        x = d.one_of(*[sort] * 4, search, search, compaction, compaction, permutation, quantile, repeated)(d, x)
    return x
