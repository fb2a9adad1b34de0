"""Tells identifiers and row numbers from measurements, by their names and their values.

A model would learn from them where a row lies in the file, or whose it is.
"""

import re
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from pyarrow import compute as pc

from fedrobust._util.indices import Indices
from fedrobust.data.tables.values import Values, matching

IDENTIFIER, ROW_NUMBER = "an identifier", "a row number"
# Fewer different values than this may be in a row, or all differ, by chance.
MIN_KEYS = 20
MAX_CODES = 30
MAX_LEVELS_OF_A_SCALE = 150
NEARLY_ALL = 0.9
YEARS = range(1900, 2051)

_SUBJECT = (
    "patient|pat|pt|subject|subj|participant|person|respondent|customer|cust|client|member|user"
    "|employee|student|account|record|case|sample|specimen|encounter|hadm"
)
_ENTITY = (
    f"({_SUBJECT}|passenger|stay|study|transaction|order|invoice|ticket|chart|accession|serial"
    "|registration|nhs|row|obs|entry)"
)
_NUMBERED = "(no|nr|nbr|num|number|code|key|ref|#)"
_ALWAYS = re.compile(
    rf"(.* )?(uuid|guid|mrn|ssn|u?subjid|{_ENTITY} ?(id|identifier))( .*)?|[pue]?id|identifier"
)
_ROW = re.compile(r"index|idx|level 0|row ?(names?|num|number|no|index)?|#|(s|sl|sr) no")
_CODE = re.compile(r".* (id|ids|identifier)|id .*")
_IF_MANY = re.compile(
    rf"(.* )?{_ENTITY} ?{_NUMBERED}|{_SUBJECT}|seqn|(.* )?(e ?mail|phone)( address| {_NUMBERED})?"
    rf"|((first|last|full|sur|{_ENTITY}) ?)?name"
)
# Such as `ticket`, `loan_number` or `visitid`, but not `paid`, `bid`, `covid` or `fluid`.
_IF_ALL_DIFFER = re.compile(rf"{_ENTITY}|(.* )?{_NUMBERED}|\w*[^abclopuv ]id")
# What is measured or classified is no key, however its values lie.
_FEATURE = re.compile(
    r"(.* )?(age|year|month|week|day|hour|minute|second|time|date|duration|weight|height|length"
    r"|size|area|distance|dose|count|score|level|income|salary|price|cost|amount|value|balance"
    r"|revenue|population|temperature|pressure|rate|volume|kg|g|cm|mm|ms|usd|eur|yr|doy"
    r"|quarter|period|cycle|wave|copy|diagnosis|diag|dx|icd|icd9|icd10|drg|cpt|procedure|zip"
    r"|postal)s?( .*)?"
)


def is_unnamed(name: str) -> bool:
    """Whether a column has no name, or one that pandas or R made up for it."""
    return not name or name.startswith(("Unnamed: ", "__index"))


def is_named_as_code(name: str) -> bool:
    return bool(_CODE.fullmatch(_words(name)))


def is_named_as_key(name: str) -> bool:
    return any(
        form.fullmatch(_words(name)) for form in (_ALWAYS, _ROW, _CODE, _IF_MANY, _IF_ALL_DIFFER)
    )


