"""Text that changes when the user's own code behind an object does.

It follows what that code refers to, and stops at installed libraries. It reads compiled code, which
is what runs, and which a notebook's classes have too.
"""

import argparse
import importlib
import importlib.util
import inspect
import os
import sys
import sysconfig
from collections.abc import Iterable, Mapping
from contextlib import suppress
from enum import Enum
from functools import cache, cached_property, partial, partialmethod
from pathlib import Path, PurePath
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from fedrobust._util.bytecode import read_code
from fedrobust._util.fingerprints import fingerprint, hashed, is_tensor

DEEPEST = 60
_PLAIN = int | float | complex | str | bytes | range | slice | np.generic | Enum | None


def code_fingerprint(value: object, with_values: bool = True) -> str | None:
    """Return None if none of the user's code is behind `value`.

    Constants that the code reads count as part of it. So do the attributes of `value` that it
    reads, unless `with_values` is false.
    """
    # The first walk finds which names the code reads, and which it changes as it runs.
    walk = _Walk(value, with_values)
    walk.from_the_top()
    text = walk.from_the_top()
    return f"{hashed(text.encode())} ({sys.implementation.cache_tag})" if walk.found else None


class _Walk:
    """Describes objects. Where values do not count, one with no code behind it is empty text."""

    def __init__(self, top: object, with_values: bool) -> None:
        self._top, self._with_values = top, with_values
        self._read: set[str] = set()
        self._changed = {".training", ".state"}
        self.found = False

    def from_the_top(self) -> str:
        # Each object is kept beside its text, so that no other can take its id.
        self._seen: dict[tuple[int, bool], tuple[object, str]] = {}
        self._depth = 0
        return self._text(self._top, False)

    def _text(self, value: Any, counts: bool) -> str:
        if isinstance(value, str | PurePath) and os.path.isabs(value):  # noqa: PTH117 (faster)
            return ""  # it changes when the folder moves
        if isinstance(value, _PLAIN | PurePath | np.ndarray) or is_tensor(value):
            return fingerprint(_dense(value)) if counts else ""
        key = id(value), counts
        if key not in self._seen and self._depth < DEEPEST:
            self._seen[key] = value, ""  # for those that refer back to it
            self._depth += 1
            parts = [part for part in self._parts(value, counts) if part]
            self._depth -= 1
            self._seen[key] = value, hashed(repr(parts).encode()) if parts else ""
        return self._seen.get(key, (value, ""))[1]

    def _parts(self, value: Any, counts: bool) -> list[str]:
        if isinstance(value, FunctionType) and _is_own_function(value):
            return self._function(value)
        if isinstance(value, type) and _is_own_class(value):
            return self._class(value)
        if isinstance(value, ModuleType):
            return self._module(value, None) if _is_own_module(value) else []
        if isinstance(value, dict):
            items = value.items() if counts else value.values()
            contents = [self._text(item, counts) for item in list(items)]
        elif isinstance(value, list | tuple):
            contents = [self._text(item, counts) for item in value]
        elif isinstance(value, set | frozenset):
            contents = sorted(self._text(item, counts) for item in value)
        elif isinstance(value, partial | partialmethod):
            contents = [self._text(it, True) for it in (value.func, value.args, value.keywords)]
        elif inspect.ismethod(value):
            contents = [self._text(it, counts) for it in (value.__func__, value.__self__)]
        elif isinstance(value, type) or inspect.isroutine(value) or isinstance(value, property):
            name = getattr(value, "__name__", "") if counts else ""
            return [name, *(self._text(it, False) for it in _wrapped(value))]
        else:
            contents = []
        return contents + self._instance(value, counts)

    def _function(self, function: FunctionType) -> list[str]:
        self.found, reading = True, read_code(function.__code__)
        self._read |= reading.names
        self._changed |= reading.changed
        used = {name: it for name, it in function.__globals__.items() if name in reading.globals}
        used |= captured_variables(function)
        for name in reading.imports:
            used[f"import {name}"] = _own_import(name, function.__globals__.get("__package__"))
        parts = [
            repr(reading.steps),
            self._text((function.__defaults__, function.__kwdefaults__), False),
            self._text(_defaults(function), True),
        ]
        return parts + self._members(used, "", reading.names)

    def _class(self, kind: type) -> list[str]:
        self.found = True
        bases = [self._text(base, True) for base in kind.__bases__]
        return bases + self._members(vars(kind), ".")

    def _module(self, module: ModuleType, names: set[str] | None, above: Any = ()) -> list[str]:
        """Describe the members with these names, or else all of them."""
        members = {k: it for k, it in vars(module).items() if names is None or k in names}
        return self._members(members, "", names, (*above, module))

    def _instance(self, value: Any, counts: bool) -> list[str]:
        is_own = _is_own_class(type(value))
        is_namespace = isinstance(value, SimpleNamespace | argparse.Namespace)
        is_rule = hasattr(type(value), "weights") or hasattr(type(value), "aggregate_train")
        if not (is_own or is_namespace or is_rule or callable(value)):
            return []
        parts = [self._text(type(value), is_own or counts)]
        if counts and isinstance(value, np.ufunc):
            parts.append(value.__name__)
        if is_own:
            counts = self._with_values or value is not self._top
        attributes = dict(getattr(value, "__dict__", {}))
        for name in getattr(type(value), "__slots__", ()):
            attributes[name] = getattr(value, name, None)
        # A library's other attributes come and go with its releases.
        wanted = self._read if is_own or is_namespace else getattr(value, "__constants__", ())
        for name, item in sorted(attributes.items()):
            item_counts = counts and name in wanted and f".{name}" not in self._changed
            if text := self._text(item, item_counts):
                parts.append(f"{name}={text}")
        return parts

    def _members(
        self,
        members: Mapping[str, Any],
        prefix: str,
        names: set[str] | None = None,
        above: tuple[ModuleType, ...] = (),
    ) -> list[str]:
        parts = []
        for name, member in sorted(members.items()):
            if name.startswith("__") and name.endswith("__") and not callable(member):
                continue
            if names is not None and isinstance(member, ModuleType):
                wanted = _is_own_module(member) and member not in above
                text = "".join(self._module(member, names, above)) if wanted else ""
            else:
                changes = {prefix + name, f".{name}" if above else ""} & self._changed
                text = self._text(member, not changes)
            if text:
                parts.append(f"{name}={text}")
        return parts


