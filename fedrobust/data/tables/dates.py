"""Dates and times of day, as people and programs write them."""

import re
from contextlib import suppress
from datetime import UTC, datetime

SECONDS_A_DAY = 86_400
MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
# A spreadsheet reads the year 29 as 2029, and 30 as 1930. Just past that turn, either may be meant.
DOUBTFUL_YEARS = range(30, 50)

_MONTH = (
    "(?P<month>jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)\.?"
)
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?"
_YEAR, _FULL_YEAR = r"(?P<year>\d{4}|\d\d)", r"(?P<year>[12]\d{3})"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_FORMS = (
    r"(?P<year>\d{4})[-/.年] ?(?P<month>\d\d?)[-/.月] ?(?P<day>\d\d?)[.日]?",
    rf"(?P<first>\d\d?)(?P<mark>[-/.]) ?(?P<second>\d\d?)[-/.] ?{_YEAR}",
    rf"{_WEEKDAY}{_DAY}[-/ ]?{_MONTH},?[-/ ]?{_YEAR}",
    rf"{_WEEKDAY}{_MONTH}[-/ ]{_DAY},?[-/ ]{_YEAR}",
    rf"{_FULL_YEAR}[-/ ]{_MONTH}(?:[-/ ]{_DAY})?",
    rf"{_MONTH},?[-/ ]?{_FULL_YEAR}",
    rf"{_FULL_YEAR}[-/m](?P<month>\d\d?)",
    rf"(?P<month>\d\d?)[-/]{_FULL_YEAR}",
    rf"{_FULL_YEAR}[- ]?q(?P<quarter>[1-4])",
    rf"q(?P<quarter>[1-4])[-/ ]?{_FULL_YEAR}",
    r"(?P<year>\d{4})(?P<month>\d\d)(?P<day>\d\d)(?:t\d{4,6}z?)",
)
_CLOCK = re.compile(
    r"(?P<hour>\d+)(?::(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d(?:[.,]\d+)?))?)?"
    r"(?P<fraction>\.\d+)? ?(?:(?P<half>[ap])\.?m\.?)?"
    r" ?(?:z|utc|gmt)? ?(?:(?P<sign>[-+])(?P<ahead>\d\d):?(?P<minutes_ahead>\d\d)?)?"
)
_DATES = [re.compile(form + r"(?:(?:,? |[t:])(?P<clock>\d.*))?") for form in _FORMS]
_UNNAMED_FORMS = "|".join(re.sub(r"\?P<\w+>", "?:", form) for form in _FORMS)

# These are matched against whole columns, in lower case.
ISO_DATE = r"^\d{4}-\d\d-\d\d"
ANY_DATE = rf"{ISO_DATE}|^\d{{4}}-w\d\d|^(?:{_UNNAMED_FORMS})($|,? \d|[t:]\d)"
ANY_TIME = r"^\d{1,3}(:\d\d(:\d\d)?([.,]\d+)? ?([ap]\.?m\.?|z)?| ?[ap]\.?m\.?)$|^-?\d+:\d\d:[\d.]+$"
# Without a whole year, or with a month in another language.
UNCLEAR_DATE = (
    rf"^({_WEEKDAY}({'|'.join(MONTHS)})[a-z]*[-/ ]+\d\d?($|[ ,])"
    rf"|\d\d?[-/ ]?({'|'.join(MONTHS)})[a-z]*$"
    r"|\d\d?\.?[- ](de )?\pL{3,10}\.?[- ](de )?(19|20)\d\d($|[ ,]))"
)


def puts_day_first(texts: list[str]) -> bool | None:
    """Tell 31/01/2024 from 01/31/2024 by the dates that only one order fits."""
    found = [match for text in texts if (match := _DATES[1].fullmatch(text.lower()))]
    if any(int(match["first"]) > len(MONTHS) for match in found):
        return True
    if any(int(match["second"]) > len(MONTHS) for match in found):
        return False
    return True if found and all(match["mark"] == "." for match in found) else None


def days_since_1970(text: str, day_first: bool | None) -> float:
    """Raises a `ValueError` that completes a sentence about the text."""
    with suppress(ValueError):
        moment = datetime.fromisoformat(text)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() / SECONDS_A_DAY
    plain = " ".join(text.lower().split())
    parts = next((match.groupdict() for form in _DATES if (match := form.fullmatch(plain))), None)
    if parts:
        year, (month, day) = _year(parts["year"]), _month_and_day(parts, day_first)
        with suppress(ValueError):
            midnight = datetime(year, month, day, tzinfo=UTC).timestamp()
            return (midnight + seconds_since_midnight(parts["clock"] or "0")) / SECONDS_A_DAY
    raise ValueError("is not a date such as 2024-12-31")


def seconds_since_midnight(text: str) -> float:
    """Raises a `ValueError` that completes a sentence about the text."""
    if text.startswith("-"):  # a duration
        return -seconds_since_midnight(text.lstrip("-"))
    clock = _CLOCK.fullmatch(" ".join(text.lower().split()))
    if not clock:
        raise ValueError("is not a time such as 18:35")
    hour, minute = int(clock["hour"]), int(clock["minute"] or 0) + float(clock["fraction"] or 0)
    if clock["half"]:
        hour = hour % 12 + (12 if clock["half"] == "p" else 0)
    seconds = 3600 * hour + 60 * minute + float((clock["second"] or "0").replace(",", "."))
    ahead = 3600 * int(clock["ahead"] or 0) + 60 * int(clock["minutes_ahead"] or 0)
    return seconds + ahead if clock["sign"] == "-" else seconds - ahead


def _year(digits: str) -> int:
    year = int(digits)
    if len(digits) > 2:
        return year
    if year in DOUBTFUL_YEARS:
        raise ValueError("does not say its century; write dates as 2024-12-31")
    return year + (2000 if year < DOUBTFUL_YEARS.start else 1900)


def _month_and_day(parts: dict[str, str], day_first: bool | None) -> tuple[int, int]:
    if "quarter" in parts:
        return 3 * int(parts["quarter"]) - 2, 1
    if "first" in parts:
        if day_first is None:
            raise ValueError("leaves the order of day and month open; write dates as 2024-12-31")
        first, second = int(parts["first"]), int(parts["second"])
        return (second, first) if day_first else (first, second)
    month = parts["month"]
    number = int(month) if month.isdecimal() else MONTHS.index(month[:3]) + 1
    return number, int(parts.get("day") or 1)
