"""Repeatability for strategies, rules and apps that draw from the global generators."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import numpy as np

from fedrobust._util.randomness import Purpose


@contextmanager
def seeded_globals(seed: int, *stream: int) -> Iterator[None]:
    """Seed Python's, NumPy's and PyTorch's generators for the length of the block."""
    (number,) = np.random.SeedSequence([Purpose.GLOBAL_GENERATORS, *stream, seed]).generate_state(1)
    python, numpy = random.getstate(), np.random.get_state()  # noqa: NPY002
    with _seeded_torch(int(number)) if "torch" in sys.modules else nullcontext():
        random.seed(int(number))
        np.random.seed(number)  # noqa: NPY002
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)  # noqa: NPY002


@contextmanager
def _seeded_torch(number: int) -> Iterator[None]:
    import torch

    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(number)
        if torch.cuda.is_available():
            torch.cuda.manual_seed_all(number)
        yield
