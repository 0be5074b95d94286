"""What a plan tells the user about their program: errors, warnings, and what holds the memory."""

from dataclasses import dataclass
from typing import NamedTuple

from planner.ir.tensor import Source
from planner.words import in_bytes


@dataclass(frozen=True)
class Finding:
    """Something that is wrong with a program or makes it expensive, and what to do about it.

    Attributes:
        severity: "error" or "warning".
        code: A short name for this kind of finding. It keeps its meaning in every release.
        source: The line of the user's program that it is about.
        message: What was found.
        remedy: What the user can change.
    """

    severity: str
    code: str
    source: Source
    message: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.source}: {self.message} {self.remedy} [{self.code}]"


class Alive(NamedTuple):
    """The memory that one source line holds on a device when the program is at its peak.

    Attributes:
        source: The line.
        bytes: How much it holds.
        what: A description of the largest part, such as "argument f32[64,64,64]".
    """

    source: Source
    bytes: int
    what: str

    def __str__(self) -> str:
        return f"{in_bytes(self.bytes)} {f'from {self.source} ' * bool(self.source.file)}({self.what})"
