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
    with ExitStack() as stack:
        for part in (cudnn.conv, cudnn.rnn):
            stack.callback(setattr, part, "fp32_precision", part.fp32_precision)
        # A model that reads this older flag would raise, unless it agrees with the newer ones.
        stack.callback(setattr, cudnn, "allow_tf32", cudnn.conv.fp32_precision == "tf32")
        for name in ("deterministic", "benchmark"):
            stack.callback(setattr, cudnn, name, getattr(cudnn, name))
        cudnn.deterministic, cudnn.benchmark, cudnn.allow_tf32 = True, False, precision == "tf32"
        cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = rounding
        yield
