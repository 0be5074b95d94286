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
    real_fft,
    reductions,
    shapes,
    sorting,
    windows,
)
