"""How a table's columns become a model's inputs."""

from dataclasses import dataclass, replace
from typing import Any, Self

from numpy.typing import NDArray

NUMBER, DATE, CATEGORY, TEXT = "number", "date", "category", "text"
WORD_BUCKETS = 128


@dataclass(frozen=True)
class Column:
    """One input for a number or date, one per category, or one per bucket of hashed words.

    A number or date with `gaps` has a second input, which is 1 where it is missing. A missing
    category is the category "".
    """

    name: str
    kind: str
    categories: tuple[str | None, ...] = ()
    gaps: bool = False

    @property
    def width(self) -> int:
        return {CATEGORY: len(self.categories), TEXT: WORD_BUCKETS}.get(self.kind, 1 + self.gaps)


@dataclass(frozen=True)
class Schema:
    """`classes` are the target's values by class number, and empty for regression.

    `header` names every column of a file that has no header of its own. `decimal` is the mark
    that it was read with.
    """

    columns: tuple[Column, ...]
    classes: tuple[Any, ...]
    header: tuple[str, ...] = ()
    decimal: str | None = None

    @classmethod
    def from_json(cls, facts: dict[str, Any]) -> Self:
        columns = (
            Column(**it | {"categories": tuple(it["categories"])}) for it in facts["columns"]
        )
        return cls(
            tuple(columns), tuple(facts["classes"]), tuple(facts["header"]), facts["decimal"]
        )

    @property
    def width(self) -> int:
        return sum(column.width for column in self.columns)

    def described(self) -> list[str]:
        """Say in a line for each column what became of it."""
        return [f"{column.name}: {column.kind}" for column in self.columns]

    def keeping(self, used: NDArray[Any]) -> Self:
        """Forget the categories whose inputs are not used: those that no training user has."""
        columns, first = [], 0
        for column in self.columns:
            flags = used[first : (first := first + column.width)]
            pairs = zip(column.categories, flags, strict=False)
            columns.append(replace(column, categories=tuple(c if on else None for c, on in pairs)))
        return replace(self, columns=tuple(columns))
