"""Refuses a model that cannot train on the data, before any worker starts."""

import copy

import torch
from torch import nn

from fedrobust.errors import InputError, first_line
from fedrobust.models.state import trainable


def check_model(module: nn.Module, shape: tuple[int, ...], classes: int) -> None:
    if not trainable(module):
        raise InputError("the model has no trainable parameters")
    for name, parameter in module.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise InputError(f"the model's {name} is lazy; run one batch through the model first")
        if parameter.dtype != torch.float32:
            raise InputError(f"the model's {name} is {parameter.dtype}; call model.float() first")
    try:
        with torch.no_grad():
            logits = copy.deepcopy(module).cpu().eval()(torch.zeros(2, *shape))
    except Exception as error:
        raise InputError(
            f"the model does not fit float32 examples of shape {shape}: {first_line(error)}"
        ) from error
    if not isinstance(logits, torch.Tensor) or logits.ndim != 2 or len(logits) != 2:
        raise InputError("the model must return one tensor of logits, shaped (examples, classes)")
    if logits.shape[1] < classes:
        raise InputError(
            f"the data has label {classes - 1}, but the model has only {logits.shape[1]} outputs"
        )
