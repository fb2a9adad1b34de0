"""Refuses an objective or attack that does not suit the data, the model or the loss."""

import copy
from collections.abc import Sequence

import torch
from torch import nn

from fedrobust.data.federation import Federation
from fedrobust.errors import InputError, first_line
from fedrobust.objectives import FiniteMax, Renyi, Trades, Wasserstein
from fedrobust.objectives.catalog import parse_attack, parse_objective
from fedrobust.objectives.loss import Loss
from fedrobust.planning import Run
from fedrobust.prediction import Interface
from fedrobust.training.examples import MOST_CLASSES_PROBED


def check_objectives(
    data: Federation,
    module: nn.Module,
    loss: Loss,
    interface: Interface,
    runs: list[Run],
    attacks: Sequence[str],
) -> None:
    chosen = {text: parse_objective(text) for run in runs if (text := run.settings.objective)}
    for text, part in (*chosen.items(), *((text, parse_attack(text)) for text in attacks)):
        if isinstance(part, FiniteMax | Trades | Renyi) and (
            interface.threshold or not data.classes
        ):
            raise InputError(f"{text} needs a classifier that returns logits")
        if isinstance(part, Renyi):
            if data.groups is None:
                raise InputError(
                    f"{text} needs a sensitive attribute: load the data with --sensitive"
                )
        elif interface.tokens:
            raise InputError(f"{text} perturbs the inputs, which cannot be done to tokens")
        elif not loss.is_default:
            try:
                is_a_mean = _is_a_mean(module, loss.to(torch.device("cpu")), interface)
            except Exception as error:
                raise InputError(
                    f"{text} needs each example's loss, from torch.vmap: {first_line(error)}"
                ) from error
            if isinstance(part, Wasserstein) and not is_a_mean:
                raise InputError(f"{text} needs a loss that is a plain mean, without class weights")


@torch.no_grad()
def _is_a_mean(module: nn.Module, loss: Loss, interface: Interface) -> bool:
    count = min(max(interface.classes, 4), MOST_CLASSES_PROBED)
    inputs = torch.randn(count, *interface.shape, generator=torch.Generator().manual_seed(0))
    targets = (
        torch.arange(count) % interface.classes
        if interface.classes
        else torch.linspace(0, 1, count)
    )
    return loss.is_a_mean(copy.deepcopy(module).eval()(inputs), targets)
