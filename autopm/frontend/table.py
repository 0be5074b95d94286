"""Writes the manual's page on primitives from the registry of rules.

python -m autopm.frontend.table > docs/primitives.md
"""

from autopm.frontend.registry import RULES
from autopm.frontend.rules import families  # noqa: F401

# The primitives of `jax.lax` that have no rule, and why.
WITHOUT_RULE = {
    "rng_bit_generator": "It runs whole: the back end cannot start its stream midway. Use threefry keys.",
    "after_all create_token dce_sink": "They only order other ops or keep them alive. Tokens are refused.",
    "ragged_all_to_all": "It belongs to a `shard_map` over several devices, which is refused.",
}

PAGE = """\
# Primitives

How autopm runs each JAX primitive. P is the number of devices. A *split* dimension is cut between devices, and a
*whole* one is not. Where a rule needs a dimension whole, the plan moves the split to another one. A *local* op
sends nothing between devices, and a *line* is one vector along the dimension that is sorted.

A primitive without a rule, such as a custom call, runs on gathered operands and gives the one-device answer. If
they are large, autopm warns with `ReplicationWarning`, or raises under `strict=True`. The same holds when a rule
needs every long dimension whole, as the factorisation of one large matrix does.

`python -m autopm.frontend.table > docs/primitives.md` writes this page from the registry of rules.

## With a rule

| Primitives | How they run |
|---|---|
{ruled}

## Without a rule

A primitive that JAX lowers through other JAX code is replaced by that code. That covers lineax, Equinox and
`jax.experimental.sparse`. Any other runs whole on every device, with a warning if it is large.

| Primitives | Why |
|---|---|
{unruled}

## Random programs

`python -m tests.fuzz --count 500` writes a random program for each seed, and runs it on one device and on a mesh
of up to 8. It prints the programs that differ, crash, hang, or need far more memory than their plan says, and
counts those that gathered a large operand. Programs mix in gradients, annotations, awkward sizes, NaN and indices
out of range. Each skips a random set of passes and picks a kind of kernel, and some are planned as under a memory
limit.

| Theme | What its programs hold |
|---|---|
| `primitives` | The families above, signed zeros, half precision, long sums, and maps with control flow |
| `idioms` | Loops that slice particles, padded chunks, stencils written with indices, and runs of many steps |
| `stencils` | Chains of rolls, pads, convolutions, windows, limiters, restrictions and prolongations |

`--only stencils` gives every program one theme, `--jobs 2` uses two processes, and `--seeds 7 --show` prints one
program. A result that needs no rounding must equal that of one device, down to the sign of a zero. Two things that
XLA itself leaves open are not compared: the sign of a zero that comes out of a sum, and NaN × False where the mask
is a constant or passes through a loop that may be removed. `tests/fuzz/regressions.py` keeps programs that once
failed.
"""


def _row(names: list[str], text: str) -> str:
    return f"| {', '.join(f'`{name}`' for name in sorted(names))} | {text} |"


def page() -> str:
    """The text of the page. Rules that users have registered are left out."""
    alike: dict[tuple[str, str], list[str]] = {}
    for name, (translate, how, _) in RULES.items():
        if how and translate.__module__.startswith("autopm.frontend.rules."):
            alike.setdefault((translate.__module__, how), []).append(name)
    ruled = (_row(names, how) for (_, how), names in sorted(alike.items()))
    unruled = (_row(names.split(), why) for names, why in WITHOUT_RULE.items())
    return PAGE.format(ruled="\n".join(ruled), unruled="\n".join(unruled))


if __name__ == "__main__":
    print(page(), end="")
