"""A node's answer to a round: users train, their changes are transformed, and those are summed."""

from typing import NamedTuple

import torch

from fedrobust._util.arrays import Arrays, ModelState
from fedrobust._util.errors import wrap_user_errors
from fedrobust._util.randomness import Purpose
from fedrobust._util.seeding import seeded_globals
from fedrobust.algorithms.base import LocalAlgorithm
from fedrobust.training.local_users import Assignment, KeptStates, LocalUsers, on_device
from fedrobust.training.requests import CohortUpdate, UpdateTransform, Weights
from fedrobust.training.trainer import Trainer


class AlgorithmInputs(NamedTuple):
    algorithm: LocalAlgorithm
    kept: KeptStates
    means: Arrays


def _as_rows(trainer: Trainer, update: CohortUpdate) -> CohortUpdate:
    change = ModelState._make(torch.as_tensor(it, device=trainer.device) for it in update.change)
    return CohortUpdate(change, torch.as_tensor(update.failed, device=trainer.device))


def train_cohort(
    trainer: Trainer,
    assignment: Assignment,
    weights: Weights,
    transform: UpdateTransform,
    local: AlgorithmInputs | None = None,
) -> tuple[CohortUpdate, KeptStates]:
    """Also return what each user keeps, if there is a local algorithm."""
    if transform.is_idle and not local:
        return _plain(trainer, assignment, weights), []
    updates, kept = [], []
    for members, part in assignment.parts(trainer.device):
        # An upload waits for a GPU, so these come before it has work.
        scales, shares = (
            None if it is None else torch.from_numpy(it[members]).to(trainer.device)
            for it in (transform.scales, weights)
        )
        if local:
            rows, theirs = _with_algorithm(trainer, part, local._replace(kept=local.kept[members]))
            kept += theirs
        else:
            rows = _as_rows(trainer, _plain(trainer, part, None))
        updates.append(_transformed(trainer, rows, transform, scales, shares))
    return CohortUpdate.joined(updates, summed=weights is not None), kept


def _plain(trainer: Trainer, assignment: Assignment, weights: Weights) -> CohortUpdate:
    model, users, example_range, work, step, shared = assignment
    return trainer.train(model, users, example_range, weights, work, step, shared)


def _with_algorithm(
    trainer: Trainer, assignment: Assignment, local: AlgorithmInputs
) -> tuple[CohortUpdate, KeptStates]:
    users = LocalUsers(trainer, assignment, local.algorithm, local.kept)
    users.mean = on_device(trainer.device, local.means)
    work, culprit = assignment.work, f"{type(local.algorithm).__name__}.update"
    # By the first of these users too, so that no two parts of a cohort draw the same numbers.
    seeded = seeded_globals(work.seed, work.round, Purpose.LOCAL_TRAINING, int(assignment.users[0]))
    with seeded, wrap_user_errors(culprit, work.round):
        change = users.offsets(local.algorithm.update(users))
    failed = users.failed | ~(change.parameters.sum(dim=1) + change.buffers.sum(dim=1)).isfinite()
    for rows in change:
        rows.masked_fill_(failed[:, None], 0)
    return CohortUpdate(change, failed), users.kept()


def _transformed(
    trainer: Trainer,
    rows: CohortUpdate,
    transform: UpdateTransform,
    scales: torch.Tensor | None,
    shares: torch.Tensor | None,
) -> CohortUpdate:
    """`scales` and `shares` are these users' part of the transform's scales and of the weights."""
    parameters, buffers = rows.change
    scales = buffers.new_ones(len(buffers)) if scales is None else scales.to(buffers)
    factors, norms = scales, None
    if transform.clip or transform.wants_norms:
        # In float64 for clipping, since a guarantee of privacy rests on it.
        dtype = torch.float64 if transform.clip else torch.float32
        norms = scales.abs() * torch.linalg.vector_norm(parameters, dim=1, dtype=dtype)
        if transform.clip:
            factors = scales * (transform.clip / norms).clamp(max=1)
            norms = norms.clamp(max=transform.clip)
    if shares is None:
        change = parameters.mul_(factors.float()[:, None]), buffers.mul_(factors[:, None])
    else:
        shares = shares.to(scales)
        change = (shares * factors).float() @ parameters, (shares * factors) @ buffers
    hand = trainer.handed_over
    told = hand(norms) if transform.wants_norms and norms is not None else None
    return CohortUpdate(ModelState._make(map(hand, change)), hand(rows.failed), told)
