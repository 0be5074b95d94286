"""Checks that the processes of a job are about to run the same program.

The collectives of different programs would wait for each other for ever, or mix unrelated data. So before a
program first runs, each process posts a digest of it to the key-value store of `jax.distributed`'s coordinator.
The mesh's first process, the *leader*, compares the digests and posts a verdict.
"""

from __future__ import annotations

import itertools
import json
import math
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from autopm import compat
from autopm.cluster.fingerprint import Part, digest, fingerprint
from autopm.settings import Settings
from planner.ir.graph import Graph

WAIT_VARIABLE = "AUTOPM_AGREE_SECONDS"
DEFAULT_WAIT, LONGEST_WAIT = 600.0, 1e6
GAVE_UP = "gave up"
# Counts the meetings of each group of processes, so that every meeting has keys of its own in the store.
_meeting_numbers: defaultdict[tuple[int, ...], Iterator[int]] = defaultdict(itertools.count)


def agree(settings: Settings, name: str, graph: Graph, constants: Sequence[Any] = ()) -> None:
    """Raises on every process of the mesh, unless all of them have this program and call this in time."""
    if not isinstance(settings.devices, Mesh) or not settings.devices.is_multi_process:
        return
    compare(name, processes_of(settings.devices), lambda: fingerprint(settings, graph, constants))


def agree_on_arguments(devices: Mesh, name: str, arguments: Iterable[tuple[int, Any]]) -> None:
    """Raises on every process, unless all of them pass the same values for their process-local arguments.

    `arguments` yields the position and value of each, and is consumed only in a multi-process job. This runs on
    every call, so the digests are compared in one small collective. The slower coordinator is used only if they
    differ, to find out where.
    """
    if not devices.is_multi_process or not _wait_seconds():
        return
    if not (parts := [Part(f"the value of argument leaf {i}", digest(value)) for i, value in arguments]):
        return
    word = np.array([int(_summary(parts)[:7], 16)], np.int32)
    sharding = NamedSharding(devices, PartitionSpec(devices.axis_names))
    if _differ(jax.make_array_from_callback((devices.size,), sharding, lambda _: word)):
        compare(name, processes_of(devices), lambda: parts)


_differ = jax.jit(lambda words: words.min() != words.max())


def processes_of(devices: Mesh) -> tuple[int, ...]:
    return tuple(sorted({device.process_index for device in devices.devices.flat}))


def compare(name: str, group: tuple[int, ...], parts: Callable[[], list[Part]]) -> None:
    """Raises on every process of `group` unless `parts()` gives the same digests on all of them."""
    if len(group) < 2 or compat.job_store() is None or jax.process_index() not in group or not _wait_seconds():
        return
    meeting, (leader, *others) = _Meeting(group, _wait_seconds()), group
    problem = meeting.lead(parts(), others) if jax.process_index() == leader else meeting.attend(parts(), leader)
    if problem:
        raise RuntimeError(f"{name} cannot run: {problem}")


def on_all(group: tuple[int, ...], action: Callable[[], Any], after: Sequence[int] | None = None) -> Any:
    """Runs `action` on each process, and returns its result when all have finished.

    If it fails on one process, all of them raise. To make them take turns, each passes as `after` the positions in
    `group` of those that have to finish before it starts.
    """
    if len(group) < 2:
        return action()
    meeting, rank, failure = _Meeting(group, LONGEST_WAIT), group.index(jax.process_index()), None
    result, problem = None, next(filter(None, [meeting.after(other, "ran") for other in after or ()]), "")
    if not problem:
        try:
            result = action()
        except Exception as error:
            failure, problem = error, f"Process {group[rank]} failed: {error}"
    if after is not None:
        meeting.done(rank, problem, "ran")
    meeting.done(rank, meeting.after(rank - 1) or problem)
    problem = meeting.after(len(group) - 1)
    if failure or problem:
        raise failure or OSError(problem)
    return result