class Keys:
    """Judges the columns of a table whose rows belong to these owners."""

    def __init__(self, owners: Indices, mark: str | None) -> None:
        self._owners, self._mark = owners, mark

    def kind(self, values: Values) -> str | None:
        """Say what sort of key a column is, if it is one."""
        name = _words(values.name)
        if not values.decimal_marks:
            if values.is_date or values.is_time:
                return None
            by_name = _by_name(name, len(values.distinct), len(self._owners))
            return by_name or self._of_words(values, bool(_FEATURE.fullmatch(name)))
        numbers = values.numbers(self._mark)
        levels, counts = np.unique(numbers[~np.isnan(numbers)], return_counts=True)
        if (values.unit or (levels % 1).any()) and not _CODE.fullmatch(name):
            return None
        by_name = _by_name(name, len(levels), int(counts.sum()))
        if by_name or len(levels) < MIN_KEYS or _FEATURE.fullmatch(name):
            return by_name
        return self._of_numbers(numbers, levels, counts)

    def _of_numbers(
        self, numbers: NDArray[np.float64], levels: NDArray[np.float64], counts: Indices
    ) -> str | None:
        gaps = np.diff(levels)
        neighbours, repeats = (gaps == gaps.min()).sum(), counts.sum() - len(levels)
        in_a_row = neighbours >= NEARLY_ALL * len(gaps)
        if in_a_row and not repeats:
            return ROW_NUMBER
        if repeats and YEARS.start <= levels[0] and levels[-1] < YEARS.stop:
            return None
        # Measurements that lie this close together would coincide about half as often.
        if neighbours >= MIN_KEYS * (1 + repeats):
            return IDENTIFIER
        if all(_counts_up(numbers[rows]) for rows in self._largest_users):
            return ROW_NUMBER
        # What remains is an identifier that is repeated, as over a patient's visits.
        if 2 * neighbours >= len(gaps) and self._within_users(np.searchsorted(levels, numbers)):
            return IDENTIFIER
        regular = (counts == counts[0]).all() or (np.diff(numbers) >= 0).all()
        consecutive = neighbours == len(gaps) > MAX_LEVELS_OF_A_SCALE
        return IDENTIFIER if consecutive and regular else None

    def _of_words(self, values: Values, feature: bool) -> str | None:
        given = values.lowered.filter(pc.is_valid(values.compact))
        if len(given) < MIN_KEYS or matching(given, r"\s\S+\s").any():
            return None
        if matching(given, r"^[-+<>~]?[\d.,/]+($|\s|\pL+$)|^[<>]").mean() > 0.5:
            return None  # numbers with a flaw, which are refused
        if matching(given, r"^\{?[0-9a-f-]{16,}\}?$|^\S+@\S+$").all():
            return IDENTIFIER
        if not matching(given, r"^\S+$|^\pL+ #?\d+$").all():
            return None
        if len(given) >= NEARLY_ALL * values.is_given.sum():
            return IDENTIFIER
        if feature:
            return None
        stems = pc.unique(pc.replace_substring_regex(given, r"\d{3,}", "0"))
        if len(stems) == 1 and len(given) > MAX_CODES:  # P0001, P0002
            return IDENTIFIER
        numbered = len(given) > MAX_CODES and matching(given, r"\d").mean() > 0.5
        return IDENTIFIER if numbered and self._within_users(values.codes) else None

    @cached_property
    def _sizes(self) -> Indices:
        return np.bincount(self._owners)

    @cached_property
    def _largest_users(self) -> list[Indices]:
        return [np.flatnonzero(self._owners == user) for user in self._sizes.argsort()[-3:]]

    def _within_users(self, codes: NDArray[np.integer]) -> bool:
        """Whether each value occurs with one user only, and users have several."""
        owner_of = np.zeros(codes.max() + 1, np.int64)
        owner_of[codes] = self._owners
        several = len(owner_of) >= 2 * len(self._sizes) > 2
        return bool(several and (owner_of[codes] == self._owners).mean() > 0.99)


def _words(name: str) -> str:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return " ".join(re.findall(r"[^\W_]+|#", spaced.casefold()))


def _by_name(name: str, distinct: int, rows: int) -> str | None:
    if distinct > 2 and _ALWAYS.fullmatch(name):
        return IDENTIFIER
    all_differ = distinct >= max(3, NEARLY_ALL * rows)
    if distinct <= MAX_CODES and not all_differ:
        return None
    if _ROW.fullmatch(name):
        return ROW_NUMBER
    if _CODE.fullmatch(name) or _IF_MANY.fullmatch(name):
        return IDENTIFIER
    hinted = _IF_ALL_DIFFER.fullmatch(name) and not _FEATURE.fullmatch(name)
    return IDENTIFIER if hinted and all_differ and distinct >= MIN_KEYS else None


def _counts_up(numbers: NDArray[np.float64]) -> bool:
    steps = np.diff(np.sort(numbers))
    return bool(len(numbers) >= MIN_KEYS and steps.all() and (steps == 1).mean() >= NEARLY_ALL)
