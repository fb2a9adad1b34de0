"""A table as run folders of format 1 saw it, so that their fingerprints match and they resume."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np

from fedrobust.data.federation import Federation


@dataclass(frozen=True, eq=False, repr=False)
class Rereadable(Federation):
    """A table that can read its files again, literally. It had `user_count` users when read."""

    reread: Callable[[], Federation] | None = None
    user_count: int = 0

    @classmethod
    def of(cls, data: Federation, reread: Callable[[], Federation]) -> Self:
        given = {field.name: getattr(data, field.name) for field in fields(data)}
        return cls(**given, reread=reread, user_count=len(data.users))


def as_in_format_1(data: Federation) -> Federation:
    """Keep identifiers and summary rows, take units and loose dates for words, and use no split."""
    if not isinstance(data, Rereadable) or data.reread is None:
        return data
    old = replace(data.reread(), name=data.name, public=data.public, splits=None)
    if len(data.users) == data.user_count:
        return old
    return old.select(np.flatnonzero(np.isin(old.users, data.users)))
