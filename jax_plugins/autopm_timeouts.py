"""JAX calls `initialize` just before it starts XLA, which is the last chance to change XLA's flags."""

import sys


def initialize() -> None:
    """Extends XLA's time limits, but only in a process that has imported autopm."""
    if "autopm" in sys.modules:
        from autopm.timeouts import extend_timeouts

        extend_timeouts()
