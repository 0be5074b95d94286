"""JAX calls `initialize` just before it starts XLA, which is the last moment at which XLA reads its flags."""

import sys


def initialize() -> None:
    """A process that has not imported autopm is left alone."""
    if "autopm" in sys.modules:
        from autopm.timeouts import extend_timeouts

        extend_timeouts()
