"""The themes of random programs, and how often each is drawn. This module does not import JAX."""

import random

# primitives: a few steps from every family of primitives (steps.py), and cases that trip up rewrites (hazards.py).
# idioms: loops over particles, chunks and time steps, as simulations write them (idioms.py).
# stencils: a long chain of stencils on a grid (stencils.py).
# neighbours: inner loops over pairs of particles, with fixed or ragged trip counts (neighbours.py).
# sorts: sorts, searches and compactions of long arrays (sorts.py).
# order: particles that stream through a grid, in programs that observe the order of their rows (order.py).
# The themes that take longest to compile have the smallest shares.
SHARES = {"primitives": 0.3, "idioms": 0.06, "stencils": 0.14, "neighbours": 0.26, "sorts": 0.14, "order": 0.1}


def theme_of(seed, themes=None):
    """The theme that a seed has in the mix of `themes`, or of all."""
    themes = [theme for theme in SHARES if theme in (themes or SHARES)]
    return random.Random(f"theme {seed}").choices(themes, [SHARES[theme] for theme in themes])[0]
