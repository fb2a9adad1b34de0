"""Checks a model, a loss and the data against each other, and fits together what can be."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedrobust.data.labels import MULTILABEL, PADDING, REGRESSION, SEQUENCE, task_of_checked
from fedrobust.data.scaling import NONE, STANDARDISED, UNCENTRED, ScalingKind
from fedrobust.errors import InputError
from fedrobust.models import heads, loss_checks
from fedrobust.models.behaviour import Behaviour, examine
from fedrobust.models.checks import (
    check_model,
    require_enough_outputs,
    require_output_shape,
    require_plain_tensors,
)
from fedrobust.models.copying import copied_with
from fedrobust.models.loss import Loss
from fedrobust.models.state import mark_as_changing
from fedrobust.models.tasks import is_own, is_single, overrides


class Sample(NamedTuple):
    """A batch as the model will get it, and all the labels."""

    inputs: Tensor
    labels: NDArray[Any]

    @property
    def kind(self) -> str:
        return task_of_checked(self.labels)

    @property
    def targets(self) -> Tensor:
        """Real ones for the batch, with padding among them if the data has any."""
        rows = np.arange(len(self.inputs)) % len(self.labels)
        if self.kind == SEQUENCE:
            rows[:2] = self.labels.max(axis=1).argmax(), self.labels.min(axis=1).argmin()
        return torch.from_numpy(self.labels[rows])


@dataclass(frozen=True)
class Match:
    """A model as nodes train it.

    Attributes:
        module: The user's, perhaps behind a conversion of its outputs, with the same parameters.
        tokens: Whether the inputs reach it as they are stored: integers for an embedding, or
            several inputs side by side.
        threshold: Where the user's own single output, or that for a label, tips to class 1.
        behaviour: None for a module that was not examined.
        gives_probabilities: Whether `module` does, in evaluation, because the loss takes them.
        output_shape: That of one example's outputs, once the model has been checked.
        format_1: Whether its runs were begun in that format, and so keep to the paths that it had.
    """

    module: nn.Module
    loss: Loss = field(default_factory=Loss)
    scaling: ScalingKind = field(default_factory=ScalingKind)
    tokens: bool = False
    threshold: float = 0.0
    behaviour: Behaviour | None = None
    gives_probabilities: bool = False
    output_shape: tuple[int, ...] | None = None
    format_1: bool = False

    def logits(self, outputs: Tensor) -> Tensor:
        """Return a classifier's outputs as metrics take them."""
        are_binary = is_single(outputs) or self.loss.kind == MULTILABEL
        if self.gives_probabilities:
            return heads.logits_of(outputs, are_binary)
        return outputs - self.loss.threshold if are_binary and self.loss.threshold else outputs


def match(given: Match, sample: Sample, built_in: bool = False) -> Match:
    """Raise `InputError` for whatever would train or score wrongly. This may mark the module."""
    require_plain_tensors(given.module)
    outputs = check_model(given.module, sample.inputs, given.loss.fields)
    given = replace(given, output_shape=tuple(outputs.shape[1:]))
    task, targets = given.loss.task, sample.targets
    if task and overrides(task, "loss"):  # so its outputs may mean anything
        if not given.loss.is_default:
            raise InputError(f"the task {type(task).__name__} has a loss of its own; pass no other")
        matched = replace(given, scaling=given.scaling._replace(target=NONE))
    else:
        require_output_shape(outputs, sample.kind, sample.labels.shape[1:])
        if sample.kind == REGRESSION:
            matched = _as_regression(given, sample, outputs, built_in)
        else:
            matched = _as_classifier(given, sample, outputs, built_in)
        if targets.ndim == 1 and sample.kind != REGRESSION:
            targets = torch.tensor(np.resize(_counted_labels(matched.loss, sample), len(outputs)))
    if task and is_own(task):
        loss_checks.require_own_task_runs(matched.loss, outputs, targets, sample.inputs)
    if built_in and given.loss.is_default:
        return matched
    behaviour = examine(matched.module, matched.loss, sample.inputs, targets)
    mark_as_changing(matched.module, behaviour.changing)
    return replace(matched, behaviour=behaviour)


