"""The baseline in which each user trains a model of their own, and shares nothing."""

from collections.abc import Sequence

import numpy as np

from fedrobust._util.arrays import ModelState
from fedrobust.data.split import ExampleRange
from fedrobust.training.local_step import LocalStep
from fedrobust.training.requests import LocalWork
from fedrobust.training.trainer import Trainer


def train_alone(
    trainer: Trainer,
    model: ModelState,
    user: int,
    example_range: ExampleRange,
    work: LocalWork,
    steps: Sequence[LocalStep],
) -> tuple[ModelState, bool]:
    """Take a round for each step. Return the last finite model, and whether a round failed."""
    for round, step in enumerate(steps, start=1):
        change, failed = trainer.train(
            model, np.array([user]), example_range, np.ones(1), work._replace(round=round), step
        )
        if failed.any():
            return model, True
        model = ModelState.joined([model, change.on_host()], summed=True)
    return model, False
