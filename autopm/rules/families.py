"""Importing this fills the registry."""

from autopm.rules import (  # noqa: F401
    annotations,
    callbacks,
    control,
    cumulative,
    dot,
    elementwise,
    fft,
    indexing,
    linalg,
    movement,
    operators,
    random,
    reductions,
    shapes,
    sorting,
    windows,
)
