"""Tries a user's metric on made-up examples, to see that it works and which way is better."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fedrobust._util.errors import first_line
from fedrobust.data.labels import CLASSIFICATION, MULTILABEL, PADDING, REGRESSION, SEQUENCE
from fedrobust.errors import InputError
from fedrobust.metrics.base import Metric
from fedrobust.metrics.tally import rows_of
from fedrobust.models.tasks import TASKS

DRAWS = 3
TOKENS = 5
FEWEST_EXAMPLES = 7
MOST_NUMBERS = 1 << 21


def try_metric(metric: Metric, task_kind: str, shapes: Sequence[tuple[int, ...]]) -> bool | None:
    """Return whether higher is better, or None if that does not show.

    The metric need suit only one of the `shapes` of an example's output.
    """
    directions, failures = set(), []
    for shape in shapes:
        try:
            found = {_direction(metric, task_kind, shape, seed) for seed in range(DRAWS)}
        except Exception as error:
            failures.append(error)
        else:
            directions.add(found.pop() if len(found) == 1 else None)
    if not directions:
        if isinstance(failures[0], InputError):
            raise failures[0]
        reason = f"{type(failures[0]).__name__}: {first_line(failures[0])}"
        sizes = ", ".join(map(str, ("examples", *shapes[0])))
        raise InputError(f"metric {metric.name} fails on outputs of shape ({sizes}): {reason}")
    directions.discard(None)
    return directions.pop() if len(directions) == 1 else None


def possible_shapes(task_kind: str, width: int) -> list[tuple[int, ...]]:
    """The shapes that one example's output may have."""
    if task_kind == SEQUENCE:
        return [(TOKENS, width)]
    if task_kind == CLASSIFICATION and width <= 2:
        return [(2,), (), (1,)]
    return [(), (1,)] if task_kind == REGRESSION and width <= 1 else [(width,)]


def _direction(metric: Metric, task_kind: str, shape: tuple[int, ...], seed: int) -> bool | None:
    """Compare good outputs with the same outputs dealt to other examples.

    What depends on the outputs alone, or on the targets alone, then shows no direction.
    """
    generator = torch.Generator().manual_seed(seed)
    outputs, targets = _good_examples(task_kind, shape, generator)
    shuffled = outputs[torch.randperm(len(outputs), generator=generator)]
    task, sizes = TASKS[task_kind](), np.array([len(targets)])
    good, bad = (
        float(metric.values(rows_of(metric, it, targets.clone(), task).numpy(), sizes)[0])
        for it in (outputs, shuffled)
    )
    if math.isnan(good) or math.isnan(bad) or math.isclose(good, bad, rel_tol=1e-4, abs_tol=1e-5):
        return None
    return good > bad


def _good_examples(
    task_kind: str, shape: tuple[int, ...], generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Return outputs that are right, but not sure, and their targets. Every class may occur."""
    width = math.prod(shape[-1:])
    examples = max(min(2 * width + 41, MOST_NUMBERS // math.prod(shape)), FEWEST_EXAMPLES)
    noise, chance = torch.rand(2, examples, *shape, generator=generator)
    if task_kind == REGRESSION:  # positive, as relative and logarithmic errors need
        return 1 + 9 * chance + noise / 4, 1 + 9 * chance
    if task_kind == MULTILABEL or width == 1:
        positive = chance < 0.5
        targets = positive if task_kind == MULTILABEL else positive.flatten().long()
        return torch.where(positive, 3 + noise, -3 - noise), targets
    targets = torch.randperm(noise[..., 0].numel(), generator=generator).view(noise.shape[:-1])
    targets %= width
    outputs = noise.scatter_add(-1, targets[..., None], noise[..., :1] + 4 + math.log(width))
    if task_kind == SEQUENCE:
        targets[0, -1] = PADDING
    return outputs, targets
