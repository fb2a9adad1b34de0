"""The dealt step, traced, compiled by Inductor and captured as one CUDA graph."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
import torch.utils.deterministic
from torch import Tensor, nn
from torch._inductor import config as inductor_config
from torch.fx.experimental.proxy_tensor import make_fx

from fedrobust.models.behaviour import perturb
from fedrobust.models.constants import constants
from fedrobust.models.copying import copied
from fedrobust.training.local_step import Tensors
from fedrobust.training.paths.agreement import check_against_loop
from fedrobust.training.paths.base import UnsupportedError, Workload
from fedrobust.training.paths.compiled.convolution import Convolutions
from fedrobust.training.paths.compiled.dealt import DealtPath
from fedrobust.training.paths.compiled.stored import with_stored_operands
from fedrobust.training.paths.cuda_graphs import replayable, require_bf16_tensor_cores

CHECKED_USERS = 3
CHECKED_STARTS = 4


class CompiledPath(DealtPath):
    """All that can be refused is refused before the compiler starts."""

    name = "compiled batched step"
    has_checked_its_logic = True

    def __init__(self, workload: Workload) -> None:
        require_bf16_tensor_cores(workload.examples.device)
        _check_logic(replace(workload, precision="float32", largest_cohort=CHECKED_USERS))

        convolutions = Convolutions()
        super().__init__(workload, {torch.conv2d: convolutions})
        self.precision = "float32" if workload.precision == "float32" else "bf16"
        for constant in constants(self.module).values():
            # A trace refuses the subclass. These are our own copies, and still share their storage.
            constant.__class__ = nn.Parameter  # type: ignore[assignment]
        convolutions.forget()  # those of the examination, which were in float32
        self._run()  # makes dropout's tables, which a trace must find on the device
        convolutions.check(self.device)
        trace = make_fx(self._pure_step)(*self._arguments())
        self._function = _compiled(with_stored_operands(trace))
        self._run()  # compiles, before anything that is captured
        self._replay = replayable(self._run, self.device)


def _check_logic(workload: Workload) -> None:
    """Hold the uncompiled step to the loop, from the model or else from a start close to it.

    Where rounding tips a ReLU on an image's plain background, it tips all of it. So a ResNet-20
    misses the loop from one start in ten or twenty. Wrong logic misses it from all.
    """
    path = DealtPath(workload)
    for attempt in range(1, CHECKED_STARTS):
        with suppress(UnsupportedError):
            return check_against_loop(path, workload)
        workload = replace(workload, module=copied(workload.module))
        perturb(workload.module, attempt / 100)
    return check_against_loop(path, workload)


def _compiled(trace: Callable[..., Tensors]) -> Callable[..., Tensors]:
    function = torch.compile(trace, fullgraph=True, dynamic=False)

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
        # An option of `torch.compile` would not do: it leaves this on for the caller's models.
        with inductor_config.patch(deterministic=True):
            yield
    finally:
        torch.set_deterministic_debug_mode(usual[0])
        settings.fill_uninitialized_memory = usual[1]
