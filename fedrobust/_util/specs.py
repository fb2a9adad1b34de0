"""The one parser for things that are given as text, such as strategies, objectives and models.

A spec is `name`, `name:key=value,key=value`, `name(key=value)` or `path/to/file.py:Name:key=value`.
"""

import ast
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from fedrobust._util.errors import wrap_user_errors
from fedrobust._util.user_code import load_definition
from fedrobust.errors import InputError

_IN_FILE = re.compile(r"(?P<file>.+?\.py):(?P<name>\w+):?(?P<arguments>.*)")


class Spec(NamedTuple):
    """A class or function, and the values that the text gives it.

    `subject` names it in errors, and `name` is its key in the registry, if it is from there.
    """

    factory: Callable[..., Any]
    values: dict[str, Any]
    subject: str
    name: str = ""

    def build(self, *arguments: Any) -> Any:
        self.require_fit(len(arguments))
        with wrap_user_errors(self.subject):
            return self.factory(*arguments, **self.values)

    def require_fit(self, positional: int = 0) -> None:
        if missing := ", ".join(sorted(getattr(self.factory, "__abstractmethods__", ()))):
            raise InputError(f"{self.subject} has no method {missing}")
        signature = inspect.signature(self.factory)
        try:
            signature.bind(*[None] * positional, **self.values)
        except TypeError as error:
            accepted = ", ".join(list(signature.parameters)[positional:]) or "none"
            raise InputError(f"{self.subject}: {error}; its parameters are: {accepted}") from error


def parse_spec(
    kind: str, text: str, registry: Mapping[str, Callable[..., Any]], *, files: bool = False
) -> Spec:
    """Look the name up in `registry`, in any letter case. With `files`, a file may have it."""
    if not isinstance(text, str):
        raise InputError(f"the {kind} must be text, such as {next(iter(registry))!r}; got {text!r}")
    subject = f"{kind} {text!r}"
    if files and (in_file := _IN_FILE.fullmatch(text)):
        factory = load_definition(in_file["file"], in_file["name"])
        return Spec(factory, _parse_values(in_file["arguments"]), subject)
    name, _, arguments = re.sub(r"^([^:(]*)\((.*)\)$", r"\1:\2", text).partition(":")
    factories = {_normal(key): factory for key, factory in registry.items()}
    if _normal(name) not in factories:
        own = ", or give path/to/file.py:Name" if files else ""
        raise InputError(f"unknown {kind} {name!r}; choose from {', '.join(registry)}{own}")
    return Spec(factories[_normal(name)], _parse_values(arguments), subject, _normal(name))


def split_commas(text: str) -> list[str]:
    """Split at the commas that are outside brackets."""
    return re.split(r",(?![^(\[]*[)\]])", text)


def parse_key(text: str) -> str:
    return text.strip().replace("-", "_")


def parse_value(text: str) -> Any:
    """Read a Python literal, or else keep the text."""
    try:
        return ast.literal_eval(text.strip())
    except (ValueError, SyntaxError, TypeError):
        return text.strip()


def _parse_values(text: str) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, _, value in (pair.partition("=") for pair in split_commas(text) if pair.strip()):
        if parse_key(key) in values:
            raise InputError(f"{parse_key(key)} is given twice in {text!r}")
        # A label stays as it was typed: 1.10 is not 1.1.
        values[parse_key(key)] = value.strip() if parse_key(key) == "label" else parse_value(value)
    return values


def _normal(name: str) -> str:
    return parse_key(name).lower()
