"""Refuses a model that cannot train on the data, before any worker starts."""

import copy
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import torch
from torch import nn

from fedrobust.data.federation import Federation
from fedrobust.errors import InputError, first_line
from fedrobust.models.state import trainable

PROBE_EXAMPLES = 3


def probe_inputs(module: nn.Module, data: Federation) -> torch.Tensor:
    """Return a batch as the model takes it: floats, or for integer data perhaps tokens."""
    floats = torch.zeros(PROBE_EXAMPLES, *data.example_shape)
    if data.features.dtype.kind == "f":
        return floats
    tokens = floats.long()
    embeds = any(isinstance(part, nn.Embedding | nn.EmbeddingBag) for part in module.modules())
    if not _fits(module, tokens) or (not embeds and _fits(module, floats)):
        return floats
    tokens[0], tokens[1] = int(data.features.min()), int(data.features.max())
    return tokens


def check_model(module: nn.Module, inputs: torch.Tensor, classes: int) -> torch.Tensor:
    """Return the model's outputs for a batch. No classes means regression."""
    if not trainable(module):
        raise InputError("the model has no trainable parameters")
    for name, parameter in module.named_parameters():
        if parameter.is_floating_point() and parameter.dtype != torch.float32:
            raise InputError(f"the model's {name} is {parameter.dtype}; call model.float() first")
    try:
        outputs = _outputs(module, inputs)
    except Exception as error:
        kind = (
            "float32" if inputs.is_floating_point() else f"tokens {inputs.min()} to {inputs.max()}"
        )
        raise InputError(
            f"the model does not fit examples of shape {tuple(inputs.shape[1:])} ({kind}): "
            + first_line(error)
        ) from error
    if not (torch.is_tensor(outputs) and outputs.ndim in (1, 2) and len(outputs) == len(inputs)):
        raise InputError("the model must return one tensor, shaped (examples, outputs)")
    width = int(np.prod(outputs.shape[1:]))
    if not classes and width != 1:
        raise InputError(f"regression needs a model with one output; this one has {width}")
    if max(width, 2) < classes:
        raise InputError(
            f"the data has label {classes - 1}, but the model has only {width} outputs"
        )
    return outputs


def check_loss(loss: Callable[..., torch.Tensor], outputs: torch.Tensor, classes: int) -> None:
    if outputs.shape[1:] == outputs.shape[:1]:  # targets would broadcast against a square
        outputs = outputs[1:]
    targets = torch.zeros(len(outputs), dtype=torch.int64 if classes else torch.float32)
    try:
        value = loss(outputs.detach().requires_grad_(), targets)
        value.mean().backward()
        if value.numel() not in (1, len(outputs)):
            raise ValueError(
                f"it returns shape {tuple(value.shape)}, not one number or one per example. "
                "A single output's targets have that output's shape"
            )
    except Exception as error:
        raise InputError(
            f"the loss does not fit outputs of shape {tuple(outputs.shape)}: {first_line(error)}"
        ) from error


def _fits(module: nn.Module, inputs: torch.Tensor) -> bool:
    with suppress(Exception):
        _outputs(module, inputs)
        return True
    return False


@torch.no_grad()
def _outputs(module: nn.Module, inputs: torch.Tensor) -> torch.Tensor:
    with torch.random.fork_rng(devices=[]):
        return copy.deepcopy(module).eval()(inputs)
