"""Made-up outputs and targets of each task, and their metrics by user."""

import math
from itertools import pairwise

import numpy as np
import torch

from fedrobust.metrics.tally import Tally
from fedrobust.models.tasks import TASKS

SHAPES = {
    "classification": [(), (1,), (2,), (3,), (5,)],
    "multilabel": [(1,), (3,)],
    "sequence": [(1, 3), (3, 2), (4, 5)],
    "regression": [(), (1,), (3,)],
}


def examples(kind, shape, rows, seed):
    """Few different outputs, so that there are ties, and some targets to ignore."""
    rng = np.random.default_rng(seed)
    outputs = rng.integers(-2, 3, (rows, *shape)).astype(np.float32)
    if kind == "regression":
        return outputs, rng.choice([-100, 0.25, 3], outputs.shape).astype(np.float32)
    if kind == "multilabel":
        return outputs, rng.random(outputs.shape) < 0.4
    targets = rng.integers(0, max((2, *shape[-1:])), (rows, *shape[:-1]))
    return outputs, np.where(rng.random(targets.shape) < 0.25, -100, targets)


def tallied(metrics, kind, outputs, targets, sizes, cuts=()):
    tally = Tally(metrics, TASKS[kind](), np.array(sizes))
    for start, end in pairwise([0, *sorted(cuts), len(targets)]):
        chunk, theirs = torch.tensor(outputs[start:end]), torch.tensor(targets[start:end])
        tally.add(chunk, theirs)
        chunk.fill_(math.nan), theirs.zero_()
    return tally.finish()
