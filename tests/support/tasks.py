"""A small data set, model and plain PyTorch loss for each task."""

from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import fedrobust as fr

SIZES = [7, 12, 4, 7, 9, 7, 3, 7]
VOCABULARY, LENGTH = 7, 5


class Job(NamedTuple):
    """The rows are shuffled, as users give them. `loss` takes the model, x and y."""

    x: Any
    y: np.ndarray
    users: np.ndarray
    task: str | None
    model: nn.Module
    loss: Any

    def data(self, **options):
        return fr.Federation.from_arrays(self.x, self.y, self.users, task=self.task, **options)

    def tensors(self, rows):
        if isinstance(self.x, dict):
            x = {name: torch.from_numpy(values[rows]) for name, values in self.x.items()}
        else:
            x = torch.from_numpy(self.x[rows])
        return x, torch.from_numpy(self.y[rows])


class Masked(nn.Module):
    """Takes keywords and returns `logits`, as Hugging Face's models do."""

    def __init__(self):
        super().__init__()
        self.embedding, self.out = nn.Embedding(VOCABULARY, 4), nn.Linear(6, 3)

    def forward(self, *, input_ids, mask, extra):
        assert (input_ids.dtype, mask.dtype) == (torch.int64, torch.bool)
        pooled = (self.embedding(input_ids) * mask[..., None]).sum(1)
        return SimpleNamespace(logits=self.out(torch.cat([pooled, extra], dim=1).tanh()))


def job(name):
    random = np.random.default_rng(0)
    torch.manual_seed(0)
    users = random.permutation(np.repeat(np.arange(len(SIZES)), SIZES))
    x = random.normal(size=(len(users), 6)).astype(np.float32)
    amounts = x[:, :3] * [1, 2, 3] + random.normal(size=(len(users), 3))
    tokens = random.integers(VOCABULARY, size=(len(users), LENGTH))
    real = np.arange(LENGTH) < random.integers(1, LENGTH + 1, (len(users), 1))
    mlp = nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 3))
    if name == "sequence":
        model = nn.Sequential(nn.Embedding(VOCABULARY, 4), nn.Tanh(), nn.Linear(4, VOCABULARY))
        y = np.where(real, (tokens + 1) % VOCABULARY, -100)
        return Job(tokens, y, users, None, model, _token_loss)
    if name == "multilabel":
        return Job(x, (amounts > 0.5).astype(int), users, name, mlp, _label_loss)
    if name == "amounts":
        return Job(x, amounts.astype(np.float32), users, None, mlp, _squared_loss)
    if name == "keywords":
        inputs = {"input_ids": tokens, "mask": real, "extra": x[:, :2]}
        return Job(inputs, amounts.argmax(1), users, None, Masked(), _keyword_loss)
    return Job(x, amounts.argmax(1), users, None, mlp, _class_loss)


def _token_loss(model, x, y):
    return functional.cross_entropy(model(x).transpose(1, 2), y)


def _label_loss(model, x, y):
    return functional.binary_cross_entropy_with_logits(model(x), y.float())


def _squared_loss(model, x, y):
    return functional.mse_loss(model(x), y)


def _keyword_loss(model, x, y):
    return functional.cross_entropy(model(**x).logits, y)


def _class_loss(model, x, y):
    return functional.cross_entropy(model(x), y)


NAMES = ("classes", "sequence", "multilabel", "amounts", "keywords")