def _as_classifier(given: Match, sample: Sample, outputs: Tensor, built_in: bool) -> Match:
    module, multilabel = given.module, sample.kind == MULTILABEL
    width = 1 if outputs.ndim == 1 else outputs.shape[-1]
    trial, loss = _after_a_pass(given, sample), given.loss
    if not multilabel:
        loss = replace(loss, ignored=loss_checks.ignored_labels(trial, width, _labels(sample)))
        require_enough_outputs(width, _counted_labels(loss, sample)[-1] + 1)

    trained = scored = heads.LOGITS
    if not built_in:
        scored = heads.class_head(module, sample.inputs, False, multilabel) or scored
        trained = heads.class_head(module, sample.inputs, True, multilabel) or scored
    if not loss.is_default:
        valid = outputs.detach() if scored == trained else torch.full_like(outputs, 0.5)
        _require_loss_fits(replace(trial, ignored=loss.ignored), sample, valid, trained)
        if trained == heads.PROBABILITIES != scored:
            raise InputError(
                f"the model gives probabilities in training mode and {scored} in evaluation mode, "
                "and one loss cannot take both"
            )
    threshold = 0.5 if scored == heads.PROBABILITIES else trial.threshold
    converts_training = trained == heads.PROBABILITIES and loss.is_default
    converts_scoring = scored == heads.PROBABILITIES and (loss.is_default or trained != scored)
    if converts_training or converts_scoring:
        module = heads.WithLogits(module, converts_training, converts_scoring, multilabel)
    return replace(
        given,
        module=module,
        loss=replace(loss, threshold=trial.threshold),
        threshold=threshold if width == 1 or multilabel else 0.0,
        gives_probabilities=scored == heads.PROBABILITIES and not converts_scoring,
    )


def _require_loss_fits(loss: Loss, sample: Sample, outputs: Tensor, head: str) -> None:
    if sample.kind == MULTILABEL:
        loss_checks.require_loss_runs(loss, outputs, sample.targets)
        loss_checks.require_binary_loss_fits(loss, head, outputs.shape[1:])
        return
    counted = _counted_labels(loss, sample)
    if sample.kind == SEQUENCE:
        targets, shape = sample.targets, outputs.shape[2:]
    else:
        targets, shape = torch.full((len(outputs),), counted[0]), outputs.shape[1:]
    loss_checks.require_loss_runs(loss, outputs, targets)
    loss_checks.require_class_loss_fits(loss, head, shape, counted[-1])


def _as_regression(given: Match, sample: Sample, outputs: Tensor, built_in: bool) -> Match:
    labels, shape, target = sample.labels, outputs.shape[1:], given.scaling.target
    span = heads.OutputRange()
    if not built_in:
        span = heads.range_in_both_modes(given.module, sample.inputs)
    target = heads.target_scaling(span, float(labels.min()), float(labels.max()), target)
    if not given.loss.is_default:
        trial = _after_a_pass(given, sample)
        loss_checks.require_loss_runs(trial, outputs, sample.targets)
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
    labels = sample.labels.shape[1] if sample.kind == MULTILABEL else 1
    return replace(loss, threshold=loss.tipping_point(labels))


def _labels(sample: Sample) -> list[int]:
    labels = sample.labels if sample.labels.ndim == 1 else sample.labels[sample.labels != PADDING]
    return np.flatnonzero(np.bincount(labels)).tolist()


def _counted_labels(loss: Loss, sample: Sample) -> list[int]:
    labels = np.array(_labels(sample))
    counted = labels[loss.counts(labels)].tolist()
    if not counted:
        raise InputError("the loss ignores every label that the data has")
    return counted