def _dense(value: Any) -> Any:
    """Give a sparse tensor as its positions and values."""
    if not is_tensor(value) or value.layout == sys.modules["torch"].strided:
        return value
    entries = value.detach().to_sparse().coalesce()
    return entries.indices(), entries.values()


def _defaults(function: FunctionType) -> list[Any]:
    """Leave out lists and dicts, which may serve as the function's memory."""
    defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
    return [value for value in defaults if not isinstance(value, list | dict | set)]


def captured_variables(function: FunctionType) -> dict[str, Any]:
    captured = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # a variable that has no value yet
            captured[name] = cell.cell_contents
    return captured


def _wrapped(value: Any) -> Iterable[Any]:
    """Return what a library's decorator or class may hold of the user's code."""
    if isinstance(value, type):
        return value.__bases__
    if isinstance(value, property):
        return value.fget, value.fset
    if isinstance(value, cached_property):
        return [value.func]
    if hasattr(value, "__wrapped__"):
        return [value.__wrapped__]
    return captured_variables(value).values() if isinstance(value, FunctionType) else ()


def _own_import(name: str, package: str | None) -> ModuleType | None:
    """Make an import that a function makes when it runs, if it is of the user's own file."""
    with suppress(Exception):  # the function will report it, if it gets there
        name = importlib.util.resolve_name(name, package)
        spec = importlib.util.find_spec(name.partition(".")[0])
        if spec and _is_own_file(spec.origin or next(iter(spec.submodule_search_locations or ()))):
            return importlib.import_module(name)
    return None


def _is_own_function(function: FunctionType) -> bool:
    return _is_own_file(function.__globals__.get("__file__") or function.__code__.co_filename)


def _is_own_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    if module is not None and getattr(module, kind.__name__, None) is kind:
        return _is_own_module(module)
    # It was made by a function, by `exec`, or by a file that was run and not imported.
    if kind.__module__ == "builtins":  # as `exec` leaves it, and as some of Python's own types are
        return "__module__" in vars(kind)
    if any(isinstance(it, FunctionType) and _is_own_function(it) for it in vars(kind).values()):
        return True
    return _is_own_module(module) if module else kind.__module__.split(".")[0] not in sys.modules


def _is_own_module(module: ModuleType) -> bool:
    facts = vars(module)
    if file := facts.get("__file__") or next(iter(facts.get("__path__") or ()), None):
        return _is_own_file(file)
    return module.__name__ == "__main__"


@cache
def _is_own_file(file: str) -> bool:
    if file in ("built-in", "frozen") or file.startswith("<frozen"):
        return False
    path = Path(file).resolve()
    folders = Path(sysconfig.get_path("stdlib")).resolve(), Path(__file__).resolve().parents[1]
    installed = {"site-packages", "dist-packages"} & set(path.parts)
    return not (installed or any(map(path.is_relative_to, folders)))
