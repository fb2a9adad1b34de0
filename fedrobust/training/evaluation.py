"""What a node can tell about a model, on the examples of the users that it holds."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fedrobust._util.arrays import ModelState
from fedrobust._util.indices import Indices
from fedrobust.data.labels import CLASSIFICATION, REGRESSION, SEQUENCE
from fedrobust.data.split import ExampleRange
from fedrobust.errors import InputError
from fedrobust.metrics.base import Metric
from fedrobust.metrics.catalog import built_in
from fedrobust.models.loss import Loss
from fedrobust.models.matching import Match
from fedrobust.models.tasks import TASKS
from fedrobust.objectives.renyi import Renyi, joint_counts
from fedrobust.training.cudnn import repeatable_cudnn
from fedrobust.training.paths.loop import LoopPath
from fedrobust.training.requests import LocalWork, Scores
from fedrobust.training.scoring import score_outputs, with_slices
from fedrobust.training.trainer import Trainer

OUTPUTS_PER_PASS = 1 << 20


def score(
    trainer: Trainer,
    state: ModelState,
    users: Indices,
    example_range: ExampleRange,
    metrics: Sequence[str] = (),
) -> Scores:
    """`metrics` are the names of the set-up's, or the texts of built-in ones."""
    examples, path, parts = trainer.examples, trainer.now.scoring, []
    model, wanted = replace(trainer.setup.model, loss=path.loss), _metrics_for(trainer, metrics)
    for positions, sizes in trainer.hosted.pieces(users, example_range):
        rows = torch.from_numpy(positions).to(examples.device)
        with repeatable_cudnn(path.precision):
            chunks = path.logits(state, rows)
            if path.loss.is_default or not (isinstance(path, LoopPath) and path.is_irregular):
                parts.append(score_outputs(chunks, rows, sizes, examples, model, wanted))
                continue
            # This loss may read what the model's pass over a user has left.
            plain = replace(model, loss=replace(path.loss, function=_no_loss))
            scores = score_outputs(chunks, rows, sizes, examples, plain, wanted)
            losses = path.user_losses(state, rows.split(sizes.tolist()))
            parts.append(scores._replace(losses=losses.double().cpu().numpy()))
    return Scores.joined(parts)


def objective_values(
    trainer: Trainer,
    state: ModelState,
    users: Indices,
    example_range: ExampleRange,
    work: LocalWork,
) -> NDArray[np.float64]:
    """Return each user's mean of the local objective, such as their loss under attack."""
    loop = trainer.now.with_objective
    assert loop
    schedule = trainer.schedule(users, example_range, work._replace(epochs=1))
    with repeatable_cudnn():
        return loop.objective_values(state, schedule)


def counts_by_group(
    trainer: Trainer, state: ModelState, users: Indices, example_range: ExampleRange
) -> NDArray[Any]:
    """Sum these users' predicted probabilities by class and sensitive group."""
    loop, groups = trainer.now.with_objective, trainer.examples.groups
    if not (loop and isinstance(loop.objective, Renyi)) or groups is None:
        raise InputError("counts need the Rényi objective, and a sensitive attribute")
    total: Any = 0
    for positions, _ in trainer.hosted.pieces(users, example_range):
        rows = torch.from_numpy(positions).to(groups.device)
        for chunk, outputs in with_slices(trainer.now.scoring.logits(state, rows)):
            theirs = groups[rows[chunk]]
            probabilities = loop.objective.probabilities(outputs).double()
            total += joint_counts(probabilities, theirs, trainer.federation.group_count)
    return total.cpu().numpy()


def score_constant(
    trainer: Trainer,
    answer: NDArray[np.float64],
    users: Indices,
    example_range: ExampleRange,
    metrics: Sequence[str],
) -> Scores:
    """Score these logits or amounts for every example, as the built-in task would."""
    examples, task, parts = trainer.examples, trainer.federation.task, []
    outputs = torch.tensor(answer, device=examples.device)
    its_shape = trainer.setup.model.output_shape
    if task == REGRESSION:
        outputs = (outputs - examples.origin) / examples.unit
    elif task == CLASSIFICATION and its_shape in ((), (1,)):  # for a user's metric
        outputs = outputs[:2].diff().view(its_shape).float()
    else:
        outputs = outputs.float()
    length = examples.labels.shape[1:] if task == SEQUENCE else ()
    outputs = outputs.expand(1, *length, *outputs.shape)
    model = Match(trainer.module, Loss(ignored=trainer.loss.ignored, task=TASKS[task]()))
    wanted = _metrics_for(trainer, metrics)
    for positions, sizes in trainer.hosted.pieces(users, example_range):
        rows = torch.from_numpy(positions).to(examples.device)
        passes = rows.split(1 + OUTPUTS_PER_PASS // outputs.numel())
        chunks = (outputs.expand(len(it), *outputs.shape[1:]).contiguous() for it in passes)
        parts.append(score_outputs(chunks, rows, sizes, examples, model, wanted))
    return Scores.joined(parts)


def _metrics_for(trainer: Trainer, texts: Sequence[str]) -> list[Metric]:
    own = {metric.name: metric for metric in trainer.setup.metrics}
    return [own.get(text) or built_in(text) for text in texts]


def _no_loss(outputs: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
    return outputs.new_zeros(())
