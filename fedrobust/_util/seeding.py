"""Repeatability for strategies, rules and apps that draw from the global generators."""

import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from fedrobust._util.randomness import Purpose


@contextmanager
def seeded_globals(seed: int, *stream: int) -> Iterator[None]:
    """Seed Python's, NumPy's and PyTorch's generators for the length of the block."""
    (number,) = np.random.SeedSequence([Purpose.GLOBAL_GENERATORS, *stream, seed]).generate_state(1)
    with ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        random.seed(int(number))
        np.random.seed(number)  # noqa: NPY002
        if torch := sys.modules.get("torch"):
            gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
            restore.enter_context(torch.random.fork_rng(gpus))
            torch.default_generator.manual_seed(int(number))
            if torch.cuda.is_available():
                torch.cuda.manual_seed_all(int(number))
        yield
