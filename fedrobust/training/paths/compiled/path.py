"""The dealt step, traced, compiled by Inductor and captured as one CUDA graph."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
import torch.utils.deterministic
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx

from fedrobust.models.constants import constants
from fedrobust.training.local_step import Tensors
from fedrobust.training.paths.agreement import check_against_loop
from fedrobust.training.paths.base import Workload
from fedrobust.training.paths.compiled.convolution import Convolutions
from fedrobust.training.paths.compiled.dealt import DealtPath
from fedrobust.training.paths.cuda_graphs import replayable, require_bf16_tensor_cores

CHECKED_USERS = 3


class CompiledPath(DealtPath):
    """All that can be refused is refused before the compiler starts."""

    name = "compiled batched step"
    has_checked_its_logic = True

    def __init__(self, workload: Workload) -> None:
        require_bf16_tensor_cores(workload.examples.device)
        in_float32 = replace(workload, precision="float32", largest_cohort=CHECKED_USERS)
        check_against_loop(DealtPath(in_float32), in_float32)

        convolutions = Convolutions()
        super().__init__(workload, {torch.conv2d: convolutions})
        self.precision = "float32" if workload.precision == "float32" else "bf16"
        for constant in constants(self.module).values():
            # A trace refuses the subclass. These are our own copies, and still share their storage.
            constant.__class__ = nn.Parameter  # type: ignore[assignment]
        convolutions.forget()  # those of the examination, which were in float32
        self._run()  # makes dropout's tables, which a trace must find on the device
        convolutions.check(self.device)
        self._function = _compiled(make_fx(self._pure_step)(*self._arguments()))
        self._run()  # compiles, before anything that is captured
        self._replay = replayable(self._run, self.device)


def _compiled(trace: Callable[..., Tensors]) -> Callable[..., Tensors]:
    function = torch.compile(trace, fullgraph=True, dynamic=False, options={"deterministic": True})

    def run(*arguments: Tensor) -> Tensors:
        with torch.no_grad(), _deterministic():
            return function(*arguments)

    return run


@contextmanager
def _deterministic() -> Iterator[None]:
    """Keep Inductor from using atomics, and from choosing the order of a sum by a timing."""
    settings: Any = torch.utils.deterministic
    usual = torch.get_deterministic_debug_mode(), settings.fill_uninitialized_memory
    torch.set_deterministic_debug_mode("error")
    settings.fill_uninitialized_memory = False  # or each launch's result would be written twice
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(usual[0])
        settings.fill_uninitialized_memory = usual[1]
