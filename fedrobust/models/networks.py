"""The reference networks."""

import math

import torch
from torch import nn

from fedrobust.errors import InputError, require_choice
from fedrobust.randomness import Purpose, generator
from fedrobust.settings import MODELS


def convnet(shape: tuple[int, ...], classes: int) -> nn.Module:
    """The ConvNet of Laguel et al. (2021): 115,646 parameters on FEMNIST."""
    if len(shape) != 3 or min(shape[1:]) < 16:
        raise InputError(
            f"convnet needs images of shape (channels, 16 or more, 16 or more); got {shape}. "
            "Try linear or mlp"
        )
    channels, height, width = shape
    return nn.Sequential(
        nn.Conv2d(channels, 32, 5),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(32, 64, 5),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(64 * (height // 4 - 3) * (width // 4 - 3), classes),
    )


def linear(shape: tuple[int, ...], classes: int) -> nn.Module:
    """The same paper's softmax regression: no bias, starting from zero."""
    layer = nn.Linear(math.prod(shape), classes, bias=False)
    nn.init.zeros_(layer.weight)
    return nn.Sequential(nn.Flatten(), layer)


def mlp(shape: tuple[int, ...], classes: int) -> nn.Module:
    """Two hidden layers of 200 units."""
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(math.prod(shape), 200),
        nn.ReLU(),
        nn.Linear(200, 200),
        nn.ReLU(),
        nn.Linear(200, classes),
    )


def reference_network(name: str, shape: tuple[int, ...], classes: int, seed: int) -> nn.Module:
    """Build a network by name, leaving PyTorch's global generator as it was."""
    require_choice("model", name, MODELS)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(generator(seed, Purpose.MODEL).integers(2**63)))
        return {"convnet": convnet, "linear": linear, "mlp": mlp}[name](shape, classes)
