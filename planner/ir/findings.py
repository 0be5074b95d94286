"""Something that is wrong with a program, or dear, and what to do about it."""

from dataclasses import dataclass
from typing import NamedTuple

from planner.ir.tensor import Source
from planner.words import in_bytes


@dataclass(frozen=True)
class Finding:
    """`severity` is "error" or "warning". A `code` keeps its meaning in every release."""

    severity: str
    code: str
    source: Source
    message: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.source}: {self.message} {self.remedy} [{self.code}]"


class Alive(NamedTuple):
    """So many `bytes` on a device at its peak come from this line. `what` names the largest part."""

    source: Source
    bytes: int
    what: str

    def __str__(self) -> str:
        return f"{in_bytes(self.bytes)} {f'from {self.source} ' * bool(self.source.file)}({self.what})"
