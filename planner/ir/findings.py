"""Something that is wrong with a program, or dear, and what to do about it."""

from dataclasses import dataclass

from planner.ir.tensor import Source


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
