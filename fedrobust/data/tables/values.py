"""What one column's cells mean: numbers, dates or words."""

import re
import unicodedata
from contextlib import suppress
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import compute as pc

from fedrobust.errors import InputError

MISSING = ("", "?", "na", "n/a", "nan", "null", "#n/a", "<na>")
# These are categories of their own in a column of words.
MISSING_NUMBERS = (*MISSING, "none", "-", "--", ".", "\u2013", "\u2014")
SECONDS_A_DAY = 86_400
FEWEST_AMOUNTS = 10
_DECORATION = r"^[$€£¥]|[$€£¥%]$|[\s\x{a0}\x{202f}'\x{2019}]"
_WHOLE = r"(\d+|[1-9]\d{{0,2}}({group}\d{{2,3}})*{group}\d{{3}})"
_NUMBER = r"^[-+]?(" + _WHOLE + r"({mark}\d*)?|{mark}\d+)(e[-+]?\d+)?$"
_FORMS = {
    ".": _NUMBER.format(mark=r"\.", group=","),
    ",": _NUMBER.format(mark=",", group=r"\."),
}
_ISO_DATE = r"^\d{4}-\d\d-\d\d"
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_WORDY = rf"(\d\d?[- ]{_MONTH}|{_MONTH} \d\d?),?[- ]\d{{2,4}}"
_OTHER_DATE = (
    r"^(\d{1,2}[-/.]\d{1,2}[-/.](\d{4}|\d\d)|\d{4}[/.]\d{1,2}[/.]\d{1,2}|" + _WORDY + r")($|[ ,t])"
)


