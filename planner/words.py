"""Formats numbers, names and tables for messages and reports."""

from collections.abc import Sequence

UNITS = ("B", "KiB", "MiB", "GiB", "TiB", "PiB")


def in_bytes(count: float) -> str:
    """A size with its unit, such as "1.5 GiB"."""
    power = 0
    while count >= 1000 and power < len(UNITS) - 1:
        count, power = count / 1024, power + 1
    return f"{count:.{1 if power and count < 100 else 0}f} {UNITS[power]}"


def counted(count: int, noun: str) -> str:
    """A number with its noun, such as "1 halo" or "2 meshes"."""
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith(('sh', 'ch')) else 's'}"


def printable(text: str) -> str:
    """Escapes line breaks and control codes, so that a user's name for something cannot disturb a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def clipped(text: str, width: int) -> str:
    """Shortens `text` to `width` characters, ending it with "..." if it was longer."""
    return text if len(text) <= width else text[: width - 3] + "..."


def table(rows: Sequence[Sequence[str]], right: Sequence[int] = ()) -> list[str]:
    """Formats rows as lines with aligned columns. The columns whose indices are in `right` are right-aligned."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    return [
        "  ".join(
            cell.rjust(widths[i]) if i in right else cell.ljust(widths[i]) for i, cell in enumerate(row)
        ).rstrip()
        for row in rows
    ]
