"""Keeps a `Program` for each signature that a parallel function has been called with."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from autopm import compat
from autopm.driver import calls, snapshots
from autopm.driver.calls import Call, Selection
from autopm.driver.program import Program
from autopm.driver.traced import Traced
from autopm.io.padded import Padded
from autopm.settings import Settings

# The cache is bounded because each entry holds a plan, an executable and its large constants.
MAX_SIGNATURES = 64


class Prepared(NamedTuple):
    """One call of a parallel function, matched with its program.

    Attributes:
        program: The program for the call's signature.
        leaves: The flat arguments to pass to it. Tracers that the function closes over come first.
        call: The signature.
        results: The pytree structure of the results.
    """

    program: Program
    leaves: list[Any]
    call: Call
    results: Any

    def unflattened(self, arrays: Sequence[Any]) -> Any:
        """Returns the program's results in their pytree. Those that have padding become `Padded`."""
        shapes = (aval.shape for aval in self.program.traced.out_types)
        return self.results.unflatten([x if x.shape == own else Padded(x, own) for x, own in zip(arrays, shapes)])


def with_current_state(call: Call, function: str) -> Call:
    """Returns the signature with a fresh snapshot of its static values. `function` is named in errors."""
    return call._replace(state=snapshots.of_arguments(call.static_values, function))


class ProgramCache:
    """The programs of one function. When it is full, the least recently used is dropped."""

    def __init__(self, fn: Callable[..., Any], name: str, static: Selection, donated: Selection) -> None:
        self._fn, self._name, self._static, self._donated = fn, name, static, donated
        self._lock = threading.RLock()
        self.entries: OrderedDict[Hashable, tuple[Program, Any]] = OrderedDict()
        compat.clear_with_jax(self)

    def prepare(self, settings: Settings, args: Sequence[Any], kwargs: dict[str, Any]) -> Prepared:
        """Returns the program for these arguments, and traces the function if their signature is new."""
        call, leaves = calls.flatten(self._name, self._static, args, kwargs)
        call = with_current_state(call, self._name)
        with self._lock:
            if (key := (call, settings)) in self.entries:
                self.entries.move_to_end(key)
                program, results = self.entries[key]
                return Prepared(program, calls.with_empty_fields(leaves, program.traced.in_types), call, results)
            trace, results = calls.trace(self._fn, call, settings.abstract_mesh)
            trace = calls.without_unused_fields(trace, call)
            donated = [len(trace.tracers) + i for i in call.leaves_of(self._donated)]
            program = Program(Traced.of(self._name, trace, donated), settings)
            # Tracing may fill a cache inside a static value. The next call will see the value in that state, so
            # the program is stored under the new state too.
            call = with_current_state(call, self._name)
            if not trace.tracers:  # Closed-over tracers are valid only in the transformation under way.
                self.entries[key] = self.entries[call, settings] = program, results
                while len(self.entries) > MAX_SIGNATURES:
                    self.entries.popitem(last=False)
        leaves = calls.with_empty_fields([*trace.tracers, *leaves], program.traced.in_types)
        return Prepared(program, leaves, call, results)

    def cache_clear(self) -> None:
        """Drops every program. `jax.clear_caches` calls this too."""
        with self._lock:
            self.entries.clear()
