"""Plain tables for a terminal."""

from collections.abc import Sequence


def table(rows: Sequence[Sequence[str]], numeric_from: int | None = None) -> str:
    """The columns from `numeric_from` on are set flush right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    texts = len(widths) if numeric_from is None else numeric_from
    lines = (
        "  ".join(
            cell.ljust(widths[at]) if at < texts else cell.rjust(widths[at])
            for at, cell in enumerate(row)
        )
        for row in cells
    )
    return "\n".join(line.rstrip() for line in lines)


def printable(text: str) -> str:
    """So that no name can steer the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
