"""Refuses numbers and dates that cannot be read, before they pass for words."""

import numpy as np
from pyarrow import compute as pc

from fedrobust.data.tables.dates import UNCLEAR_DATE
from fedrobust.data.tables.values import REMEDY, Values, matching
from fedrobust.errors import InputError

MIN_QUANTITIES = 10
MAX_NOTATIONS = 6
_BOUND = r"^[<>≤≥]=?[-+]?[\d.,]+$"
_STARTS_AS_NUMBER = r"^[<>≤≥~≈=±]*[-+]?[.,]?\d"
_BAND = r"^[\d.,]+(-|\x{2013}|to)<?[\d.,]+\D*$|^\d+(-\d+){2,}$"


def require_one_unit(values: Values) -> None:
    """Refuse numbers that are on different scales once their signs are dropped."""
    if values.literal or not values.is_decorated:
        return
    heights = matching(values.lowered, r"^\d['\x{2019}] ?\d\d?\D*$")
    if heights.any():
        raise _not_one_unit(values, [values.first(heights)])
    by_sign = {sign: matching(values.lowered, f"[{sign}]") for sign in "$€£¥%"}
    if by_sign["%"].any():
        by_sign["fraction"] = matching(values.lowered, r"^-?0?[.,]\d*[1-9]") & ~by_sign["%"]
    signs = [found for found in by_sign.values() if found.any()]
    if len(signs) > 1:
        raise _not_one_unit(values, [values.first(found) for found in signs[:2]])


def _not_one_unit(values: Values, examples: list[str]) -> InputError:
    shown = " and ".join(repr(example[:60]) for example in examples)
    return InputError(
        f"column {values.name!r} has amounts such as {shown}, which are not one number in one "
        f"unit; {REMEDY}"
    )


def require_plain_words(values: Values, max_codes: int = MIN_QUANTITIES) -> None:
    """Up to `max_codes` different numbers among words are taken for codes."""
    if values.literal:
        return
    dated = matching(values.lowered, UNCLEAR_DATE)
    if values.mostly(dated):
        raise InputError(
            f"column {values.name!r} has dates such as {values.first(dated)!r}; write them as "
            "2024-12-31, or list the column in --categorical or --ignore"
        )
    numeric, given = values.is_numeric, pc.is_valid(values.compact).to_numpy(False)
    numbers, words = numeric.sum(), (given & ~numeric).sum()
    bounds = matching(values.compact, _BOUND).sum()
    fractions = (numeric & matching(values.compact, r"[.,]\d*[1-9]")).sum()
    if (
        not words
        or (numbers > max_codes and values.mostly(numeric))
        or (numbers > words and (numbers > MIN_QUANTITIES or fractions > words))
        or (numbers > 1 and bounds == words)
    ):
        raise values.not_a_number()

    # Such as 70 kg beside 154 lb, or 120/80. Bands and codes, such as 20-24, are categories.
    quantities = matching(values.compact, _STARTS_AS_NUMBER) & ~matching(values.compact, _BAND)
    quantities |= matching(values.lowered, r"^\pL+[.:]? \d+[.,]\d+$")  # pH 7.4
    if quantities.sum() > max(MIN_QUANTITIES, given.sum() // 2):
        notations = pc.replace_substring_regex(
            values.compact.filter(quantities), r"[-+]?[\d.,]+", "0"
        )
        found, firsts = np.unique(notations.to_numpy(False), return_index=True)
        if len(found) <= MAX_NOTATIONS:
            examples = values.distinct.filter(quantities).take(firsts[:2]).to_pylist()
            raise _not_one_unit(values, examples)
