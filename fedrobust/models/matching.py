"""Checks a model, a loss and the data against each other, and fits together what can be."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedrobust.data.scaling import NONE, STANDARDISED, UNCENTRED, ScalingKind
from fedrobust.errors import InputError
from fedrobust.models import heads, loss_checks
from fedrobust.models.behaviour import Behaviour, examine
from fedrobust.models.checks import check_model, require_enough_outputs, require_plain_tensors
from fedrobust.models.copying import copied_with
from fedrobust.models.loss import Loss
from fedrobust.models.state import mark_as_changing


class Sample(NamedTuple):
    """A batch as the model will get it, and all the labels. No `classes` means regression."""

    inputs: Tensor
    labels: NDArray[Any]
    classes: int


@dataclass(frozen=True)
class Match:
    """A model as nodes train it.

    Attributes:
        module: The user's, perhaps behind a conversion of its outputs, with the same parameters.
        tokens: Whether the inputs are integers, for an embedding.
        threshold: Where the user's own single output tips to class 1.
        behaviour: None for a module that was not examined.
        format_1: Whether its runs were begun in that format, and so keep to the paths that it had.
    """

    module: nn.Module
    loss: Loss = field(default_factory=Loss)
    scaling: ScalingKind = field(default_factory=ScalingKind)
    tokens: bool = False
    threshold: float = 0.0
    behaviour: Behaviour | None = None
    format_1: bool = False


def match(given: Match, sample: Sample, built_in: bool = False) -> Match:
    """Raise `InputError` for whatever would train or score wrongly. This may mark the module."""
    require_plain_tensors(given.module)
    outputs = check_model(given.module, sample.inputs)
    if sample.classes:
        matched = _as_classifier(given, sample, outputs, built_in)
        counted = _counted_labels(matched.loss, sample)
        targets = torch.tensor(np.resize(counted, len(outputs)))
    else:
        require_enough_outputs(outputs, classes=0)
        matched = _as_regression(given, sample, outputs, built_in)
        targets = torch.tensor(np.resize(sample.labels, len(outputs)))
    if built_in and given.loss.is_default:
        return matched
    behaviour = examine(matched.module, matched.loss, sample.inputs, targets)
    mark_as_changing(matched.module, behaviour.changing)
    return replace(matched, behaviour=behaviour)


def _as_classifier(given: Match, sample: Sample, outputs: Tensor, built_in: bool) -> Match:
    module, width = given.module, outputs[0].numel()
    labels = np.flatnonzero(np.bincount(sample.labels)).tolist()
    trial = _after_a_pass(given, sample)
    loss = replace(given.loss, ignored=loss_checks.ignored_labels(trial, width, labels))
    counted = _counted_labels(loss, sample)
    require_enough_outputs(outputs, counted[-1] + 1)

    trained = scored = heads.LOGITS
    if not built_in:
        scored = heads.class_head(module, sample.inputs, training=False) or scored
        trained = heads.class_head(module, sample.inputs, training=True) or scored
    if not loss.is_default:
        valid = outputs.detach() if scored == trained else torch.full_like(outputs, 0.5)
        loss_checks.require_loss_runs(trial, valid, torch.full((len(outputs),), counted[0]))
        loss_checks.require_class_loss_fits(trial, trained, outputs.shape[1:], counted[-1])
        if trained == heads.PROBABILITIES != scored:
            raise InputError(
                f"the model gives probabilities in training mode and {scored} in evaluation mode, "
                "and one loss cannot take both"
            )
    threshold = 0.5 if scored == heads.PROBABILITIES else trial.threshold
    converts_training = trained == heads.PROBABILITIES and loss.is_default
    converts_scoring = scored == heads.PROBABILITIES and (loss.is_default or trained != scored)
    if converts_training or converts_scoring:
        module = heads.WithLogits(module, converts_training, converts_scoring)
    loss = replace(loss, threshold=trial.threshold)
    return replace(given, module=module, loss=loss, threshold=threshold if width == 1 else 0.0)


def _as_regression(given: Match, sample: Sample, outputs: Tensor, built_in: bool) -> Match:
    labels, shape, target = sample.labels, outputs.shape[1:], given.scaling.target
    span = heads.OutputRange()
    if not built_in:
        span = heads.range_in_both_modes(given.module, sample.inputs)
    target = heads.target_scaling(span, float(labels.min()), float(labels.max()), target)
    if not given.loss.is_default:
        trial = _after_a_pass(given, sample)
        loss_checks.require_loss_runs(trial, outputs, torch.tensor(np.resize(labels, len(outputs))))
        if not loss_checks.ignores_origin(trial, shape):  # a relative error, a count's likelihood
            target = UNCENTRED if target in (STANDARDISED, UNCENTRED) else NONE
            typical, spread = float(labels.mean(dtype=float)), float(labels.std(dtype=float))
            if target == UNCENTRED:
                typical, spread = np.array([typical, spread]) / (np.hypot(typical, spread) or 1)
            loss_checks.require_regression_loss_fits(
                trial, shape, float(typical), float(spread) / 2
            )
    return replace(given, scaling=given.scaling._replace(target=target))


def _after_a_pass(given: Match, sample: Sample) -> Loss:
    """Return a loss to try out. It may read what the model's last pass has left."""
    module, loss = copied_with(given.module, given.loss)
    module.eval()
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        module(sample.inputs.clone())
    return replace(loss, threshold=loss.tipping_point())


def _counted_labels(loss: Loss, sample: Sample) -> list[int]:
    labels = np.flatnonzero(np.bincount(sample.labels))
    counted = labels[loss.counts(labels)].tolist()
    if not counted:
        raise InputError("the loss ignores every label that the data has")
    return counted
