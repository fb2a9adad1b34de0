"""What a compiled function does, whatever its comments, docstrings and layout."""

import bisect
import dis
from collections import defaultdict
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType
from typing import Any

_LAYOUT = ("NOP", "EXTENDED_ARG")
_ABOUT_A_CLASS = ("__doc__", "__firstlineno__")
_CONSTRUCTORS = ("__init__", "__post_init__")
_MUTATORS = {
    "add", "append", "appendleft", "clear", "extend", "insert", "pop", "popleft", "remove",
    "setdefault", "update", "add_", "copy_",
}  # fmt: skip
_LOADS_OF_GLOBALS = ("LOAD_GLOBAL", "LOAD_NAME")
_LOADS_OF_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")


@dataclass
class Reading:
    """A function's steps and the names in them, with those of the functions inside it.

    `imports` holds each module's name with its leading dots. `changed` holds the variables, and
    after a dot the attributes, that the function assigns or changes in place.
    """

    steps: list[Any] = field(default_factory=list)
    names: set[str] = field(default_factory=set)
    globals: set[str] = field(default_factory=set)
    imports: set[str] = field(default_factory=set)
    changed: set[str] = field(default_factory=set)


@lru_cache(maxsize=1024)
def read_code(code: CodeType) -> Reading:
    bytecode = dis.Bytecode(code)
    kept = _meaningful(list(bytecode))
    offsets = [step.offset for step in kept]
    reading = Reading(names=set(code.co_names), changed=_changed(code, kept))
    reading.steps.append(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
    for index, step in enumerate(kept):
        argument = step.argval
        if isinstance(argument, CodeType):
            inner = read_code(argument)
            reading.names |= inner.names
            reading.globals |= inner.globals
            reading.imports |= inner.imports
            reading.changed |= inner.changed
            argument = inner.steps
        elif step.opcode in dis.hasjrel:
            argument = bisect.bisect_left(offsets, argument)
        elif isinstance(argument, frozenset):
            argument = sorted(map(repr, argument))
        elif step.opname in _LOADS_OF_GLOBALS:
            reading.globals.add(argument)
        elif step.opname == "IMPORT_NAME":
            level = kept[index - 2].argval
            reading.imports.add("." * level + argument)
        elif step.opname == "KW_NAMES":  # which Python 3.11 leaves as a position
            argument = code.co_consts[step.arg or 0]
        if isinstance(argument, str):  # it may be for getattr
            reading.names.add(argument)
        reading.steps.append((step.opname, argument))
    for entry in bytecode.exception_entries:  # type: ignore[attr-defined]
        places = entry.start, entry.end, entry.target
        reading.steps.append([bisect.bisect_left(offsets, place) for place in places])
    return reading


def _meaningful(steps: list[dis.Instruction]) -> list[dis.Instruction]:
    kept: list[dis.Instruction] = []
    for step in steps:
        if step.opname == "STORE_NAME" and step.argval in _ABOUT_A_CLASS:
            kept.pop()
        elif step.opname not in _LAYOUT:
            kept.append(step)
    return kept


def _changed(code: CodeType, steps: list[dis.Instruction]) -> set[str]:
    changed: set[str] = set()
    # All the steps of `log.rows[0] = 1` or `log.rows.append(1)` start at one place in the source.
    loaded: dict[object, list[str]] = defaultdict(list)
    for step in steps:
        chain = loaded[step.positions and (step.positions.lineno, step.positions.col_offset)]
        is_attribute = step.opname in _LOADS_OF_ATTRIBUTES
        if step.opname == "STORE_SUBSCR" or (is_attribute and step.argval in _MUTATORS):
            changed.update(chain[-1:])
        elif is_attribute:
            chain.append(f".{step.argval}")
        elif step.opname in (*_LOADS_OF_GLOBALS, "LOAD_DEREF"):
            chain.append(step.argval)
        elif step.opname == "STORE_ATTR" and (chain or code.co_name not in _CONSTRUCTORS):
            changed.add(f".{step.argval}")
        elif step.opname == "STORE_GLOBAL" or (
            step.opname == "STORE_DEREF" and step.argval in code.co_freevars
        ):
            changed.add(step.argval)
    return changed
