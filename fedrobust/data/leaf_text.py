"""LEAF's text sets as tokens: Shakespeare, Sent140 and Reddit."""

import html
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedrobust.data.labels import CLASSIFICATION, PADDING, SEQUENCE
from fedrobust.data.text import encode, hash_words
from fedrobust.errors import InputError

TWEET_WORDS = 32
# A tweet is its id, date, query, author and text, and perhaps the file that it came from.
TWEET_FIELDS, TWEET_TEXT = (5, 6), 4
REDDIT_PADDING = "<PAD>"
_ADDRESS, _MENTION = re.compile(r"(https?://|www\.)\S+"), re.compile(r"@\w+")
_WORD = re.compile(r"\w+(?:'\w+)*|[^\w\s]")
_PICTURE = re.compile(r".+\.(jpe?g|png)", re.IGNORECASE)


def is_text(values: Any) -> bool:
    while isinstance(values, list) and values:
        values = values[0]
    return isinstance(values, str)


def as_tokens(x: Any, y: Any, user: str) -> tuple[Any, Any, str]:
    """Return a user's inputs, labels and task, whichever of the sets they are from."""
    if isinstance(x, list) and isinstance(y, list):
        if _are_texts(x) and _are_texts(y) and all(len(label) == 1 for label in y):
            if len(set(map(len, x))) > 1:
                raise InputError(f"user {user} has texts of unequal length in x; pad them")
            return encode("".join(x)).reshape(len(x), -1), encode("".join(y)), CLASSIFICATION
        if all(map(_is_tweet, x)):
            return np.array([tweet_tokens(it[TWEET_TEXT]) for it in x], np.int16), y, CLASSIFICATION
        if all(isinstance(it, dict) and "target_tokens" in it for it in y):
            targets = [comment["target_tokens"] for comment in y]
            return _word_rows(x, 0, user), _word_rows(targets, PADDING, user), SEQUENCE
        if _are_texts(x) and all(map(_PICTURE.fullmatch, x)):
            raise InputError(
                f"user {user} has file names in x, as in LEAF's CelebA; put the images in folders "
                "USER/CLASS/, and load those"
            )
    raise InputError(
        f"user {user} has text in x, but not as LEAF's Shakespeare, Sent140 or Reddit do; turn it "
        "into arrays of tokens, and pass those to Federation.from_arrays"
    )


def tweet_tokens(text: str) -> list[int]:
    """Hash a tweet's first words. Padding comes first, so that a recurrent model ends on them."""
    plain = _MENTION.sub("@", _ADDRESS.sub("http", html.unescape(text).casefold()))
    tokens = hash_words(_WORD.findall(plain)[:TWEET_WORDS])
    return [0] * (TWEET_WORDS - len(tokens)) + tokens


def _are_texts(values: Any) -> bool:
    return isinstance(values, list) and all(isinstance(value, str) for value in values)


def _is_tweet(fields: Any) -> bool:
    return _are_texts(fields) and len(fields) in TWEET_FIELDS and fields[0].isdecimal()


def _word_rows(comments: list[Any], padding: int, user: str) -> NDArray[np.int16]:
    """Each comment comes cut into rows of equal length."""
    rows = [row for comment in comments for row in comment]
    if not all(map(_are_texts, rows)) or len(set(map(len, rows))) != 1:
        raise InputError(f"user {user} must have each comment as lists of equally many words")
    words = [word for row in rows for word in row]
    tokens = np.where([word == REDDIT_PADDING for word in words], padding, hash_words(words))
    return tokens.astype(np.int16).reshape(len(rows), -1)
