"""Refuses a model that cannot train on the data at all."""

from contextlib import suppress

import numpy as np
import torch
from torch import nn

from fedrobust._util.errors import first_line
from fedrobust._util.seeding import seeded_globals
from fedrobust.data.federation import Federation
from fedrobust.errors import InputError
from fedrobust.models.copying import copied
from fedrobust.models.state import trainable

PROBE_EXAMPLES = 3
LARGEST_EXACT_INTEGER = 2**53


def probe_inputs(module: nn.Module, data: Federation) -> torch.Tensor:
    """Return a batch as the model takes it: floats, or for integer data perhaps tokens."""
    floats = torch.zeros(PROBE_EXAMPLES, *data.example_shape)
    embeds = any(isinstance(part, nn.Embedding | nn.EmbeddingBag) for part in module.modules())
    if data.features.dtype.kind == "f" or (not embeds and _fits(module, floats)):
        return floats
    # Real rows, with the extreme tokens: a model need not take a row of nothing but padding.
    rows = data.features.reshape(len(data.features), -1)
    chosen = [0, rows.min(axis=1).argmin(), rows.max(axis=1).argmax()]
    tokens = torch.from_numpy(data.features[chosen].astype(np.int64))
    # Ones tell a model that takes no tokens from one whose vocabulary is too small.
    return tokens if _fits(module, tokens) or _fits(module, torch.ones_like(tokens)) else floats


def check_model(module: nn.Module, inputs: torch.Tensor) -> torch.Tensor:
    """Return the model's outputs for a batch."""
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
    if not outputs.is_floating_point():
        raise InputError(f"in evaluation mode the model returns {outputs.dtype}; return its scores")
    return outputs


def require_enough_outputs(outputs: torch.Tensor, classes: int) -> None:
    """No classes means regression."""
    width = outputs[0].numel()
    if not classes and width != 1:
        raise InputError(f"regression needs a model with one output; this one has {width}")
    if max(width, 2) < classes:
        raise InputError(
            f"the data has label {classes - 1}, but the model has only {width} outputs"
        )


def require_plain_tensors(module: nn.Module) -> None:
    """A model travels and is averaged as dense vectors of real numbers."""
    for name, value in (module.state_dict() | dict(module.named_buffers())).items():
        if not torch.is_tensor(value) or value.layout != torch.strided or value.is_complex():
            raise InputError(
                f"the model's {name} is not a dense tensor of real numbers; make it one, or if it "
                "never changes, keep it in a plain attribute"
            )
        if value.dtype == torch.int64 and (value.abs() > LARGEST_EXACT_INTEGER).any():
            raise InputError(
                f"the model's {name} has integers over 2**53, which averaging would change; "
                "keep them in a plain attribute"
            )


def _fits(module: nn.Module, inputs: torch.Tensor) -> bool:
    with suppress(Exception):
        _outputs(module, inputs)
        return True
    return False


@torch.no_grad()
def _outputs(module: nn.Module, inputs: torch.Tensor) -> torch.Tensor:
    module = copied(module)
    module.eval()
    with seeded_globals(0):
        return module(inputs.clone())
