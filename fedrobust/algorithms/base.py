"""The interface that built-in and users' local algorithms share.

A model is one flat float32 vector here: its trainable parameters, and then its buffers. What
belongs to users has a row for each, so that one text serves every training path.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from fedrobust.models.state import buffers, trainable

State = dict[str, Tensor]


class Layout:
    """Where a module's tensors lie in the flat vector."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def positions(self, layers: Iterable[nn.Module]) -> Tensor:
        """Return those of these layers' trainable parameters and buffers."""
        chosen = {id(it) for layer in layers for it in (*layer.parameters(), *layer.buffers())}
        tensors = *trainable(self.module).values(), *buffers(self.module).values()
        masks = [torch.full((it.numel(),), id(it) in chosen) for it in tensors]
        return torch.cat(masks).nonzero().flatten()


class Users(ABC):
    """Some of a round's users.

    Attributes:
        model: The round's model, which must not be changed in place.
        state: What each of them has kept. What it holds after `update` is kept in turn.
        mean: For each name in the algorithm's `averaged`, the users' mean of that entry.
        lr: The round's local rate.
    """

    model: Tensor
    state: State
    mean: State
    lr: float

    @property
    @abstractmethod
    def steps(self) -> Tensor:
        """How many local steps each takes in one call of `train`, as a column."""

    @abstractmethod
    def train(
        self, start: Tensor | None = None, *, pull: float = 0.0, correction: Tensor | None = None
    ) -> Tensor:
        """Run everybody's local epochs, and return the models that they end with.

        Args:
            start: Their models to begin with. By default, the round's.
            pull: Adds `pull * (parameters - model)` to each gradient.
            correction: Is added to each gradient.
        """


class LocalAlgorithm:
    """By default, a user trains the round's model and keeps nothing. Override what differs.

    Keep nothing in attributes between rounds: workers have copies of their own.

    Attributes:
        averaged: Entries of the state, which must start at zero, whose mean users are told. It is
            weighted as their updates are.
    """

    averaged: tuple[str, ...] = ()

    def setup(self, layout: Layout) -> None:
        """Look at the model's structure, before anything else is called."""

    def init(self, model: Tensor) -> State:
        """Return one user's state, when they are first drawn."""
        return {}

    def start(self, model: Tensor, state: State) -> Tensor:
        """Return the models that users hold when a round begins. Rules see the losses of these."""
        return model

    def update(self, users: Users) -> Tensor:
        """Return the models that users send back."""
        return users.train(self.start(users.model, users.state))

    def personalize(self, model: Tensor, state: State) -> Tensor:
        """Return the models that users are scored with."""
        return self.start(model, state)


def has_own(algorithm: LocalAlgorithm | None, *methods: str) -> bool:
    kind = type(algorithm or LocalAlgorithm())
    return any(getattr(kind, it) is not getattr(LocalAlgorithm, it) for it in methods)


def is_personal(algorithm: LocalAlgorithm | None) -> bool:
    return has_own(algorithm, "start", "personalize")
