"""The four kinds of target: a new file, an existing file, an open dataset, and a function that opens one."""

from __future__ import annotations

import contextlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any

from autopm.io import formats, regions, targets
from autopm.io.drafts import Draft
from autopm.io.formats import Key, NewDataset
from autopm.io.regions import Index
from autopm.io.requests import Entry


class Place(ABC):
    """A target of `store`. It is a dataset, or holds datasets.

    Attributes:
        identity: A value that is equal for two targets if they are known to be the same.
        may_be_parallel: Whether every writer may open it at any time, to find out who can write at once.
    """

    identity: Hashable
    may_be_parallel = False

    def key(self, given: Key) -> Key:
        """Returns the name here of an array that has the key `given` in its pytree."""
        return given

    @abstractmethod
    def opened(self, mode: str) -> contextlib.AbstractContextManager[Any]:
        """Opens the target, in the mode "r" or "r+"."""

    @contextlib.contextmanager
    def dataset(self, entry: Entry, mode: str) -> Iterator[Any]:
        """Opens the dataset that an array is written to."""
        with self.opened(mode) as target:
            yield targets.member(entry.name, target, self.key(entry.key))


class _File(Place):
    """A target that was given as a path.

    Attributes:
        name: The path as the user gave it.
        format: The format that its suffix names.
    """

    identity: Path

    def __init__(self, name: str) -> None:
        self.name, self.format, self.identity = name, formats.format_of(name), Path(os.path.realpath(name))

    def key(self, given: Key) -> Key:
        return given or self.format.unnamed


class NewFile(_File):
    """A file that is written as a draft, and gets its path when it is complete.

    Attributes:
        draft: The draft.
        datasets: What the file is going to hold.
    """

    def __init__(self, name: str, call_id: str) -> None:
        super().__init__(name)
        self.draft = Draft(name, call_id)
        self.datasets: dict[Key, NewDataset] = {}

    def begin(self) -> None:
        """Creates the draft and its datasets."""
        with self.draft.explaining_errors():
            if self.identity.exists() and not self.format.can_replace(self.identity):
                raise ValueError(
                    f"{self.name} exists and is not {self.format.name}, so store does not replace it. Move it "
                    "away, or choose another path."
                )
            self.draft.create(self.format.is_folder)
            self.format.create(self.draft.path, self.datasets)

    @contextlib.contextmanager
    def opened(self, mode: str) -> Iterator[Any]:
        with self.draft.explaining_errors(), self.format.opened(self.draft.path, mode, self.datasets) as root:
            yield root

    def shared_parts(self, key: Key, index: Index) -> list[Hashable]:
        """Returns names for what no other writer may touch while this part of a dataset is written."""
        if self.format is formats.ZARR:
            dataset = self.datasets[key]
            return [
                (self.identity, key, each) for each in regions.cut_chunks(index, dataset.chunks, dataset.shape)
            ]
        return [self.identity] if self.format is formats.HDF5 else []

    def seal(self) -> None:
        with self.draft.explaining_errors():
            self.format.seal(self.draft.path, self.datasets)


class ExistingFile(_File):
    """A file of which a region is written in place."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.may_be_parallel = self.format is not formats.HDF5

    def opened(self, mode: str) -> contextlib.AbstractContextManager[Any]:
        if not self.identity.exists():
            raise FileNotFoundError(
                f"store writes a region into a file that exists, and {self.name} does not. Create it first, at "
                "its full shape."
            )
        return self.format.opened(self.identity, mode)


class OpenDataset(Place):
    """A dataset, a group or a memory map that the user has opened."""

    may_be_parallel = True

    def __init__(self, target: Any) -> None:
        self._target, self.identity = target, id(target)

    def opened(self, mode: str) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext(self._target)


class Opener(Place):
    """The user's function that returns a context manager for a dataset. Writers call it one after another."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self._function, self.identity = function, object()  # Each call of it may give another dataset.

    def opened(self, mode: str) -> contextlib.AbstractContextManager[Any]:
        return self._function()
