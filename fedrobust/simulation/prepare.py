"""From a user's data, model and loss to what the nodes train, with every check on the way."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import nn

from fedrobust._util.terminal import notices
from fedrobust.data.federation import Federation
from fedrobust.data.scaling import (
    ARRAY,
    NONE,
    PIXELS,
    ScalingKind,
    fit_scaling,
    scaling_kind,
    take_totals,
)
from fedrobust.errors import InputError
from fedrobust.models.building import (
    Model,
    as_in_format_1,
    build_model,
    build_with_loss,
    default_model,
    has_channels_last,
    is_built_in,
    materialized,
    name_of,
    reseeded,
)
from fedrobust.models.checks import check_model, probe_inputs
from fedrobust.models.copying import copied_with
from fedrobust.models.loss import Loss, LossFunction
from fedrobust.models.matching import Match, Sample, match
from fedrobust.models.networks import SMALLEST_IMAGE
from fedrobust.results.predictor import ModelSignature

SAMPLE_ROWS = 6
ROWS_FOR_ROUGH_SCALING = 120


@dataclass(frozen=True, eq=False)
class Prepared:
    """`data` is laid out for the model, and `module` is what `model` builds with seed 0."""

    data: Federation
    model: Model
    module: nn.Module
    match: Match

    @property
    def signature(self) -> ModelSignature:
        data, match = self.data, self.match
        pixels = match.scaling.inputs == PIXELS
        return ModelSignature(
            data.example_shape, data.classes, pixels, match.tokens, match.threshold, data.schema
        )

    def initial_model(self, seed: int) -> nn.Module:
        drawn = build_model(self.model, self.data.example_shape, self.data.classes or 1, seed)
        drawn = as_in_format_1(drawn, self.model) if self.match.format_1 else drawn
        return reseeded(self.module, materialized(drawn, self.data, seed))

    def described_inputs(self) -> list[str]:
        """Say what the model is given."""
        data, kind = self.data, self.match.scaling.inputs
        if data.schema:
            unscaled = ["none of them is scaled"] if kind == NONE else []
            return [*data.schema.described(), *unscaled]
        size = " x ".join(map(str, data.example_shape))
        if self.match.tokens:
            return [f"{size} tokens"]
        ways = {PIXELS: "8-bit values, centred and scaled", ARRAY: "numbers, standardised"}
        return [f"{size} {ways.get(kind, 'numbers, as they are')}"]


def prepare(
    data: Federation,
    model: Model | None,
    loss: LossFunction | None = None,
    scaling: str = "auto",
    *,
    outputs: int | None = None,
    format_1: bool = False,
) -> Prepared:
    """`format_1` keeps to what the runs of such a folder were begun with."""
    if not format_1 and (model is None or is_built_in(model)):
        data = _as_images(data, model)
    model = default_model(data.example_shape) if model is None else model
    shape, outputs = data.example_shape, outputs or data.classes or 1
    module, loss = build_with_loss(model, loss, shape, outputs, seed=0)
    module = as_in_format_1(module, model) if format_1 else module
    extremes = probe_inputs(materialized(module, data, seed=0), data)
    tokens = not extremes.is_floating_point()
    if tokens:
        check_model(module, extremes)

    kind = ScalingKind()
    if scaling != "none" and not tokens:
        kind = scaling_kind(data, scaling == "standard" or (is_built_in(model) and not format_1))
    sample = Sample(_sample_inputs(data, kind, tokens), data.labels, data.classes)
    given = Match(module, Loss(loss).to(torch.device("cpu")), kind, tokens)
    if format_1:
        return Prepared(data, model, module, replace(_unmatched(given, sample), format_1=True))
    return Prepared(data, model, module, match(given, sample, is_built_in(model)))


def _as_images(data: Federation, model: Model | None) -> Federation:
    """Put the channels first, where the built-in models and the augmentation expect them."""
    shape, features = data.example_shape, data.features
    if has_channels_last(shape):
        return replace(data, features=np.ascontiguousarray(features.transpose(0, 3, 1, 2)))
    if len(shape) == 2 and min(shape) >= SMALLEST_IMAGE:
        are_grey = features.dtype == np.uint8 if model is None else name_of(model) == "convnet"
        return replace(data, features=features[:, None]) if are_grey else data
    return data


def _sample_inputs(data: Federation, kind: ScalingKind, tokens: bool) -> torch.Tensor:
    """Real rows, scaled about as they will be. Nothing that is trained depends on them."""
    rows = np.linspace(0, len(data.labels) - 1, ROWS_FOR_ROUGH_SCALING).astype(np.int64)
    features = data.features[rows[:: ROWS_FOR_ROUGH_SCALING // SAMPLE_ROWS]]
    if tokens:
        return torch.from_numpy(features).long()
    scaling = fit_scaling(kind, data.example_shape, [take_totals(data, [rows])])
    lost = (scaling.factor == 0) & (np.ptp(data.features[rows], axis=0) > 0)
    if kind.inputs == ARRAY and lost.any():
        raise InputError(
            f"feature {lost.argmax()} varies too little beside its size for float32, as timestamps "
            "do; subtract a typical value from it"
        )
    return torch.from_numpy(scaling(features))


def _unmatched(given: Match, sample: Sample) -> Match:
    """Format 1 took a model as it came. Say so where that matters."""
    outputs = check_model(given.module, sample.inputs)
    module, loss = copied_with(given.module, given.loss)
    try:
        today = match(replace(given, module=module, loss=loss), sample)
        is_matched = today.module is not module or today.scaling != given.scaling
        problem = "its last layer needs another loss or target" if is_matched else ""
        if today.loss.ignored or (today.behaviour and today.behaviour.changing):
            problem = "it changes frozen parameters, or its loss ignores labels"
    except InputError as error:
        problem = str(error)
    if problem:
        notices.print(
            f"These runs go on as they were begun, but their scores may be wrong: {problem}. "
            "Start them again in a new folder",
            style="yellow",
        )
    loss = replace(given.loss, threshold=given.loss.tipping_point())
    is_binary = sample.classes and outputs[0].numel() == 1
    return replace(given, loss=loss, threshold=loss.threshold if is_binary else 0.0)
