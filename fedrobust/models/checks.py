"""Refuses a model that cannot train on the data at all."""

from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.overrides import TorchFunctionMode

from fedrobust._util.errors import first_line
from fedrobust._util.seeding import seeded_globals
from fedrobust.data.federation import Federation
from fedrobust.data.fields import Fields
from fedrobust.data.labels import MULTILABEL, REGRESSION, SEQUENCE
from fedrobust.errors import InputError
from fedrobust.models.copying import copied
from fedrobust.models.state import trainable

PROBE_EXAMPLES = 3
LARGEST_EXACT_INTEGER = 2**53


def probe_inputs(module: nn.Module, data: Federation) -> torch.Tensor:
    """Return a batch as the model takes it: floats, or for integer data perhaps tokens."""
    if len(data.fields) > 1:
        return _extreme_rows(data)
    floats = torch.zeros(PROBE_EXAMPLES, *data.example_shape)
    embeds = any(isinstance(part, nn.Embedding | nn.EmbeddingBag) for part in module.modules())
    if data.features.dtype.kind == "f" or (not embeds and _fits(module, floats)):
        return floats
    tokens = _extreme_rows(data)
    # Ones tell a model that takes no tokens from one whose vocabulary is too small.
    return tokens if _fits(module, tokens) or _fits(module, torch.ones_like(tokens)) else floats


def lacks_a_tensor(module: nn.Module, data: Federation) -> bool:
    """Whether the model answers with something that holds its outputs, such as their `logits`."""
    inputs = probe_inputs(module, data)
    with suppress(Exception):
        return not torch.is_tensor(_outputs(module, inputs))
    return False


def check_model(module: nn.Module, inputs: torch.Tensor, fields: Fields = ()) -> torch.Tensor:
    """Return the model's outputs for a batch."""
    if not trainable(module):
        raise InputError("the model has no trainable parameters")
    for name, parameter in module.named_parameters():
        if parameter.is_floating_point() and parameter.dtype != torch.float32:
            raise InputError(f"the model's {name} is {parameter.dtype}; call model.float() first")
    try:
        outputs = _outputs(module, inputs)
    except Exception as error:
        with suppress(Exception), _Lookups() as lookups:
            _outputs(module, inputs)
        raise InputError(
            f"the model does not fit {_described(inputs, fields)}: "
            + (lookups.problem or first_line(error))
        ) from error
    if not (torch.is_tensor(outputs) and outputs.ndim and len(outputs) == len(inputs)):
        raise InputError(
            "the model must return one tensor with a row for each example, or hold it as `logits`"
        )
    if not outputs.is_floating_point():
        raise InputError(f"in evaluation mode the model returns {outputs.dtype}; return its scores")
    return outputs


def require_output_shape(outputs: torch.Tensor, kind: str, targets: tuple[int, ...]) -> None:
    """`targets` is the shape of one example's."""
    shape = tuple(outputs.shape[1:])
    given = f"the model gives {shape} for each example"
    if kind == SEQUENCE and (len(shape) != 2 or shape[:1] != targets or shape[1] < 2):
        hint = "put the classes on the last axis"
        if shape == targets:
            hint = "for several labels or amounts, load the data with task='multilabel' or task="
            hint += "'regression'"
        raise InputError(f"{given}, but {targets[0]} tokens need ({targets[0]}, classes); {hint}")
    if kind in (MULTILABEL, REGRESSION) and targets and shape != targets:
        raise InputError(f"{given}, but the {kind} task needs {targets}, as each row of y has")
    if kind == REGRESSION and not targets and shape not in ((), (1,)):
        width = outputs[0].numel()
        raise InputError(f"regression needs a model with one output; this one has {width}")
    if not targets and len(shape) > 1:
        raise InputError(f"{given}; for one label it must return (examples, outputs)")


def require_enough_outputs(width: int, classes: int) -> None:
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


class _Lookups(TorchFunctionMode):
    """Finds the token for which PyTorch only says "index out of range"."""

    problem = ""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (nn.functional.embedding, nn.functional.embedding_bag):
            tokens, size = args[0], len(args[1])
            for token in tokens[(tokens < 0) | (tokens >= size)][:1].tolist():
                self.problem = f"token {token} is outside an embedding's vocabulary of {size}"
        return func(*args, **kwargs or {})


def _described(inputs: torch.Tensor, fields: Fields) -> str:
    if len(fields) > 1:
        return "the inputs " + ", ".join(f"{field.name} {field.shape}" for field in fields)
    kind = "float32" if inputs.is_floating_point() else f"tokens {inputs.min()} to {inputs.max()}"
    return f"examples of shape {tuple(inputs.shape[1:])} ({kind})"


def _extreme_rows(data: Federation) -> torch.Tensor:
    """Real rows, with each input's extreme tokens: a model need not take nothing but padding."""
    rows, chosen = data.features.reshape(len(data.features), -1), [0]
    for columns in np.split(rows, np.cumsum([it.size for it in data.fields[:-1]], dtype=int), 1):
        chosen += [int(columns.min(axis=1).argmin()), int(columns.max(axis=1).argmax())]
    return unscaled(data.features[chosen])


def unscaled(features: NDArray[Any]) -> torch.Tensor:
    """Return tokens, or several inputs side by side, as the model gets them."""
    return torch.from_numpy(features.astype(np.float32 if features.dtype.kind == "f" else np.int64))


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
