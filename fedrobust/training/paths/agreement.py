"""The check that a path must pass before its first use."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from fedrobust._util.arrays import ModelState
from fedrobust.models.state import flatten, read_state, trainable, unflatten
from fedrobust.objectives.renyi import Renyi
from fedrobust.training.local_step import LocalStep
from fedrobust.training.paths.base import TrainingPath, UnsupportedError, Workload
from fedrobust.training.paths.batched import BatchedPath
from fedrobust.training.paths.loop import LoopPath
from fedrobust.training.schedule import shuffled_epochs

# Relative to the size of each tensor's change. Wide enough for a pooling tie or a ReLU that
# rounding tips the other way, and far below what a wrong kernel gives.
TOLERANCES = {"float32": 0.05, "tf32": 0.05, "bf16": 0.25}
# One bf16 step of a fresh ResNet is a third off float32's, whoever computes it. This is for all
# parameters together, and still refuses a step that is missing, doubled or unrelated.
ROUGH_TOLERANCE = 0.75


class _Compared(NamedTuple):
    name: str
    value: torch.Tensor
    ours: torch.Tensor
    theirs: torch.Tensor
    tolerance: float


def check_against_loop(path: TrainingPath, workload: Workload) -> None:
    """Train three users for a step or two, with full and short batches, and compare."""
    batch_size, examples = workload.batch_size, len(workload.examples.labels)
    sizes = np.minimum([batch_size, batch_size + batch_size // 2, 1], examples)
    starts = np.array([0, examples - sizes[1], examples // 2])
    keys = np.arange(3, dtype=np.uint64)
    step = LocalStep(lr=1e-3)
    schedule = shuffled_epochs(starts, sizes, keys, epochs=1, batch_size=batch_size, step=step)
    weights = np.array([0.4, 0.5, 0.1])
    state = read_state(workload.module)
    reference = LoopPath(path.reference())
    schedule = replace(schedule, shared=_shared_values(reference, state))

    def outcomes(trainer: TrainingPath) -> list[torch.Tensor]:
        with trainer.without_dropout():
            change = trainer.train(state, schedule, weights).change.on_host()
        rows = torch.from_numpy(schedule.rows[0]).to(trainer.device)
        logits = torch.cat([chunk.cpu().clone() for chunk in trainer.logits(state, rows)])
        parameters, drift = map(torch.from_numpy, change)
        return [*unflatten(parameters, trainable(workload.module).values()), drift, logits]

    found, expected = outcomes(path), outcomes(reference)
    named = {name: value.detach() for name, value in trainable(workload.module).items()}
    named["the buffers"] = torch.from_numpy(state.buffers).nan_to_num(0, 0, 0)
    named["the outputs"] = expected[-1]
    tolerance = TOLERANCES[path.precision]
    compared = [
        _Compared(name, value, ours, theirs, tolerance)
        for (name, value), ours, theirs in zip(named.items(), found, expected, strict=True)
    ]
    if isinstance(path, BatchedPath) and path.has_checked_its_logic:
        tensors = ([it.value, it.ours, it.theirs] for it in compared[:-2])
        value, ours, theirs = (flatten(it, torch.float32) for it in zip(*tensors, strict=True))
        compared[:-2] = [_Compared("the parameters", value, ours, theirs, ROUGH_TOLERANCE)]
    for it in compared:
        rounding = 1e-6 * float(it.value.norm()) + 1e-9
        if not (it.ours - it.theirs).norm() <= it.tolerance * it.theirs.norm() + rounding:
            raise UnsupportedError(f"it disagrees with the per-user loop on {it.name}")


def _shared_values(loop: LoopPath, state: ModelState) -> NDArray[np.float32] | None:
    """Stand in for the server. Without it, the Rényi objective takes a way that no round takes."""
    groups = loop.examples.groups
    if not isinstance(loop.objective, Renyi) or groups is None:
        return None
    outputs = next(loop.logits(state, loop.examples.sample(2)))
    shape = loop.objective.probabilities(outputs).shape[1], int(groups.max()) + 1
    return np.random.default_rng(0).normal(0, 0.1, shape).astype(np.float32)
