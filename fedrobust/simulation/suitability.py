"""Refuses a setting, objective or attack that does not suit the data, the model or the loss."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from fedrobust._util.errors import first_line
from fedrobust._util.randomness import user_keys
from fedrobust._util.seeding import seeded_globals
from fedrobust.aggregators.coordinatewise import MIN_USERS_TO_TRIM, TrimmedMean
from fedrobust.aggregators.registry import parse_robust_mean
from fedrobust.data.federation import Federation
from fedrobust.data.labels import PADDING, SEQUENCE
from fedrobust.data.split import split_data
from fedrobust.errors import InputError
from fedrobust.models.building import has_channels_last
from fedrobust.models.checks import unscaled
from fedrobust.models.copying import copied
from fedrobust.models.loss import Loss
from fedrobust.models.tasks import named_inputs, overrides
from fedrobust.objectives import FiniteMax, Renyi, Trades, Wasserstein
from fedrobust.objectives.base import eval_mode, input_gradient
from fedrobust.objectives.catalog import parse_attack, parse_objective
from fedrobust.results.predictor import ModelSignature
from fedrobust.settings import Settings
from fedrobust.simulation.plan import RunSpec
from fedrobust.simulation.prepare import Prepared
from fedrobust.training.augmentation import Transform
from fedrobust.training.examples import MAX_CLASSES_PROBED, Examples

ROWS_TRIED = 8


def check_suitability(prepared: Prepared, runs: list[RunSpec], attacks: Sequence[str]) -> None:
    for run in runs:
        _require_images_to_augment(prepared, run.settings)
    if prepared.data.task == SEQUENCE:
        _require_shifted_targets(prepared)
    has_users = len(prepared.data.users) > 1  # a deployment's stand-in has not
    if has_users and (prepared.match.loss.ignored or prepared.data.task == SEQUENCE):
        for settings in {run.settings.seed: run.settings for run in runs}.values():
            _require_counted_rows(prepared.data, prepared.match.loss, settings)
    if not prepared.match.format_1:
        for run in runs:
            _require_users_to_trim(run)
    _check_objectives(prepared, runs, attacks)


def check_transform(prepared: Prepared, transform: Transform) -> None:
    data, match = prepared.data, prepared.match
    rows = np.arange(min(len(data.labels), ROWS_TRIED))
    few = data.regrouped(rows, data.users[:1], np.array([0, len(rows)]))
    examples = Examples(few, torch.device("cpu"), match.tokens)
    with seeded_globals(0):
        transform.apply(examples.inputs(torch.from_numpy(rows)), examples.labels)


def _require_images_to_augment(prepared: Prepared, settings: Settings) -> None:
    shape = prepared.data.example_shape
    are_images = len(shape) == 3 and not (has_channels_last(shape) or prepared.match.tokens)
    for name in ("augment", "crop", "flip"):
        if getattr(settings, name) and not are_images:
            raise InputError(
                f"{name} needs images of shape (channels, height, width); the examples have {shape}"
            )
    if settings.crop and settings.crop >= min(shape[1:]):
        raise InputError(f"crop must be less than the images' side; got {settings.crop}")


def _require_shifted_targets(prepared: Prepared) -> None:
    """Hugging Face's language models shift their `labels` themselves. Here nothing does."""
    names = [type(part).__name__ for part in prepared.module.modules()]
    if not any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in names):
        return
    data = prepared.data
    targets = torch.from_numpy(data.labels[:ROWS_TRIED].copy())
    for tokens in named_inputs(unscaled(data.features[:ROWS_TRIED]), data.fields).values():
        if tokens.shape == targets.shape and (tokens == targets)[targets != PADDING].all():
            raise InputError(
                "y repeats the input tokens, so the model would learn to copy them; give each "
                "position the token that follows it, as in x[:, :-1] and x[:, 1:]"
            )


def _require_users_to_trim(run: RunSpec) -> None:
    users = run.settings.users_per_round or MIN_USERS_TO_TRIM
    combiner = parse_robust_mean(run.settings.combine) or run.strategy
    if isinstance(combiner, TrimmedMean) and combiner.trim and users < MIN_USERS_TO_TRIM:
        raise InputError(
            f"{run.label} can trim nobody in a cohort of {users}; "
            f"use at least {MIN_USERS_TO_TRIM} users a round, or fedavg"
        )


def _require_counted_rows(data: Federation, loss: Loss, settings: Settings) -> None:
    has_target = loss.counts(data.labels).reshape(len(data.labels), -1).max(axis=1)
    for name, split in split_data(data, settings).items():
        rows, sizes = split.example_range.rows(
            data, split.users, user_keys(data.users[split.users])
        )
        counted = np.repeat(split.users, sizes)[has_target[rows]]
        without = np.setdiff1d(split.users, counted)
        if len(without):
            raise InputError(
                f"the loss ignores all the {name} examples of user {data.users[without[0]]}, who "
                "therefore has no loss and no error; leave that user, or the ignored rows, out"
            )


def _check_objectives(prepared: Prepared, runs: list[RunSpec], attacks: Sequence[str]) -> None:
    data, signature = prepared.data, prepared.signature
    module, loss = prepared.match.module, prepared.match.loss
    texts = dict.fromkeys(run.settings.objective for run in runs)
    chosen = {text: parse_objective(text) for text in texts if text}
    for text, part in (*chosen.items(), *((text, parse_attack(text)) for text in attacks)):
        if data.labels.ndim > 1 or overrides(prepared.task, "loss"):
            raise InputError(f"{text} needs one label or amount an example, and a built-in task")
        if isinstance(part, FiniteMax | Trades | Renyi) and (
            (signature.threshold and loss.threshold) or not data.classes
        ):
            raise InputError(f"{text} needs a classifier that returns logits")
        if isinstance(part, Renyi):
            if data.groups is None:
                raise InputError(
                    f"{text} needs a sensitive attribute: load the data with --sensitive"
                )
        elif signature.tokens:
            raise InputError(f"{text} perturbs the inputs, which cannot be done to tokens")
        else:
            _require_input_gradients(text, module, signature)
            if loss.is_default:
                continue
            try:
                is_a_mean = _is_a_mean(module, loss.to(torch.device("cpu")), signature)
            except Exception as error:
                raise InputError(
                    f"{text} needs each example's loss, from torch.vmap: {first_line(error)}"
                ) from error
            if isinstance(part, Wasserstein) and not is_a_mean:
                raise InputError(f"{text} needs a loss that is a plain mean, without class weights")


def _require_input_gradients(text: str, module: nn.Module, signature: ModelSignature) -> None:
    module, inputs = copied(module), torch.zeros(2, *signature.shape)
    try:
        with seeded_globals(0), eval_mode(module):
            input_gradient(module, inputs)
    except Exception as error:
        raise InputError(
            f"{text} needs the gradient of the model's outputs by its inputs: {first_line(error)}"
        ) from error


@torch.no_grad()
def _is_a_mean(module: nn.Module, loss: Loss, signature: ModelSignature) -> bool:
    count = min(max(signature.classes, 4), MAX_CLASSES_PROBED)
    inputs = torch.randn(count, *signature.shape, generator=torch.Generator().manual_seed(0))
    targets = (
        torch.arange(count) % signature.classes
        if signature.classes
        else torch.linspace(0, 1, count)
    )
    module = copied(module)
    module.eval()
    return loss.is_a_mean(module(inputs), targets)
