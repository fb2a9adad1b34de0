"""The reference networks."""

import math

from torch import nn

from fedrobust.errors import InputError

SMALLEST_IMAGE = 16


def convnet(shape: tuple[int, ...], outputs: int) -> nn.Module:
    """The ConvNet of Laguel et al. (2021): 115,646 parameters on FEMNIST."""
    if len(shape) != 3 or min(shape[1:]) < SMALLEST_IMAGE:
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
        nn.Linear(64 * (height // 4 - 3) * (width // 4 - 3), outputs),
    )


def linear(shape: tuple[int, ...], outputs: int) -> nn.Module:
    """Softmax or linear regression, starting from zero. On images it is the same paper's."""
    # The paper's has no bias. On a few centred features, only a bias learns that a class is rare.
    layer = nn.Linear(math.prod(shape), outputs, bias=len(shape) == 1)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return nn.Sequential(nn.Flatten(), layer)


def mlp(shape: tuple[int, ...], outputs: int) -> nn.Module:
    """Two hidden layers of 200 units."""
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(math.prod(shape), 200),
        nn.ReLU(),
        nn.Linear(200, 200),
        nn.ReLU(),
        nn.Linear(200, outputs),
    )