def from_leader(group: tuple[int, ...], value: str) -> str:
    """Returns the `value` of the group's first process, on every process."""
    if len(group) < 2:
        return value
    meeting = _Meeting(group, LONGEST_WAIT)
    if jax.process_index() == group[0]:
        meeting.done(0, value)
    return meeting.after(0)


def _wait_seconds() -> float:
    """Returns how long to wait for the other processes. Zero switches the comparisons off."""
    given = os.environ.get(WAIT_VARIABLE) or DEFAULT_WAIT
    try:
        seconds = float(given)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds <= LONGEST_WAIT:
        raise ValueError(f"{WAIT_VARIABLE} is up to a million seconds, or 0 for no check, not {given!r}.")
    return seconds


class _Meeting:
    """One exchange between a group of processes, through the coordinator's key-value store.

    `lead`, `attend` and `after` return a description of the problem, or "" if there is none. A process sends more
    than one digest only if its program differs from the leader's.
    """

    def __init__(self, group: tuple[int, ...], seconds: float) -> None:
        self._store, self._prefix = compat.job_store(), f"autopm/{digest(group)}/{next(_meeting_numbers[group])}"
        self._me, self._seconds = jax.process_index(), seconds

    def done(self, rank: int, problem: str, event: str = "done") -> None:
        self._put(f"{event}/{rank}", problem)

    def after(self, rank: int, event: str = "done") -> str:
        """Waits until the process of this rank reports the event, and returns the problem that it has passed on.

        If one dies, JAX ends the job.
        """
        problem = "" if rank < 0 else self._get(f"{event}/{rank}", self._seconds)
        return "A process never finished." if problem is None else problem

    def lead(self, parts: list[Part], others: Sequence[int]) -> str:
        own, deadline, problem = _summary(parts), time.monotonic() + self._seconds, ""
        self._put("expected", own)
        for other in others:
            answer = self._get(f"answer/{other}", deadline - time.monotonic())
            if answer != own:
                late = other if answer is None else self._me if answer == GAVE_UP else None
                problem = self._difference(parts, other, answer) if late is None else self._absent(late)
                break
        self._put("verdict", problem)
        return problem

    def attend(self, parts: list[Part], leader: int) -> str:
        if (expected := self._get("expected", self._seconds)) is None:
            self._put(f"answer/{self._me}", GAVE_UP)
            return self._absent(leader)
        self._put(f"answer/{self._me}", expected if expected == _summary(parts) else parts)
        verdict = self._get("verdict", 2 * self._seconds)
        return self._absent(leader) if verdict is None else verdict

    def _put(self, key: str, value: Any) -> None:
        self._store.key_value_set(f"{self._prefix}/{key}", json.dumps(value))

    def _get(self, key: str, seconds: float) -> Any:
        try:
            text = self._store.blocking_key_value_get(f"{self._prefix}/{key}", int(1000 * max(seconds, 1)))
        except jax.errors.JaxRuntimeError as error:
            if "DEADLINE_EXCEEDED" not in str(error):
                raise
            return None
        return json.loads(text)

    def _absent(self, process: int) -> str:
        return (
            f"process {process} did not call it within {self._seconds:g} s. Every process of the mesh must "
            f"make the same calls in the same order. If that one is only slow, set {WAIT_VARIABLE} higher."
        )

    def _difference(self, parts: list[Part], other: int, others: list[Part]) -> str:
        pairs = itertools.zip_longest(parts, others, fillvalue=("nothing more", ""))
        ours, theirs = next((ours[0], theirs[0]) for ours, theirs in pairs if ours[1] != theirs[1])
        where = (
            f"in {ours}"
            if ours == theirs
            else f"where process {self._me} has {ours}, and process {other} has {theirs}"
        )
        return (
            f"processes {self._me} and {other} traced different programs. They first differ {where}. "
            "Give all processes the same code, options, shapes and seeds, and let none of these depend on "
            "jax.process_index()."
        )


def _summary(parts: list[Part]) -> str:
    return digest([value for _, value in parts])
