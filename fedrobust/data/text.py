"""Text as tokens. Nothing is fitted, so a token means the same in every file and split."""

import zlib
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedrobust.errors import InputError

# Token 0 is any other character. The space is last because every text has one, so that the
# vocabulary, which is the largest token and 1, is the same for all of them.
ALPHABET = "\ufffd\n" + "".join(map(chr, range(ord("!"), ord("~") + 1))) + " "
WORD_TOKENS = 10_000

_TOKEN_OF_ASCII = np.array([max(ALPHABET.find(chr(code)), 0) for code in range(128)], np.int16)


def encode(text: str) -> NDArray[np.int16]:
    """Return each character's position in `ALPHABET`, or 0 if it is not there."""
    codes = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")
    return _TOKEN_OF_ASCII[codes.clip(max=127)]


def decode(tokens: ArrayLike) -> str:
    """Return the text of one row of tokens, without a target's padding."""
    row = np.asarray(tokens)
    if row.ndim > 1 or (row >= len(ALPHABET)).any():
        raise InputError(f"expected one row of tokens below {len(ALPHABET)}")
    return "".join(ALPHABET[token] for token in row[row >= 0])


def hash_words(words: Iterable[str]) -> list[int]:
    """Return a token from 1 to 9,999 for each word. Token 0 is left for padding."""
    return [1 + zlib.crc32(word.encode(errors="replace")) % (WORD_TOKENS - 1) for word in words]
