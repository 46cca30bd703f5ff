"""Text for messages and reports: tables, lists of ranks and names, and sizes in bytes."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby


def table(rows: Sequence[Sequence[str]], numeric_from: int | None = None) -> str:
    """The columns from `numeric_from` on are right-aligned."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    left = len(widths) if numeric_from is None else numeric_from
    line = "  ".join(f"{{:{'<' if at < left else '>'}{width}}}" for at, width in enumerate(widths))
    return "\n".join(line.format(*row).rstrip() for row in cells)


def printable(text: str) -> str:
    """Escapes control characters, so that a name cannot send commands to the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def describe_ranks(ranks: Iterable[int]) -> str:
    """Like "rank 2" or "ranks 0-3, 7"."""
    numbers = sorted(ranks)
    consecutive = groupby(enumerate(numbers), key=lambda pair: pair[1] - pair[0])
    runs = [[rank for _, rank in run] for _, run in consecutive]
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs]
    return f"rank{'s' if len(numbers) > 1 else ''} {', '.join(parts)}"


def describe_by_rank(values: Iterable[object] | Mapping[int, object]) -> str:
    """A table with a line for each distinct value, naming the ranks that have it."""
    groups: dict[str, list[int]] = {}
    for rank, value in values.items() if isinstance(values, Mapping) else enumerate(values):
        groups.setdefault(str(value), []).append(rank)
    return "\n".join(f"  {describe_ranks(ranks)}: {value}" for value, ranks in groups.items())


def describe_names(names: Iterable[str], most: int = 3) -> str:
    listed = [repr(name) for name in names]
    rest = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest


def describe_count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def describe_bytes(count: float) -> str:
    if count < 1e6:
        return f"{count / 1e3:,.1f} kB"
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.0f} MB"


def describe_needs(needs: Mapping[str, int]) -> str:
    """`needs` are bytes by purpose."""
    parts = ", ".join(f"{name} {describe_bytes(size)}" for name, size in needs.items() if size)
    return f"It needs {describe_bytes(sum(needs.values()))} of memory before activations ({parts})"
