"""Matches what a model's last layer gives with what its loss and its targets need."""

import math
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fedrobust._util.seeding import seeded_globals
from fedrobust.data.scaling import NONE, STANDARDISED, UNCENTRED
from fedrobust.errors import InputError
from fedrobust.models.behaviour import perturb
from fedrobust.models.copying import copied

LOGITS, PROBABILITIES, LOG_PROBABILITIES = "logits", "probabilities", "log-probabilities"
NON_NEGATIVE = "scores that are never negative"
UNBOUNDED = 1000
# From small enough that a deep network does not overflow, to enough to saturate any head.
NOISE_SCALES = tuple(scale * (1 + draw / 8) for draw in range(6) for scale in (0.3, 3, 100, 1e4))
TINY = 1e-30


class OutputRange(NamedTuple):
    """The lowest and highest output that a model can give, whatever its weights."""

    low: float = -math.inf
    high: float = math.inf


class WithLogits(nn.Module):
    """Turns probabilities back into logits, in the modes in which the module gives them."""

    def __init__(
        self, module: nn.Module, in_training: bool, in_evaluation: bool, multilabel: bool = False
    ) -> None:
        super().__init__()
        self.module, self._in_training, self._in_evaluation = module, in_training, in_evaluation
        self._multilabel = multilabel

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = self.module(inputs)
        if not (self._in_training if self.training else self._in_evaluation):
            return outputs
        return logits_of(outputs, self._multilabel or outputs.numel() == len(inputs))


def logits_of(probabilities: Tensor, are_binary: bool) -> Tensor:
    """With `are_binary`, each stands for a choice of its own between 0 and 1."""
    logits = probabilities.float().clamp(min=TINY).log()
    return logits - (1 - probabilities.float()).clamp(min=TINY).log() if are_binary else logits


def class_head(
    module: nn.Module, inputs: Tensor, training: bool, multilabel: bool = False
) -> str | None:
    """Say what a classifier gives in this mode, if that is a tensor."""
    outputs = _outputs(module, inputs, training)
    if outputs is None:
        return None
    are_binary = multilabel or outputs.numel() == len(inputs)
    if not are_binary and outputs.max() <= 0 and outputs.logsumexp(-1).abs().max() < 1e-3:
        return LOG_PROBABILITIES
    if not are_binary and outputs.min() >= 0 and (outputs.sum(-1) - 1).abs().max() < 1e-5:
        moved = _outputs(module, inputs, training, NOISE_SCALES[0])  # or it merely starts so
        if moved is not None and (moved.sum(-1) - 1).abs().max() < 1e-5:
            return PROBABILITIES
    low, high = output_range(module, inputs, training, enough=1 if are_binary else 0)
    if low >= 0 and high <= 1:
        return PROBABILITIES
    if are_binary and not low < 0 < high:
        which = "output for a label" if multilabel else "one output"
        raise InputError(
            f"the model's {which} stays between {low:g} and {high:g}, so it is neither a logit "
            "nor a probability; remove its last activation, or make that a sigmoid"
        )
    return NON_NEGATIVE if low >= 0 else LOGITS


def output_range(
    module: nn.Module, inputs: Tensor, training: bool, enough: float = UNBOUNDED
) -> OutputRange:
    """Try ever wilder weights, until the outputs have gone beyond `enough` on both sides."""
    low, high = math.inf, -math.inf
    for scale in NOISE_SCALES:
        outputs = _outputs(module, inputs, training, scale)
        if outputs is not None and outputs.isfinite().any():
            finite = outputs[outputs.isfinite()]
            low, high = min(low, float(finite.min())), max(high, float(finite.max()))
        if low < -enough and high > enough:
            return OutputRange()
    if low > high:
        return OutputRange()
    if low == high:
        raise InputError(
            f"the model's output is {low:g} whatever its weights, as after a softmax over one value"
        )
    return OutputRange(
        low if low > -UNBOUNDED else -math.inf, high if high < UNBOUNDED else math.inf
    )


def range_in_both_modes(module: nn.Module, inputs: Tensor) -> OutputRange:
    """A model may clamp its predictions only in evaluation."""
    trained = output_range(module, inputs, training=True)
    scored = output_range(module, inputs, training=False)
    return OutputRange(max(trained.low, scored.low), min(trained.high, scored.high))


def target_scaling(span: OutputRange, lowest: float, highest: float, wanted: str) -> str:
    """Scale a regression's target as far towards `wanted` as leaves it in the model's range."""
    if span == OutputRange():
        return wanted
    is_positive = span.high == math.inf and 0 <= span.low < 0.01
    # The range is found by trying, so it may fall a little short.
    slack = 0.05 * (highest - lowest)
    if lowest < span.low - slack or highest > span.high + slack:
        raise InputError(
            f"the model's outputs stay between {span.low:.3g} and {span.high:.3g}, but the "
            f"target runs from {lowest:g} to {highest:g}; remove the model's last activation"
        )
    return UNCENTRED if is_positive and wanted == STANDARDISED else NONE


@torch.no_grad()
def _outputs(module: nn.Module, inputs: Tensor, training: bool, noise: float = 0) -> Tensor | None:
    module = copied(module)
    if noise:
        perturb(module, noise)
    module.train(training)
    for part in module.modules():
        if isinstance(part, nn.modules.dropout._DropoutNd):
            part.eval()
        elif noise and isinstance(part, nn.modules.batchnorm._BatchNorm):
            part.train()  # its running statistics do not fit these weights, and would overflow
    with seeded_globals(0), suppress(Exception):  # a model need not take any weights
        outputs = module(inputs.clone())
        return outputs.float() if torch.is_tensor(outputs) else None
    return None
