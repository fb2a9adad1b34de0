"""Parameters as text: `key=value,key=value`."""

import ast
import inspect
import re
from collections.abc import Callable
from typing import Any

from fedrobust.errors import InputError


def parse_assignments(text: str) -> dict[str, Any]:
    pairs = (pair.partition("=") for pair in split_commas(text) if pair.strip())
    return {parse_key(key): parse_value(value) for key, _, value in pairs}


def split_commas(text: str) -> list[str]:
    """Split at the commas that are outside brackets."""
    return re.split(r",(?![^(\[]*[)\]])", text)


def parse_key(text: str) -> str:
    return text.strip().replace("-", "_")


def parse_value(text: str) -> Any:
    """Read a Python literal, or else keep the text."""
    try:
        return ast.literal_eval(text.strip())
    except (ValueError, SyntaxError):
        return text.strip()


def require_keywords(function: Callable[..., Any], keywords: dict[str, Any], owner: str) -> None:
    signature = inspect.signature(function)
    try:
        signature.bind(**keywords)
    except TypeError as error:
        accepted = ", ".join(signature.parameters) or "none"
        raise InputError(f"{owner}: {error}; its parameters are: {accepted}") from error
