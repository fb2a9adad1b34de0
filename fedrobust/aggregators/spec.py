"""Aggregators as text: `name`, `name:key=value,key=value` or `file.py:ClassName:key=value`."""

import ast
import inspect
import re
import runpy
from pathlib import Path

from fedrobust.aggregators.base import Aggregator
from fedrobust.aggregators.fedavg import FedAvg
from fedrobust.aggregators.minmax import MinMax
from fedrobust.aggregators.superquantile import Superquantile
from fedrobust.errors import InputError

BUILT_IN: dict[str, type[Aggregator]] = {
    "fedavg": FedAvg,
    "superquantile": Superquantile,
    "minmax": MinMax,
}
_IN_FILE = re.compile(r"(?P<file>.+?\.py):(?P<name>\w+):?(?P<arguments>.*)")


def parse_spec(spec: str) -> Aggregator:
    """Build a fresh aggregator from its text."""
    if in_file := _IN_FILE.fullmatch(spec):
        rule = _class_in_file(Path(in_file["file"]).expanduser(), in_file["name"])
        arguments = in_file["arguments"]
    else:
        name, _, arguments = spec.partition(":")
        if name.lower() not in BUILT_IN:
            raise InputError(
                f"unknown strategy {name!r}; choose from {', '.join(BUILT_IN)}, "
                "or give path/to/file.py:ClassName"
            )
        rule = BUILT_IN[name.lower()]
    signature = inspect.signature(rule)
    pairs = (pair.partition("=") for pair in arguments.split(",") if pair)
    keywords = {key.strip(): _value(text.strip()) for key, _, text in pairs}
    try:
        signature.bind(**keywords)
    except TypeError as error:
        accepted = ", ".join(signature.parameters) or "none"
        raise InputError(f"strategy {spec!r}: {error}; its parameters are: {accepted}") from error
    return rule(**keywords)


def describe(aggregator: Aggregator) -> str:
    """Return the full spec of a built-in rule, and the class name of any other."""
    for name, rule in BUILT_IN.items():
        if type(aggregator) is rule:
            keys = inspect.signature(rule).parameters
            return f"{name}:" + ",".join(f"{key}={getattr(aggregator, key)}" for key in keys)
    return type(aggregator).__name__


def _value(text: str) -> object:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def _class_in_file(path: Path, name: str) -> type[Aggregator]:
    if not path.is_file():
        raise InputError(f"no such file: {path}")
    rule = runpy.run_path(str(path)).get(name)
    if not (isinstance(rule, type) and issubclass(rule, Aggregator)) or inspect.isabstract(rule):
        raise InputError(f"{path} has no fedrobust.Aggregator named {name} with a weights method")
    return rule
