"""From a user's data, model and loss to what the nodes train, with every check on the way."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import nn

from fedrobust._util.terminal import notices
from fedrobust.data.federation import Federation
from fedrobust.data.labels import CLASSIFICATION, SEQUENCE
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
from fedrobust.models.checks import check_model, lacks_a_tensor, probe_inputs, unscaled
from fedrobust.models.constants import checksums, constants, share_frozen_parameters
from fedrobust.models.copying import copied, copied_with
from fedrobust.models.loss import Loss, LossFunction
from fedrobust.models.matching import Match, Sample, match
from fedrobust.models.networks import SMALLEST_IMAGE
from fedrobust.models.pretrained import IMAGENET, expected_normalization
from fedrobust.models.state import keep_unsaved_buffers_in_place
from fedrobust.models.tasks import Called, Task, is_own, overrides, task_for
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
    task: Task
    vocabulary: int

    @property
    def signature(self) -> ModelSignature:
        data, match = self.data, self.match
        pixels = match.scaling.inputs == PIXELS
        return ModelSignature(
            data.example_shape,
            data.classes,
            pixels,
            match.tokens,
            match.threshold,
            data.schema,
            task=data.task,
            target_shape=data.labels.shape[1:],
            fields=data.fields,
            vocabulary=self.vocabulary,
            own_task=type(self.task).__name__ if is_own(self.task) else None,
        )

    def initial_model(self, seed: int) -> nn.Module:
        if constants(self.module) and (seed == 0 or isinstance(self.model, nn.Module)):
            return copied(self.module)  # rather than load the backbone again
        data = self.data
        facts = {"vocabulary": self.vocabulary, "task": data.task}
        drawn = build_model(self.model, data.example_shape, data.outputs, seed, **facts)
        drawn = as_in_format_1(drawn, self.model) if self.match.format_1 else drawn
        materialized(Called(drawn, self.task, data.fields), data, seed)
        return reseeded(self.module, drawn)

    def described_inputs(self) -> list[str]:
        """Say what the model is given."""
        data, kind = self.data, self.match.scaling.inputs
        if data.schema:
            unscaled = ["none of them is scaled"] if kind == NONE else []
            return [*data.schema.described(), *unscaled]
        if len(data.fields) > 1:
            return [f"{it.name}: {_size(it.shape)} of {it.dtype}" for it in data.fields]
        size = _size(data.example_shape)
        if self.match.scaling.mean:
            mean, std = self.match.scaling.mean, self.match.scaling.std
            return [f"{size} 8-bit values over 255, less {mean}, over {std}"]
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
    task: Task | str | None = None,
    outputs: int | None = None,
    format_1: bool = False,
) -> Prepared:
    """`format_1` keeps to what the runs of such a folder were begun with."""
    if not format_1 and (model is None or is_built_in(model)):
        data = _as_images(data, model)
    if data.fields and (model is None or is_built_in(model)):
        raise InputError("no built-in model takes inputs by name; pass your own")
    model = default_model(data) if model is None else model
    its_task, outputs = task_for(data.task, task), outputs or data.outputs
    # A token that is predicted may also be given later.
    vocabulary = data.vocabulary and max(data.vocabulary, outputs if data.task == SEQUENCE else 0)

    def built() -> Prepared:
        shape = data.example_shape
        module, its_loss = build_with_loss(model, loss, shape, outputs, 0, vocabulary, data.task)
        module = as_in_format_1(module, model) if format_1 else module
        unchecked = Match(module, Loss(its_loss, task=its_task, fields=data.fields))
        return Prepared(
            data, model, module, replace(unchecked, format_1=format_1), its_task, vocabulary
        )

    first = built()
    if not format_1:
        share_frozen_parameters(first.module)
    before = checksums(first.module)
    if not before:
        return _checked(first, scaling)
    # The checks' copies share the frozen parameters, which holds only if none changes them.
    try:
        checked = _checked(first, scaling)
        changes_them = bool(checked.match.behaviour and checked.match.behaviour.changing)
        if not changes_them and checksums(first.module) == before:
            keep_unsaved_buffers_in_place(checked.module)
            return checked
    except InputError:
        if checksums(first.module) == before:
            raise
    return _checked(built(), scaling)


def _checked(prepared: Prepared, scaling: str) -> Prepared:
    data, module, task, given = prepared.data, prepared.module, prepared.task, prepared.match
    built_in = is_built_in(prepared.model)
    if data.fields or overrides(task, "forward") or (not built_in and lacks_a_tensor(module, data)):
        module = Called(module, task, data.fields)
    extremes = probe_inputs(materialized(module, data, seed=0), data)
    tokens = len(data.fields) > 1 or not extremes.is_floating_point()
    if tokens:
        check_model(module, extremes, data.fields)

    kind = ScalingKind()
    if scaling != "none" and not tokens:
        kind = scaling_kind(data, scaling == "standard" or (built_in and not given.format_1))
    if scaling == "imagenet" or (
        scaling == "auto" and kind.inputs == PIXELS and not given.format_1
    ):
        kind = _for_pretrained(kind, data.example_shape, module, scaling)
    sample = Sample(_sample_inputs(data, kind, tokens), data.labels)
    loss = given.loss.to(torch.device("cpu"))
    given = replace(given, module=module, loss=loss, scaling=kind, tokens=tokens)
    matched = _unmatched(given, sample) if given.format_1 else match(given, sample, built_in)
    return replace(prepared, match=matched)


def _for_pretrained(
    kind: ScalingKind, shape: tuple[int, ...], module: nn.Module, scaling: str
) -> ScalingKind:
    is_image = kind.inputs == PIXELS and len(shape) == 3
    if scaling == "imagenet" and not (is_image and {1, 3} & {shape[0], shape[2]}):
        raise InputError("scaling 'imagenet' is for 8-bit images of one or three channels")
    expected = IMAGENET if scaling == "imagenet" else is_image and expected_normalization(module)
    if not expected:
        return kind
    mean, std = expected
    if len(mean) not in (shape[0], shape[2]):  # grey images
        mean, std = (float(np.mean(mean)),), (float(np.mean(std)),)
    return kind._replace(mean=mean, std=std)


def _size(shape: tuple[int, ...]) -> str:
    return " x ".join(map(str, shape)) or "1"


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
        return unscaled(features)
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
    is_binary = sample.kind == CLASSIFICATION and outputs[0].numel() == 1
    return replace(given, loss=loss, threshold=loss.threshold if is_binary else 0.0)
