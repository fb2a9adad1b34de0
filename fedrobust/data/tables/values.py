"""What one column's cells mean: numbers, dates or words."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import compute as pc

from fedrobust.data.tables import dates
from fedrobust.errors import InputError

MISSING = ("", "?", "na", "n/a", "nan", "null", "#n/a", "<na>")
# These are categories of their own in a column of words.
MISSING_NUMBERS = (*MISSING, "none", "-", "--", ".", "\u2013", "\u2014")
SPREADSHEET_ERRORS = (
    "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!", "#n/a", "#spill!", "#calc!",
    "#error!", "#nv", "#wert!", "#zahl!", "#bezug!", "#valeur!", "#n/d", "#¡div/0!", "#¡valor!",
)  # fmt: skip
REMEDY = "correct it, or list the column in --categorical or --ignore"
_DECORATION = r"^[$€£¥]|[$€£¥%]$|[\s\x{a0}\x{202f}'\x{2019}]"
_WHOLE = r"(\d+|[1-9]\d{{0,2}}({group}\d{{2,3}})*{group}\d{{3}})"
_NUMBER = r"^[-+]?(" + _WHOLE + r"({mark}\d*)?|{mark}\d+)(e[-+]?\d+)?$"
_FORMS = {
    ".": _NUMBER.format(mark=r"\.", group=","),
    ",": _NUMBER.format(mark=",", group=r"\."),
}
_WITH_UNIT = re.compile(
    r"(?P<before>usd|eur|gbp|chf|jpy|cny|inr|cad|aud|sek|nok|dkk|pln|kr\.?|rs\.?|[a-z]{1,2}\$|[₹₩₽₺])?"
    r"[-+]?[\d.,]*\d(e[-+]?\d+)?(?P<after>([^\W\d_]|[°/‰\"₹₩₽₺\u00d7]).{0,15})?"
)


class Values:
    """A column. Text is worked on once per distinct value.

    A `literal` column knows no units, no spreadsheet errors, no times and only ISO dates.
    """

    def __init__(
        self, name: str, cells: Any, kept: NDArray[np.bool_] | None = None, literal: bool = False
    ) -> None:
        self.name, self._kept, self.literal = name, kept, literal
        self._errors = () if literal else SPREADSHEET_ERRORS
        cells = cells if kept is None else cells.filter(kept)
        self.is_typed_code = False
        if pa.types.is_dictionary(cells.type):
            cells = cells.cast(cells.type.value_type)
            self.is_typed_code = pa.types.is_integer(cells.type)
        if pa.types.is_nested(cells.type) or "binary" in str(cells.type):
            raise InputError(f"column {name!r} holds {cells.type}; leave it out with --ignore")
        self._cells = cells
        self._days: dict[bool | None, NDArray[np.float64]] = {}
        self._numbers: dict[str | None, NDArray[np.float64]] = {}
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
    def lowered(self) -> Any:
        return pc.utf8_lower(self.distinct)

    @cached_property
    def words(self) -> list[str]:
        """The distinct values, with the spellings of one category made the same."""
        return [_canonical(text) for text in self.distinct.to_pylist()]

    @property
    def is_filled(self) -> NDArray[np.bool_]:
        """Which rows are neither empty nor a spreadsheet's error."""
        return self._rows_without(("", *self._errors))

    @property
    def is_given(self) -> NDArray[np.bool_]:
        """Which rows are neither empty nor marked as missing."""
        if self._is_typed_number:
            return ~self._cells.is_null(nan_is_null=True).to_numpy()
        return self._rows_without((*MISSING, *self._errors))

    def _rows_without(self, marks: tuple[str, ...]) -> NDArray[np.bool_]:
        return ~pc.is_in(self.lowered, pa.array(marks)).to_numpy(False)[self.codes]

    def text_in(self, row: int) -> str:
        cell = self._cells[row].as_py()
        return "" if cell is None else str(cell).strip()

    def texts(self) -> list[str]:
        return [unicodedata.normalize("NFC", text) for text in self.distinct.to_pylist()]

    @cached_property
    def _present(self) -> Any:
        missing = pc.is_in(self.lowered, pa.array((*MISSING_NUMBERS, *self._errors)))
        return pc.if_else(missing, None, self.lowered)

    @cached_property
    def is_decorated(self) -> bool:
        """Whether it is text with more than a number's characters in it."""
        return not self._is_typed_number and bool(matching(self._present, r"[^-+\d.,e]").any())

    @cached_property
    def compact(self) -> Any:
        """The distinct values without spaces and currency signs, or null where one is missing."""
        text = self._present
        if self.is_decorated:
            text = pc.replace_substring(pc.utf8_normalize(text, "NFKC"), "\u2212", "-")
            text = pc.replace_substring_regex(text, r"^\((.*)\)$", r"-\1")
            text = pc.replace_substring_regex(text, r"^-[$€£¥]", "-")
            text = pc.replace_substring_regex(text, _DECORATION, "")
        return text

    @cached_property
    def unit(self) -> str:
        """The unit that stands beside every number, if there is one."""
        if self.literal or self._is_typed_number or self._is_typed_date:
            return ""
        given = self.compact.drop_null()
        first = _WITH_UNIT.fullmatch(given[0].as_py()) if len(given) else None
        if not first or not (first["before"] or first["after"]) or self.is_date or self.is_time:
            return ""
        unit = first["before"] or re.sub(r"(?<=[a-z]{3})s$", "", first["after"])  # 1 day, 2 days
        numbers = pc.replace_substring_regex(given, _beside_number(unit), r"\1\2")
        fits = matching(numbers, "|".join(_FORMS.values()))
        return unit if fits.all() and pc.all(pc.not_equal(numbers, given)).as_py() else ""

    @cached_property
    def _bare(self) -> Any:
        if not self.unit:
            return self.compact
        return pc.replace_substring_regex(self.compact, _beside_number(self.unit), r"\1\2")

    @cached_property
    def _fits(self) -> dict[str, NDArray[np.bool_]]:
        return {mark: matching(self._bare, form, True) for mark, form in _FORMS.items()}

    @cached_property
    def decimal_marks(self) -> set[str]:
        """The marks with which every value is a number."""
        if self._is_typed_number or self._is_typed_date:
            return set(_FORMS) if self._is_typed_number else set()
        # The first values usually rule a mark out, which saves a pass over all of them.
        return {
            mark
            for mark, form in _FORMS.items()
            if all(matching(text, form, True).all() for text in (self._bare[:100], self._bare))
        }

    @property
    def has_commas(self) -> bool:
        """Whether it holds numbers with a comma in them."""
        textual = self.decimal_marks and not self._is_typed_number
        return bool(textual and matching(self._bare, ",").any())

    @property
    def is_numeric(self) -> NDArray[np.bool_]:
        """Which distinct values are numbers."""
        return (self._fits["."] | self._fits[","]) & pc.is_valid(self.compact).to_numpy(False)

    @cached_property
    def is_date(self) -> bool:
        if self._is_typed_number or self._is_typed_date:
            return self._is_typed_date
        pattern = dates.ISO_DATE if self.literal else dates.ANY_DATE
        return self.mostly(matching(self.lowered, pattern))

    @cached_property
    def is_time(self) -> bool:
        if self.literal or self._is_typed_number or self._is_typed_date:
            return False
        return self.mostly(matching(self.lowered, dates.ANY_TIME))

    @cached_property
    def day_first(self) -> bool | None:
        """The order in dates such as 01/02/2024, if any of them shows it."""
        if self._is_typed_date:
            return None
        short = self.lowered.filter(matching(self.lowered, r"^\d\d?[-/.]"))
        return dates.puts_day_first(short.to_pylist())

    def numbers(self, mark: str | None) -> NDArray[np.float64]:
        """Return each row's number, or NaN. `mark` decides where either would fit."""
        if mark not in self._numbers:
            self._numbers[mark] = self._parsed(mark)
        return self._numbers[mark]

    def _parsed(self, mark: str | None) -> NDArray[np.float64]:
        if self._is_typed_number:
            numbers = self._cells.cast(pa.float64(), safe=False).to_numpy()
        else:
            marks = self.decimal_marks
            if not marks:
                raise self.not_a_number()
            marked = matching(self._bare, "[.,]") if len(marks) > 1 and not mark else None
            if marked is not None and marked.any():
                raise InputError(
                    f"{self.first(marked)!r} in column {self.name!r} may have decimals or "
                    "thousands; give the decimal mark with --decimal"
                )
            mark = mark if mark in marks else max(marks)
            text = pc.replace_substring(self._bare, "," if mark == "." else ".", "")
            text = pc.utf8_ltrim(pc.replace_substring(text, ",", "."), "+")
            numbers = text.cast(pa.float64()).to_numpy(False)[self.codes]
        huge = np.abs(numbers) > np.finfo(np.float32).max
        if huge.any():
            row = self.row_of(huge)
            raise InputError(f"column {self.name!r} has an infinite number in row {row}")
        return numbers

    def days(self, day_first: bool | None) -> NDArray[np.float64]:
        """Return each row's date in days since 1970, or NaN. `day_first` decides where in doubt."""
        if self._is_typed_date:
            return (self._cells.to_numpy() - np.datetime64(0, "s")) / np.timedelta64(1, "D")
        order = day_first if self.day_first is None else self.day_first
        if order not in self._days:
            self._days[order] = self._each(lambda text: dates.days_since_1970(text, order))
        return self._days[order]

    def hours(self) -> NDArray[np.float64]:
        """Return each row's time in hours, or NaN."""
        long = matching(self.lowered, r"^(2[5-9]|[3-9]\d):\d\d$")
        if long.any() and matching(self.lowered, ":.*:").any():
            raise InputError(
                f"{self.first(long)!r} in column {self.name!r} may be hours or minutes; "
                "write every time with hours, minutes and seconds"
            )
        return self._each(dates.seconds_since_midnight) / 3600

    def _each(self, parse: Callable[[str], float]) -> NDArray[np.float64]:
        parsed = []
        for text in pc.if_else(pc.is_valid(self.compact), self.distinct, None).to_pylist():
            try:
                parsed.append(np.nan if text is None else parse(text))
            except ValueError as error:
                raise InputError(
                    f"{text[:60]!r} in column {self.name!r} {error}; {REMEDY}"
                ) from None
        return np.array(parsed)[self.codes]

    def not_a_number(self) -> InputError:
        odd = ~max(self._fits.values(), key=np.sum)
        return InputError(
            f"column {self.name!r} holds numbers, but row {self.row_of(odd[self.codes])} has "
            f"{self.first(odd)!r}; {REMEDY}"
        )

    def row_of(self, chosen: NDArray[np.bool_]) -> int:
        """Count the first of these rows from 1, as in the file."""
        first = chosen.argmax()
        return 1 + int(first if self._kept is None else np.flatnonzero(self._kept)[first])

    def mostly(self, chosen: NDArray[np.bool_]) -> bool:
        """Whether these distinct values fill most of the rows that are not missing."""
        if not chosen.any():
            return False
        given = pc.is_valid(self.compact).to_numpy(False)
        return bool(2 * chosen[self.codes].sum() > given[self.codes].sum())

    def first(self, chosen: NDArray[np.bool_]) -> str:
        return str(self.distinct[int(chosen.argmax())].as_py()[:60])


def matching(text: Any, pattern: str, missing: bool = False) -> NDArray[np.bool_]:
    return pc.match_substring_regex(text, pattern).fill_null(missing).to_numpy(False)


def _beside_number(unit: str) -> str:
    return rf"^\Q{unit}\E(.*\d)$|^(.*\d)\Q{unit}\Es?$"


def _canonical(text: str) -> str:
    text = " ".join(unicodedata.normalize("NFKC", text).split())
    if text.casefold() in MISSING:
        return ""
    if re.fullmatch(r"-?\d+[.,]0+", text):
        return re.split("[.,]", text)[0]
    # In short codes, such as the letters a and A or a genotype, case is the meaning.
    return text.casefold().removesuffix(".") if len(text) > 2 or text.casefold() == "no" else text


def decimal_mark(columns: Sequence[Values], separator: str, usual: str | None = None) -> str | None:
    """Go by the columns that only one mark fits. Without any, a point is usual beside commas."""
    evident = {min(column.decimal_marks) for column in columns if len(column.decimal_marks) == 1}
    if evident:
        return evident.pop() if len(evident) == 1 else None
    doubtful = separator == ";" or any(column.has_commas for column in columns)
    return usual or (None if doubtful else ".")