class Values:
    """A column. Text is worked on once per distinct value."""

    def __init__(self, name: str, cells: Any, kept: NDArray[np.bool_] | None = None) -> None:
        self.name, self._kept = name, kept
        cells = cells if kept is None else cells.filter(kept)
        cells = cells.cast(cells.type.value_type) if pa.types.is_dictionary(cells.type) else cells
        if pa.types.is_nested(cells.type) or "binary" in str(cells.type):
            raise InputError(f"column {name!r} holds {cells.type}; leave it out with --ignore")
        self._cells = cells
        self._is_typed_date = pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type)
        numeric = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
        self._is_typed_number = any(test(cells.type) for test in numeric)

    @cached_property
    def _encoded(self) -> Any:
        text = self._cells.cast(pa.large_string()).fill_null("").combine_chunks()
        return text.dictionary_encode()

    @cached_property
    def codes(self) -> NDArray[np.int32]:
        """Each row's position among the distinct values."""
        return self._encoded.indices.to_numpy()

    @cached_property
    def distinct(self) -> Any:
        return pc.utf8_trim_whitespace(self._encoded.dictionary)

    @cached_property
    def words(self) -> list[str]:
        """The distinct values, with the spellings of one category made the same."""
        return [_canonical(text) for text in self.distinct.to_pylist()]

    @property
    def is_filled(self) -> NDArray[np.bool_]:
        """Which rows are not empty."""
        return pc.not_equal(self.distinct, "").to_numpy(False)[self.codes]

    @property
    def is_given(self) -> NDArray[np.bool_]:
        """Which rows are neither empty nor marked as missing."""
        if self._is_typed_number:
            return ~self._cells.is_null(nan_is_null=True).to_numpy()
        return ~pc.is_in(pc.utf8_lower(self.distinct), pa.array(MISSING)).to_numpy(False)[
            self.codes
        ]

    def texts(self) -> list[str]:
        return [unicodedata.normalize("NFC", text) for text in self.distinct.to_pylist()]

    @cached_property
    def _bare(self) -> Any:
        """The distinct values as a number's characters alone, or null where one is missing."""
        text = pc.utf8_lower(self.distinct)
        text = pc.if_else(pc.is_in(text, pa.array(MISSING_NUMBERS)), None, text)
        if pc.any(pc.match_substring_regex(text, r"[^-+\d.,e]")).as_py():
            text = pc.replace_substring(pc.utf8_normalize(text, "NFKC"), "\u2212", "-")
            text = pc.replace_substring_regex(text, r"^\((.*)\)$", r"-\1")
            text = pc.replace_substring_regex(text, r"^-[$€£¥]", "-")
            text = pc.replace_substring_regex(text, _DECORATION, "")
        return text

    @cached_property
    def _fits(self) -> dict[str, NDArray[np.bool_]]:
        return {mark: self._matching(self._bare, form, True) for mark, form in _FORMS.items()}

    @property
    def decimal_marks(self) -> set[str]:
        """The marks with which every value is a number."""
        if self._is_typed_number or self._is_typed_date:
            return set(_FORMS) if self._is_typed_number else set()
        return {mark for mark, fits in self._fits.items() if fits.all()}

    @property
    def has_commas(self) -> bool:
        """Whether it holds numbers with a comma in them."""
        textual = self.decimal_marks and not self._is_typed_number
        return bool(textual and self._matching(self._bare, ",").any())

    @property
    def is_date(self) -> bool:
        if self._is_typed_number or self._is_typed_date:
            return self._is_typed_date
        return bool(self._mostly(self._matching(self.distinct, _ISO_DATE)))

    def require_plain_words(self, fewest: int = FEWEST_AMOUNTS) -> None:
        """Refuse numbers or dates that would silently become categories."""
        if self._mostly(dated := self._matching(pc.utf8_lower(self.distinct), _OTHER_DATE)):
            raise InputError(
                f"column {self.name!r} has dates such as {self._first(dated)!r}; write them as "
                "2024-12-31, so that the order of day and month is clear, or use --ignore"
            )
        given = pc.is_valid(self._bare).to_numpy(False)
        numeric = (self._fits["."] | self._fits[","]) & given
        if self._mostly(numeric) and (numeric.sum() > fewest or (numeric == given).all()):
            raise self._not_a_number()

    def numbers(self, mark: str | None) -> NDArray[np.float64]:
        """Return each row's number, or NaN. `mark` decides where either would fit."""
        if self._is_typed_number:
            numbers = self._cells.cast(pa.float64(), safe=False).to_numpy()
        else:
            marks = self.decimal_marks
            if not marks:
                raise self._not_a_number()
            marked = self._matching(self._bare, "[.,]") if len(marks) > 1 and not mark else None
            if marked is not None and marked.any():
                raise InputError(
                    f"{self._first(marked)!r} in column {self.name!r} may have decimals or "
                    "thousands; give the decimal mark with --decimal"
                )
            mark = mark if mark in marks else max(marks)
            text = pc.replace_substring(self._bare, "," if mark == "." else ".", "")
            text = pc.utf8_ltrim(pc.replace_substring(text, ",", "."), "+")
            numbers = text.cast(pa.float64()).to_numpy(False)[self.codes]
        if (huge := np.abs(numbers) > np.finfo(np.float32).max).any():
            raise InputError(
                f"column {self.name!r} has an infinite number in row {self._row(huge)}"
            )
        return numbers

    def days(self) -> NDArray[np.float64]:
        """Return each row's date in days since 1970, or NaN."""
        if self._is_typed_date:
            return (self._cells.to_numpy() - np.datetime64(0, "s")) / np.timedelta64(1, "D")
        return np.array([self._day(text) for text in self.distinct.to_pylist()])[self.codes]

    def _day(self, text: str) -> float:
        if text.lower() in MISSING_NUMBERS:
            return np.nan
        with suppress(ValueError):
            moment = datetime.fromisoformat(text)
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() / SECONDS_A_DAY
        raise InputError(f"{text!r} in column {self.name!r} is not a date such as 2024-12-31")

    def _not_a_number(self) -> InputError:
        odd = ~max(self._fits.values(), key=np.sum)
        return InputError(
            f"column {self.name!r} holds numbers, but row {self._row(odd[self.codes])} has "
            f"{self._first(odd)!r}; correct it, or list the column in --categorical or --ignore"
        )

    def _row(self, chosen: NDArray[np.bool_]) -> int:
        """Count the first of these rows from 1, as in the file."""
        first = chosen.argmax()
        return 1 + int(first if self._kept is None else np.flatnonzero(self._kept)[first])

    def _mostly(self, chosen: NDArray[np.bool_]) -> bool:
        given = pc.is_valid(self._bare).to_numpy(False)
        return bool(2 * chosen[self.codes].sum() > given[self.codes].sum())

    def _first(self, chosen: NDArray[np.bool_]) -> str:
        return str(self.distinct[int(chosen.argmax())].as_py()[:60])

    @staticmethod
    def _matching(text: Any, pattern: str, missing: bool = False) -> NDArray[np.bool_]:
        return pc.match_substring_regex(text, pattern).fill_null(missing).to_numpy(False)


def _canonical(text: str) -> str:
    text = " ".join(unicodedata.normalize("NFKC", text).split())
    if text.casefold() in MISSING:
        return ""
    if re.fullmatch(r"-?\d+[.,]0+", text):
        return re.split("[.,]", text)[0]
    # In short codes, such as the letters a and A or a genotype, case is the meaning.
    return text.casefold().removesuffix(".") if len(text) > 2 or text.casefold() == "no" else text
