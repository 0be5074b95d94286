"""A lowering for each op that the emitter does not run itself. Importing this fills the registry."""

from autopm.backend.lowerings import (  # noqa: F401
    arithmetic,
    collectives,
    indexing,
    operators,
    primitives,
    shapes,
    values,
    windows,
)
