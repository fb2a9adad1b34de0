"""From a stream of outputs to each user's loss and metrics."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedrobust._util.indices import Indices
from fedrobust.data.labels import PADDING
from fedrobust.metrics.base import Metric
from fedrobust.metrics.tally import Tally
from fedrobust.models.matching import Match
from fedrobust.models.tasks import overrides, task_for
from fedrobust.training.examples import Examples
from fedrobust.training.requests import Scores


@torch.no_grad()
def score_outputs(
    chunks: Iterable[Tensor],
    rows: Tensor,
    sizes: Indices,
    examples: Examples,
    model: Match,
    metrics: Sequence[Metric],
) -> Scores:
    """`chunks` are the outputs for `rows`, of which each user has `sizes` consecutive ones."""
    loss, targets = model.loss, examples.targets(rows)
    task = task_for(examples.task, loss.task)
    tally, labels = Tally(metrics, task, sizes), examples.labels[rows]
    for label in loss.ignored:
        labels = labels.masked_fill(labels == label, PADDING)

    def tallied() -> Iterator[tuple[slice, Tensor]]:
        for place, outputs in with_slices(chunks):
            if metrics and examples.is_regression:
                amounts = outputs.reshape(labels[place].shape).double()
                tally.add(amounts * examples.unit + examples.origin, labels[place])
            elif metrics:
                tally.add(model.logits(outputs), labels[place])
            yield place, outputs

    if loss.is_default:
        totals = torch.zeros(2, len(rows), device=rows.device)
        for place, outputs in tallied():
            inputs = examples.inputs(rows[place]) if overrides(task, "loss") else None
            totals[0, place], totals[1, place] = loss.sums(outputs, targets[place], inputs)
        sums, counts = totals.cpu().numpy().astype(np.float64)
        losses = user_sums(sums, sizes) / user_sums(counts, sizes)
    else:  # a user's own loss need not be a mean over examples
        by_user = _by_user((outputs for _, outputs in tallied()), sizes)
        pairs = zip(by_user, targets.split(sizes.tolist()), strict=True)
        losses = torch.stack([loss.of_batch(*pair) for pair in pairs]).double().cpu().numpy()
    return Scores(losses, tally.finish() if metrics else {})


def with_slices(chunks: Iterable[Tensor]) -> Iterator[tuple[slice, Tensor]]:
    """Yield consecutive chunks, each with its place in the whole."""
    start = 0
    for chunk in chunks:
        yield slice(start, start + len(chunk)), chunk
        start += len(chunk)


def user_sums(values: NDArray[Any], sizes: Indices) -> NDArray[Any]:
    return np.add.reduceat(values, sizes.cumsum() - sizes)


def _by_user(chunks: Iterator[Tensor], sizes: Indices) -> Iterator[Tensor]:
    """Cut the chunks anew, holding no more than one user's."""
    rest = torch.empty(0)
    for size in sizes.tolist():
        parts = [rest] if len(rest) else []
        while sum(map(len, parts)) < size:
            parts.append(next(chunks).clone())
        held = torch.cat(parts) if len(parts) > 1 else parts[0]
        yield held[:size]
        rest = held[size:]
