"""Small versions of the networks that people train, each with users of awkward sizes."""

from functools import partial

import numpy as np
import torch
from torch import nn

import fedrobust as fr
from fedrobust.models import networks
from tests.support.data import random_federation

# In batches of 4: one example, a full batch, and last batches of one, two and three.
SIZES = [1, 4, 5, 10, 3]
TOKENS, LENGTH, SIDE = 11, 5, 8


def dropout_cnn(dropout):
    return nn.Sequential(
        nn.Conv2d(1, 3, 3), nn.ReLU(), nn.Conv2d(3, 4, 3), nn.ReLU(), nn.MaxPool2d(2),
        nn.Dropout(dropout), nn.Flatten(), nn.Linear(16, 8), nn.ReLU(), nn.Dropout(dropout),
        nn.Linear(8, 3),
    )  # fmt: skip


class Viewed(nn.Module):
    def forward(self, x):
        return x.view(len(x), -1)


def batchnorm_cnn(_):
    return nn.Sequential(
        nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.MaxPool2d(2),
        nn.Conv2d(3, 4, 2), nn.BatchNorm2d(4), nn.ReLU(), Viewed(), nn.Linear(16, 3),
    )  # fmt: skip


def resnet(norm, _):
    # With fewer channels, oneDNN's strided 1x1 convolution corrupts memory on AVX2.
    return networks.resnet((1, 28, 28), 3, norm, (8, 16), blocks_per_width=1)


class Transformer(nn.Module):
    """It predicts each next token, with its embedding as the last layer."""

    def __init__(self, dropout):
        super().__init__()
        self.embedding = nn.Embedding(TOKENS, 8)
        self.positions = nn.Parameter(torch.randn(LENGTH, 8))
        self.temperature = nn.Parameter(torch.tensor(1.0))
        self.layer = nn.TransformerEncoderLayer(8, 2, 12, dropout, batch_first=True)
        self.register_buffer("future", torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1))

    def forward(self, tokens):
        states = self.layer(self.embedding(tokens) + self.positions, self.future, is_causal=True)
        return states @ self.embedding.weight.T / self.temperature


class Recurrent(nn.Module):
    def __init__(self, kind, dropout):
        super().__init__()
        self.embedding, self.out = nn.Embedding(TOKENS, 3), nn.Linear(6, TOKENS)
        self.layers = kind(3, 6, 2, batch_first=True, dropout=dropout)

    def forward(self, tokens):
        return self.out(self.layers(self.embedding(tokens))[0])


IMAGE_MODELS = {
    "CNN with dropout": dropout_cnn,
    "CNN with BatchNorm": batchnorm_cnn,
    "ResNet with BatchNorm": partial(resnet, nn.BatchNorm2d),
    "ResNet with GroupNorm": partial(resnet, networks.group_norm),
}
TEXT_MODELS = {
    "transformer": Transformer,
    "LSTM": partial(Recurrent, nn.LSTM),
    "GRU": partial(Recurrent, nn.GRU),
}
MODELS = IMAGE_MODELS | TEXT_MODELS


def texts(sizes=SIZES):
    """Lines of any length, and a first user whose only line is all padding but one token."""
    random, count = np.random.default_rng(0), sum(sizes)
    x, y = random.integers(TOKENS, size=(2, count, LENGTH))
    lengths = np.r_[1, random.integers(1, LENGTH + 1, count - 1)]
    y[np.arange(LENGTH) >= lengths[:, None]] = -100
    return fr.Federation.from_arrays(x, y, np.repeat(np.arange(len(sizes)), sizes))


def small(name, dropout=0.0, sizes=SIZES):
    torch.manual_seed(0)
    data = texts(sizes) if name in TEXT_MODELS else random_federation(sizes, (1, SIDE, SIDE))
    return MODELS[name](dropout), data
