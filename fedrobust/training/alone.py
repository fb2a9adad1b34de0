"""Scores users with models of their own: a local algorithm's, fine-tuned, or trained alone."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from fedrobust._util.arrays import ModelState
from fedrobust.algorithms.base import LocalAlgorithm, State
from fedrobust.training.local_users import Assignment, KeptStates, LocalUsers
from fedrobust.training.trainer import Trainer


def own_models(
    trainer: Trainer,
    assignment: Assignment,
    algorithm: LocalAlgorithm,
    kept: KeptStates,
    first_models: Callable[[Tensor, State], Tensor],
    rates: Sequence[float],
) -> Iterator[tuple[ModelState, bool]]:
    """Yield each user's model after a round at each rate, and whether one of those failed.

    A user stays with their last finite model.
    """
    for members, part in assignment.parts(trainer.device):
        users = LocalUsers(trainer, part, algorithm, kept[members])
        models = users.rows(first_models(users.model, users.state))
        for round, lr in enumerate(rates, start=part.work.round + 1):
            work, step = part.work._replace(round=round), part.step._replace(lr=lr)
            users.assignment = part._replace(work=work, step=step)
            ends = users.train(models)
            models = torch.where(users.failed[:, None], models, ends)
        yield from zip(users.states_of(models), users.failed.tolist(), strict=True)
