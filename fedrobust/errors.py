"""The errors that a user can act on. The command prints them as one line."""

from numbers import Integral, Real


class FedrobustError(Exception):
    """A run cannot start or go on, for a reason that the message names."""


class InputError(FedrobustError, ValueError):
    """A setting, file, model or aggregator is not usable as given."""


def require_count(name: str, value: object, least: int = 1) -> None:
    if not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number, at least {least}; got {value!r}")


def require_positive(name: str, value: object, most: float | None = None) -> None:
    if not (isinstance(value, Real) and 0 < float(value) <= (most or 1e30)):
        bound = f" and at most {most:g}" if most else ""
        raise InputError(f"{name} must be a finite number above 0{bound}; got {value!r}")


def require_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}; got {value!r}")


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
