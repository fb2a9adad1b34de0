"""Repeatability for Flower's strategies and users' apps, which draw from global generators."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from fedrobust.randomness import Purpose


@contextmanager
def seeded_globals(seed: int, *stream: int) -> Iterator[None]:
    """Seed Python's, NumPy's and PyTorch's generators for the length of the block."""
    (number,) = np.random.SeedSequence([Purpose.GLOBAL_GENERATORS, *stream, seed]).generate_state(1)
    python, numpy = random.getstate(), np.random.get_state()  # noqa: NPY002
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with torch.random.fork_rng(gpus):
        random.seed(int(number))
        np.random.seed(number)  # noqa: NPY002
        torch.default_generator.manual_seed(int(number))
        if torch.cuda.is_available():
            torch.cuda.manual_seed_all(int(number))
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)  # noqa: NPY002
