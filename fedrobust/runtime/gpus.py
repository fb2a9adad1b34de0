"""Which of this machine's GPUs PyTorch can really use. Asking starts CUDA, if there is a card."""

from functools import cache
from typing import NamedTuple

import torch

from fedrobust._util.errors import first_line


class Gpus(NamedTuple):
    """The first `usable` cards work. `problem` says why the next does not, if there is one."""

    usable: int
    problem: str = ""


@cache
def local_gpus() -> Gpus:
    # PyTorch also counts cards that the driver is too old for, or that its build has no code for.
    count, tried = torch.cuda.device_count(), set()
    for index in range(count):
        try:
            # One card of each kind, since a trial holds memory on it until the process ends.
            kind = torch.cuda.get_device_capability(index)
            if kind not in tried:
                torch.ones(1, device=f"cuda:{index}").add(1).item()
                tried.add(kind)
        except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
            return Gpus(index, f"PyTorch cannot use GPU {index} ({first_line(error)})")
    return Gpus(count)
