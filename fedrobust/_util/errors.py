"""Turns bad values, and the exceptions of users' code and files, into clear errors."""

import traceback
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral, Real

from fedrobust.errors import FedrobustError, InputError, UnreadableError

LARGEST_SETTING = 1e30


def require_count(name: str, value: object, least: int = 1) -> None:
    if not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number, at least {least}; got {value!r}")


def require_positive(name: str, value: object, most: float | None = None) -> None:
    if not (isinstance(value, Real) and 0 < float(value) <= (most or LARGEST_SETTING)):
        bound = f" and at most {most:g}" if most else ""
        raise InputError(f"{name} must be a finite number above 0{bound}; got {value!r}")


def require_between(name: str, value: object, least: float, most: float | None = None) -> None:
    if not (isinstance(value, Real) and least <= float(value) <= (most or LARGEST_SETTING)):
        bounds = f"from {least:g} to {most:g}" if most else f"of at least {least:g}"
        raise InputError(f"{name} must be a finite number {bounds}; got {value!r}")


def require_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}; got {value!r}")


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


@contextmanager
def wrap_user_errors(culprit: str, round: int | None = None) -> Iterator[None]:
    """Report an exception in a user's code once, with its traceback as text that can travel."""
    try:
        yield
    except FedrobustError:
        raise
    except Exception as error:
        when = f" in round {round}" if round else ""
        below = error.__traceback__ and error.__traceback__.tb_next
        lines = traceback.format_exception(type(error), error, below)
        raise FedrobustError(f"{culprit} failed{when}:\n{''.join(lines).rstrip()}") from None


@contextmanager
def reading(source: object) -> Iterator[None]:
    """Name the file in whatever error its content causes."""
    try:
        yield
    except UnreadableError:
        raise
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UnreadableError(f"cannot read {source}: {first_line(error)}") from error
