"""The server's optimiser, which treats a round's combined update as a step of descent."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedrobust._util.devices import is_on_device, library_of, like
from fedrobust._util.errors import require_between, require_choice, require_positive
from fedrobust.aggregators.base import Updates

DEFAULT_RATES = {"sgd": 1.0, "momentum": 0.3, "adam": 0.01, "yogi": 0.01}
BETA2 = 0.99
EPSILON = 1e-4


@dataclass
class ServerOptimizer:
    """SGD, heavy-ball momentum, or the Adam and Yogi of Reddi et al., without bias correction.

    Reddi et al., "Adaptive Federated Optimization".

    >>> optimizer = ServerOptimizer("momentum", lr=1.0, momentum=0.5)
    >>> [optimizer.step(np.zeros(1), np.ones(1)) for _ in range(3)]
    [array([1.]), array([1.5]), array([1.75])]
    """

    kind: str = "sgd"
    lr: float | None = None
    momentum: float = 0.9
    state: dict[str, Updates] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        require_choice("server_optimizer", self.kind, tuple(DEFAULT_RATES))
        if self.lr is not None:
            require_positive("server_lr", self.lr)
        require_between("server_momentum", self.momentum, 0, 0.9999)

    @property
    def is_plain(self) -> bool:
        return self.kind == "sgd" and self.lr in (None, 1)

    @np.errstate(over="ignore", invalid="ignore")
    def step(self, parameters: Updates, update: Updates, decay: float = 1.0) -> Updates | None:
        """Return the new parameters, or None, with the state untouched, if they are not finite."""
        state: dict[str, Any] = {}
        direction: Any = update
        library = library_of(update)
        self.state = {name: like(moment, update) for name, moment in self.state.items()}
        if self.kind == "momentum":
            direction = state["mean"] = self.momentum * self.state.get("mean", 0) + update
        elif self.kind != "sgd":
            mean = self.momentum * self.state.get("mean", 0) + (1 - self.momentum) * update
            squares, square = self.state.get("squares", 0), update * update
            pull = (
                square - squares if self.kind == "adam" else square * library.sign(square - squares)
            )
            state = {"mean": mean, "squares": squares + (1 - BETA2) * pull}
            direction = mean / (library.sqrt(state["squares"]) + EPSILON)
        moved = parameters + decay * (self.lr or DEFAULT_RATES[self.kind]) * direction
        # An update on a GPU lies among users' finite changes, so a plain step needs no wait for it.
        if not (self.is_plain and is_on_device(update)):
            finite = [library.isfinite(array).all() for array in (moved, *state.values())]
            if not library.stack(finite).all():
                return None
        self.state = state
        return moved
