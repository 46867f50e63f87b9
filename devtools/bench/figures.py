"""Ratios, ranges and Markdown tables, in the form that the manual has them."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import median

Rates = dict[str, list[float]]  # by peer, then by round


def ratios(above: Sequence[float], below: Sequence[float]) -> list[float]:
    """Round by round, for as long as both ran."""
    return [a / b for a, b in zip(above, below, strict=False)]


def spread(values: Sequence[float], form: str) -> str:
    """The median, and the range if there is one."""
    ends = f" ({min(values):{form}} to {max(values):{form}})" if len(values) > 1 else ""
    return f"{median(values):{form}}{ends}"


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    return [f"| {' | '.join(line)} |" for line in (header, ["---"] * len(header), *rows)]


def print_spreads(caption: str, figures: Mapping[str, Sequence[float]]) -> None:
    rows = [(name, spread(values, ".2f")) for name, values in figures.items()]
    print(caption, "", *markdown(["figure", "median (range)"], rows), sep="\n")
