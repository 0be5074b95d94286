"""Importing this module registers every rule."""

from autopm.frontend.rules import (
    annotations,  # noqa: F401
    callbacks,  # noqa: F401
    control,  # noqa: F401
    elementwise,  # noqa: F401
    fft,  # noqa: F401
    indexing,  # noqa: F401
    linalg,  # noqa: F401
    movement,  # noqa: F401
    operators,  # noqa: F401
    own_maps,  # noqa: F401
    random,  # noqa: F401
    reductions,  # noqa: F401
    shapes,  # noqa: F401
    sorting,  # noqa: F401
    windows,  # noqa: F401
)
