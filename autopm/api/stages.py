"""The object that a parallel function's `lower` returns."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from autopm.driver import calls
from autopm.driver.cache import Prepared


class Stage:
    """Wraps JAX's lowered or compiled program, so that it takes and returns the function's own pytrees."""

    def __init__(self, stage: Any, fn: Callable[..., Any], prepared: Prepared) -> None:
        self._stage, self._fn, self._prepared = stage, fn, prepared._replace(leaves=[])

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stage, name)

    def compile(self, *args: Any, **kwargs: Any) -> Stage:
        with self._prepared.program.compiled.context():
            return Stage(self._stage.compile(*args, **kwargs), self._fn, self._prepared)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        program, _, call, _ = self._prepared
        leaves = calls.with_empty_fields(calls.flatten_like(call, self._fn, args, kwargs), program.traced.in_types)
        return self._prepared.unflattened(program(*leaves, executable=self._stage))
