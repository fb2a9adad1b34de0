"""Copies of a module that behave as the original does.

`copy.deepcopy` drops the hooks on tensors, and leaves a lambda that uses the module pointing at the
original. A copy would then train otherwise than the module that the user wrote.
"""

import copy
import copyreg
import inspect
import io
import logging
import site
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import suppress
from enum import Enum
from functools import partial
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from fedrobust._util.code_fingerprints import captured_variables
from fedrobust._util.errors import first_line
from fedrobust.errors import InputError

_Companion = TypeVar("_Companion")
_LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
# Where PyTorch keeps a tensor's hooks, and the method that adds one.
_HOOKS = {
    "_backward_hooks": "register_hook",
    "_post_accumulate_grad_hooks": "register_post_accumulate_grad_hook",
}
Hooks = list[tuple[str, Callable[..., Any]]]


def copied(module: nn.Module) -> nn.Module:
    return copied_with(module, None)[0]


def copied_with(module: nn.Module, companion: _Companion) -> tuple[nn.Module, _Companion]:
    """Copy a module, and a companion such as a loss, whose uses of the module move to the copy."""
    try:
        return _Copier(module).copy(companion)
    except (RuntimeError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"the model cannot be copied: {first_line(error)}") from error


def uses(companion: object, module: nn.Module) -> bool:
    """Whether an object, or a function's variables, lead to any part of the module."""
    return _Copier(module).leads_to_module(companion)


def hooks_of(tensor: torch.Tensor) -> Hooks:
    return [
        (method, hook)
        for place, method in _HOOKS.items()
        for hook in (getattr(tensor, place) or {}).values()
    ]


def add_hooks(tensor: torch.Tensor, hooks: Hooks) -> None:
    for method, hook in hooks:
        getattr(tensor, method)(hook)


def _saved_script(module: torch.jit.ScriptModule) -> tuple[Any, ...]:
    saved = io.BytesIO()
    torch.jit.save(module, saved)
    saved.seek(0)
    return torch.jit.load, (saved,)


# Ray copies a model to its workers by pickling, which TorchScript does not support by itself.
copyreg.pickle(torch.jit._script.RecursiveScriptModule, _saved_script)
copyreg.pickle(torch.jit._trace.TopLevelTracedModule, _saved_script)


class _Copier:
    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._parts = {id(it): it for it in reachable(module, _contents) if _is_mutable(it)}
        self._memo: dict[int, Any] = {}

    def leads_to_module(self, value: object) -> bool:
        return any(id(it) in self._parts for it in reachable(value, _references))

    def copy(self, companion: _Companion) -> tuple[nn.Module, _Companion]:
        tensors = [it for it in self._parts.values() if torch.is_tensor(it)]
        functions = [
            it
            for it in reachable([self._module, companion], _references)
            if isinstance(it, FunctionType) and self.leads_to_module(it)
        ]
        # `deepcopy` takes what it finds in the memo, so these are placed first and filled last.
        for function in functions:
            self._memo[id(function)] = self._empty_twin(function)
        for tensor in tensors:
            if not tensor.is_leaf:  # such as the weight that pruning computes for each pass
                self._memo[id(tensor)] = tensor.detach().clone()
            elif isinstance(tensor, nn.UninitializedBuffer):  # a lazy layer's, not yet copyable
                self._memo[id(tensor)] = nn.UninitializedBuffer()
        module = copy.deepcopy(self._module, self._memo)
        # TorchScript clones parameters, so that gradients would reach the original or nothing.
        for ours, theirs in zip(module.parameters(), self._module.parameters(), strict=True):
            if not isinstance(ours, nn.Parameter):
                ours.detach_().requires_grad_(theirs.requires_grad)
        for function in functions:
            self._fill_twin(function)
        for tensor in tensors:
            if isinstance(tensor, nn.Parameter) and id(tensor) in self._memo:
                twin = self._memo[id(tensor)]
                vars(twin).update(copy.deepcopy(vars(tensor), self._memo))
                add_hooks(twin, [(method, self._moved(it)) for method, it in hooks_of(tensor)])
        return module, self._moved(companion)

    def _moved(self, value: Any) -> Any:
        return copy.deepcopy(value, self._memo) if self.leads_to_module(value) else value

    def _empty_twin(self, function: FunctionType) -> FunctionType:
        cells = tuple(
            self._memo.setdefault(id(cell), CellType()) for cell in function.__closure__ or ()
        )
        names = function.__globals__
        if self.leads_to_module(list(_globals_of(function).values())):
            names = dict(names)
        return FunctionType(function.__code__, names, function.__name__, None, cells)

    def _fill_twin(self, function: FunctionType) -> None:
        twin = self._memo[id(function)]
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # a variable that has no value yet
                self._memo[id(cell)].cell_contents = self._moved(cell.cell_contents)
        twin.__globals__.update({k: self._moved(v) for k, v in _globals_of(function).items()})
        twin.__defaults__ = self._moved(function.__defaults__)
        twin.__kwdefaults__ = self._moved(function.__kwdefaults__)


def reachable(root: object, children: Callable[[Any], list[Any]]) -> Iterator[Any]:
    seen: dict[int, Any] = {}  # holds the objects too, so that no id is used twice
    waiting = [root]
    while waiting:
        value = waiting.pop()
        if not isinstance(value, str | int | float | None) and id(value) not in seen:
            seen[id(value)] = value
            yield value
            waiting += children(value)


def _contents(value: Any) -> list[Any]:
    """What `deepcopy` would copy with the value."""
    if isinstance(value, dict):
        return list(dict.values(value))  # a lazy registry's own `values` would import it all
    if isinstance(value, list | tuple | set):
        return list(value)
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if inspect.ismethod(value):
        return [value.__self__]
    return list(getattr(value, "__dict__", {}).values()) if _is_mutable(value) else []


def _references(value: Any) -> list[Any]:
    """The same, and what functions and hooks hold on to."""
    if isinstance(value, FunctionType):
        variables = *_globals_of(value).values(), *captured_variables(value).values()
        return [value.__defaults__, value.__kwdefaults__, *variables]
    hooks = hooks_of(value) if isinstance(value, nn.Parameter) else []
    return [*_contents(value), *(hook for _, hook in hooks)]


def _is_mutable(value: object) -> bool:
    if isinstance(value, dict | list | set | np.ndarray | torch.Tensor):
        return True
    if isinstance(value, type | ModuleType | Enum | logging.Logger) or inspect.isroutine(value):
        return False
    return hasattr(value, "__dict__")


def _globals_of(function: FunctionType) -> dict[str, Any]:
    if function.__code__.co_filename.startswith(_LIBRARIES):  # which know of no user's model
        return {}
    codes = reachable(
        function.__code__, lambda code: [it for it in code.co_consts if isinstance(it, CodeType)]
    )
    names = {name for code in codes for name in code.co_names} & function.__globals__.keys()
    return {name: function.__globals__[name] for name in names}
