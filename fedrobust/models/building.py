"""Turns what a user gives as a model into a module."""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import nn

from fedrobust._util.errors import wrap_user_errors
from fedrobust._util.randomness import Purpose, generator
from fedrobust._util.seeding import seeded_globals
from fedrobust._util.specs import parse_spec
from fedrobust.data.federation import Federation
from fedrobust.data.labels import CLASSIFICATION, SEQUENCE
from fedrobust.errors import InputError
from fedrobust.models import networks
from fedrobust.models.checks import probe_inputs
from fedrobust.models.copying import copied, copied_with, hooks_of
from fedrobust.models.loss import LossFunction
from fedrobust.models.networks import SMALLEST_IMAGE
from fedrobust.models.state import buffers, read_state, write_state
from fedrobust.settings import MODELS

# A module, a function or class that builds one, a reference network's name, or `file.py:name`.
Model: TypeAlias = nn.Module | Callable[..., nn.Module] | str
NETWORKS: dict[str, Callable[..., nn.Module]] = {
    "convnet": networks.convnet,
    "linear": networks.linear,
    "mlp": networks.mlp,
    "cifar-cnn": networks.cifar_cnn,
    "resnet-gn": networks.resnet,
    "resnet-bn": partial(networks.resnet, norm=nn.BatchNorm2d),
    "char-gru": networks.CharacterGru,
}
MAX_CHANNELS_LAST = 4


def build_model(
    model: Model, shape: tuple[int, ...], outputs: int, seed: int, **facts: Any
) -> nn.Module:
    """Return a module of our own on the CPU, leaving the global generators as they were.

    The `facts` that a factory may also ask for are the data's `vocabulary` and `task`.
    """
    return build_with_loss(model, None, shape, outputs, seed, **facts)[0]


def build_with_loss(
    model: Model,
    loss: LossFunction | None,
    shape: tuple[int, ...],
    outputs: int,
    seed: int,
    vocabulary: int = 0,
    task: str = CLASSIFICATION,
) -> tuple[nn.Module, LossFunction | None]:
    """Also return the loss, which reads our module where it read the user's."""
    module: object = model
    if not isinstance(model, nn.Module):
        factory = factory_of(model) if isinstance(model, str) else model
        if not callable(factory):
            raise InputError(
                f"model must be a torch.nn.Module, a function or a name; got {model!r}"
            )
        offered = {"shape": shape, "features": math.prod(shape), "outputs": outputs}
        with seeded_initialization(seed), wrap_user_errors(f"the model factory {name_of(model)}"):
            module = factory(**_arguments(factory, offered, vocabulary=vocabulary, task=task))
    if not isinstance(module, nn.Module):
        raise InputError(f"{name_of(model)} must return a torch.nn.Module; got {module!r}")
    ours, loss = copied_with(module, loss)
    ours.cpu().train()
    return ours, loss


def reseeded(base: nn.Module, drawn: nn.Module) -> nn.Module:
    """Take the trainable parameters from `drawn`, and all else from the model of seed 0.

    Nodes keep one module for every run, and only those parameters and the buffers travel. Where
    the rest is tied to the weights, as a hook's mask or a teacher is, every seed starts alike.
    """
    module = copied(base)
    follows_weights = buffers(base).keys() & dict(base.named_parameters()).keys()
    if not (follows_weights or any(map(hooks_of, base.parameters()))):
        write_state(module, read_state(base)._replace(parameters=read_state(drawn).parameters))
    return module


def as_in_format_1(module: nn.Module, model: Model) -> nn.Module:
    """There, the linear model never had a bias."""
    if name_of(model) == "linear":
        module.get_submodule("1").register_parameter("bias", None)
    return module


def default_model(data: Federation) -> str:
    shape = data.example_shape
    if data.task == SEQUENCE and not (data.vocabulary and shape == data.labels.shape[1:]):
        raise InputError(
            "y was read as a token for each position, but x is not tokens of the same shape; "
            "load the data with task='multilabel' or task='regression', or pass your own model"
        )
    if data.task == SEQUENCE or data.is_text:
        return "char-gru"
    sides = shape[:2] if has_channels_last(shape) else shape[1:]
    return "convnet" if len(shape) == 3 and min(sides) >= SMALLEST_IMAGE else "mlp"


def has_channels_last(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and shape[2] <= MAX_CHANNELS_LAST < min(shape[:2])


def is_built_in(model: Model) -> bool:
    return name_of(model) in MODELS


def materialized(module: nn.Module, data: Federation, seed: int) -> nn.Module:
    """Let layers such as `nn.LazyLinear` find their shapes."""
    if any(map(nn.parameter.is_lazy, [*module.parameters(), *module.buffers()])):
        inputs = probe_inputs(module, data)
        module.eval()
        # If the model does not fit, the check that follows says why.
        with seeded_initialization(seed), suppress(Exception), torch.no_grad():
            module(inputs)
        module.train()
    return module


@contextmanager
def seeded_initialization(seed: int) -> Iterator[None]:
    number = int(generator(seed, Purpose.MODEL).integers(2**63))
    with seeded_globals(number):  # a factory may draw from NumPy too
        torch.default_generator.manual_seed(number)
        yield


def name_of(model: object) -> str:
    if isinstance(model, str):
        return Path(model).name if ".py" in model else model.lower()
    name = getattr(model, "__name__", type(model).__name__)
    return f"{name}()" if name in MODELS else name  # not to be taken for a reference network


def factory_of(text: str) -> Callable[..., nn.Module]:
    spec = parse_spec("model", text, NETWORKS, files=True)
    if spec.values and spec.factory in NETWORKS.values():
        raise InputError(f"{spec.subject}: the built-in models take no parameters")
    return partial(spec.factory, **spec.values) if spec.values else spec.factory


def _arguments(factory: Callable[..., Any], offered: dict[str, Any], **more: Any) -> dict[str, Any]:
    """Give a factory the facts that it asks for by name; of `more`, those without a default."""
    signature = inspect.signature(factory)
    required = {name for name, it in signature.parameters.items() if it.default is it.empty}
    wanted = {name: value for name, value in offered.items() if name in signature.parameters}
    wanted |= {name: value for name, value in more.items() if name in required}
    try:
        signature.bind(**wanted)
    except TypeError as error:
        raise InputError(
            f"{name_of(factory)} is {error}; a model factory may ask for "
            "shape (of one example), features (their number), outputs, vocabulary and task"
        ) from error
    return wanted
