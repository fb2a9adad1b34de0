"""How a table's columns become a model's inputs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, Self

from numpy.typing import NDArray

NUMBER, DATE, TIME, CATEGORY, TEXT = "number", "date", "time", "category", "text"
WORD_BUCKETS = 128


@dataclass(frozen=True)
class Column:
    """One input for a number or date, one per category, or one per bucket of hashed words.

    A number or date with `gaps` has a second input, which is 1 where it is missing. A missing
    category is the category "". A number is stored less its `origin`, and without the `unit` that
    stood beside it. `day_first` is the order of dates such as 01/02/2024.
    """

    name: str
    kind: str
    categories: tuple[str | None, ...] = ()
    gaps: bool = False
    origin: float = 0.0
    unit: str = ""
    day_first: bool | None = None

    @property
    def width(self) -> int:
        widths = {CATEGORY: len(self.categories), TEXT: WORD_BUCKETS}
        return widths.get(self.kind, 2 if self.gaps else 1)

    def described(self) -> str:
        if self.kind == CATEGORY:
            return "1 category" if self.width == 1 else f"{self.width} categories"
        if self.kind == TEXT:
            return f"text, as {self.width} inputs of hashed words"
        details = [f"{self.kind} in {self.unit}" if self.unit else self.kind]
        if self.day_first is not None:
            details.append("day first" if self.day_first else "month first")
        if self.gaps:
            details.append("with a second input for where it is missing")
        return ", ".join(details)


def spans(columns: Sequence[Column]) -> list[slice]:
    """Return where each column's inputs lie among all inputs."""
    edges = accumulate((column.width for column in columns), initial=0)
    return [slice(first, end) for first, end in pairwise(edges)]


@dataclass(frozen=True)
class Schema:
    """`classes` are the target's values by class number, or several labels' names, or empty.

    `header` names every column of a file that has no header of its own. `decimal` is the mark
    that it was read with, and `encoding` the one that was given. `others` has the name of each
    column that is not an input, and why.
    """

    columns: tuple[Column, ...]
    classes: tuple[Any, ...]
    header: tuple[str, ...] = ()
    decimal: str | None = None
    others: tuple[tuple[str, str], ...] = ()
    encoding: str | None = None

    @classmethod
    def from_json(cls, facts: dict[str, Any]) -> Self:
        columns = (
            Column(**it | {"categories": tuple(it["categories"])}) for it in facts["columns"]
        )
        others = tuple((name, why) for name, why in facts.get("others", ()))
        classes, header = tuple(facts["classes"]), tuple(facts["header"])
        return cls(tuple(columns), classes, header, facts["decimal"], others, facts.get("encoding"))

    @property
    def width(self) -> int:
        return sum(column.width for column in self.columns)

    def described(self) -> list[str]:
        """Say in a line for each column what became of it."""
        inputs = [(column.name, column.described()) for column in self.columns]
        return [f"{name}: {fate}" for name, fate in (*inputs, *self.others)]

    def keeping(self, used: NDArray[Any]) -> Self:
        """Forget the categories whose inputs are not used: those that no training user has."""
        columns = []
        for column, span in zip(self.columns, spans(self.columns), strict=True):
            pairs = zip(column.categories, used[span], strict=False)
            columns.append(replace(column, categories=tuple(c if on else None for c, on in pairs)))
        return replace(self, columns=tuple(columns))
