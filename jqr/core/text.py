"""Counts, lists and tables, as messages and summaries show them."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping


def count(number: int, noun: str) -> str:
    """Such as "1 row" or "2,000 rows"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listing(items: Collection[object], most: int = 5) -> str:
    """The first few items, and how many more there are."""
    shown = ", ".join(map(repr, list(items)[:most]))
    return shown + (f" and {len(items) - most:,} more" if len(items) > most else "")


def unique_names(names: Iterable[str]) -> list[str]:
    """The names, with a number after each repeat."""
    seen: Counter[str] = Counter()
    found = []
    for name in names:
        seen[name] += 1
        found.append(name if seen[name] == 1 else f"{name} {seen[name]}")
    return found


def table(columns: Mapping[str, Iterable[object]]) -> list[str]:
    """The lines of a table, from its columns by heading. Numbers get four significant digits.

    Example:
        >>> print(*table({"term": ["s(age)", "sex"], "edf": [7.12345, 1]}), sep="\\n")
        term      edf
        s(age)  7.123
        sex         1
    """
    cells = [
        [heading, *(cell if isinstance(cell, str) else f"{cell:.4g}" for cell in column)]
        for heading, column in columns.items()
    ]
    first, *others = (max(map(len, column)) for column in cells)
    rows = zip(*cells, strict=True)
    lines = ([row[0].ljust(first), *map(str.rjust, row[1:], others)] for row in rows)
    return ["  ".join(line).rstrip() for line in lines]
