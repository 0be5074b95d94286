"""The lowerings, which run one op on a device's blocks. Importing this package registers them.

Only the lowering of an op that `is_collective` communicates. Padding holds garbage, so a lowering that mixes the
elements of a block has to mask it first.
"""

from autopm.backend.lowerings import (  # noqa: F401
    arithmetic,
    collectives,
    indexing,
    operators,
    primitives,
    shapes,
    sorting,
    tiles,
    values,
    windows,
)
