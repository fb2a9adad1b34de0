"""Kinds of model that users bring, at any width, with data to match. The tests use them too."""

from collections.abc import Callable

import numpy as np
import torch
from torch import nn

from fedrobust.data.federation import Federation

CLASSES, FEATURES, SIDE, LENGTH, VOCABULARY = 5, 20, 16, 12, 50


def mlp(width: int, *between: nn.Module) -> nn.Module:
    return nn.Sequential(nn.Linear(FEATURES, width), nn.ReLU(), *between, nn.Linear(width, CLASSES))


def convnet(width: int, *after: nn.Module) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(3, width // 2, 3, padding=1, bias=False), *after, nn.ReLU(), nn.MaxPool2d(2),
        nn.Conv2d(width // 2, width, 3, stride=2, padding=1), nn.ReLU(),
        nn.Flatten(), nn.Linear(width * (SIDE // 4) ** 2, CLASSES),
    )  # fmt: skip


def frozen(width: int) -> nn.Module:
    return mlp(width, nn.Linear(width, width).requires_grad_(False), nn.ReLU())


def tied(width: int) -> nn.Module:
    first, second = nn.Linear(width, width), nn.Linear(width, width)
    second.weight = first.weight
    return mlp(width, first, nn.Tanh(), second)


class Lstm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width, padding_idx=0)
        self.lstm, self.out = nn.LSTM(width, width, batch_first=True), nn.Linear(width, CLASSES)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.out(self.lstm(self.embedding(tokens))[0][:, -1])


class Transformer(nn.Module):
    positions: torch.Tensor

    def __init__(self, width: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.register_buffer("positions", torch.randn(LENGTH, width))
        self.layer = nn.TransformerEncoderLayer(width, 2, 2 * width, dropout, batch_first=True)
        self.out = nn.Linear(width, CLASSES)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.out(self.layer(self.embedding(tokens) + self.positions).mean(dim=1))


# By name: what builds it from a width, and the shape of its examples.
ZOO: dict[str, tuple[Callable[[int], nn.Module], tuple[int, ...]]] = {
    "MLP": (mlp, (FEATURES,)),
    "MLP with dropout": (lambda width: mlp(width, nn.Dropout(0.2)), (FEATURES,)),
    "MLP with a frozen layer": (frozen, (FEATURES,)),
    "MLP with tied weights": (tied, (FEATURES,)),
    "ConvNet with strides": (convnet, (3, SIDE, SIDE)),
    "ConvNet with BatchNorm": (lambda it: convnet(it, nn.BatchNorm2d(it // 2)), (3, SIDE, SIDE)),
    "embedding and LSTM": (Lstm, (LENGTH,)),
    "transformer": (Transformer, (LENGTH,)),
    "transformer with dropout": (lambda width: Transformer(width, 0.1), (LENGTH,)),
}


def example(name: str, width: int, sizes: list[int]) -> tuple[nn.Module, Federation]:
    """Return a seeded model, and users of these sizes whose labels can be learned."""
    (build, shape), random = ZOO[name], np.random.default_rng(0)
    torch.manual_seed(0)
    labels = random.permutation(sum(sizes)) % CLASSES
    x = random.normal(size=(len(labels), *shape)) + random.normal(size=(CLASSES, *shape))[labels]
    if shape == (LENGTH,):
        x = (10 * labels[:, None] + random.integers(15, size=x.shape)) % VOCABULARY
    return build(width), Federation.from_arrays(x, labels, np.repeat(np.arange(len(sizes)), sizes))
