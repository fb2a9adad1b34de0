"""The reference networks."""

import math
from collections.abc import Callable

from torch import Tensor, nn

from fedrobust.data.labels import SEQUENCE
from fedrobust.errors import InputError

SMALLEST_IMAGE = 16

Norm = Callable[[int], nn.Module]


def convnet(shape: tuple[int, ...], outputs: int) -> nn.Module:
    """The ConvNet of Laguel et al. (2021): 115,646 parameters on FEMNIST."""
    _require_images("convnet", shape)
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


def cifar_cnn(shape: tuple[int, ...], outputs: int) -> nn.Module:
    """The CNN with dropout of Reddi et al. and of pfl: 1,626,442 parameters on CIFAR-10."""
    _require_images("cifar-cnn", shape)
    channels, height, width = shape
    return nn.Sequential(
        nn.Conv2d(channels, 32, 3),
        nn.ReLU(),
        nn.Conv2d(32, 64, 3),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Dropout(0.25),
        nn.Flatten(),
        nn.Linear(64 * (height // 2 - 2) * (width // 2 - 2), 128),
        nn.ReLU(),
        nn.Dropout(0.5),
        nn.Linear(128, outputs),
    )


class ResidualBlock(nn.Module):
    """A block that widens its input also halves its side."""

    def __init__(self, inputs: int, outputs: int, norm: Norm) -> None:
        super().__init__()
        stride = 1 if inputs == outputs else 2
        self.branch = nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False),
            norm(outputs),
            nn.ReLU(),
            nn.Conv2d(outputs, outputs, 3, padding=1, bias=False),
            norm(outputs),
        )
        self.shortcut: nn.Module = nn.Identity()
        if inputs != outputs:
            projection = nn.Conv2d(inputs, outputs, 1, stride, bias=False)
            self.shortcut = nn.Sequential(projection, norm(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return (self.branch(x) + self.shortcut(x)).relu()


def group_norm(channels: int) -> nn.Module:
    return nn.GroupNorm(2, channels)


def resnet(
    shape: tuple[int, ...],
    outputs: int,
    norm: Norm = group_norm,
    widths: tuple[int, ...] = (16, 32, 64),
    blocks_per_width: int = 3,
) -> nn.Module:
    """By default, the ResNet-20 of He et al. for small images, with two groups in each norm."""
    _require_images("a ResNet", shape)
    inputs = widths[0]
    layers = [nn.Conv2d(shape[0], inputs, 3, padding=1, bias=False), norm(inputs), nn.ReLU()]
    for width in widths:
        for _ in range(blocks_per_width):
            layers.append(ResidualBlock(inputs, width, norm))
            inputs = width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, outputs))


class CharacterGru(nn.Module):
    """The Shakespeare model of Laguel et al.: an embedding of 8, and one GRU layer of 128.

    It answers at every position for a sequence of targets, and otherwise at the last.
    """

    def __init__(self, vocabulary: int, outputs: int, task: str) -> None:
        super().__init__()
        if not vocabulary:
            raise InputError("char-gru needs rows of integer tokens")
        self.embedding = nn.Embedding(vocabulary, 8)
        self.gru = nn.GRU(8, 128, batch_first=True)
        self.out = nn.Linear(128, outputs)
        self._answers_throughout = task == SEQUENCE

    def forward(self, tokens: Tensor) -> Tensor:
        states, _ = self.gru(self.embedding(tokens))
        return self.out(states if self._answers_throughout else states[:, -1])


def _require_images(name: str, shape: tuple[int, ...]) -> None:
    if len(shape) != 3 or min(shape[1:]) < SMALLEST_IMAGE:
        raise InputError(
            f"{name} needs images of shape (channels, 16 or more, 16 or more); got {shape}. "
            "Try linear or mlp"
        )
