"""cuDNN's settings while a path trains or scores."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch


@contextmanager
def repeatable_cudnn(precision: str = "float32") -> Iterator[None]:
    """Keep cuDNN from varying between runs, and from rounding to TF32 unless that is wanted."""
    rounding = "tf32" if precision == "tf32" else "ieee"
    cudnn: Any = torch.backends.cudnn
    wanted = [
        (cudnn, "deterministic", True),
        (cudnn, "benchmark", False),
        (cudnn.conv, "fp32_precision", rounding),
        (cudnn.rnn, "fp32_precision", rounding),
    ]
    with ExitStack() as stack:
        for owner, name, value in wanted:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield
