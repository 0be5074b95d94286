"""The themes of random programs, and how often each is drawn. This module does not import JAX."""

import random

# primitives: a few steps from every family of primitives (steps.py), and cases that trip up rewrites (hazards.py).
# idioms: loops over particles, chunks and time steps, as simulations write them (idioms.py).
# stencils: a long chain of stencils on a grid (stencils.py).
# Idioms have the smallest share because they take longest to compile.
SHARES = {"primitives": 0.62, "idioms": 0.11, "stencils": 0.27}


def theme_of(seed):
    """The theme that a seed has in the default mix."""
    return random.Random(f"theme {seed}").choices(list(SHARES), list(SHARES.values()))[0]
