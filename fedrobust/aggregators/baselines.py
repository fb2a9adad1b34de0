"""What federated training is compared with. They are given as strategies, but weigh nobody."""

from dataclasses import dataclass
from typing import Any

from fedrobust._util.errors import require_count

FEWEST_LOCAL_ROUNDS = 20
# These belong to federation, so a baseline runs without them.
WITHOUT_FEDERATION: dict[str, Any] = {
    "proximal_mu": 0.0,
    "user_dropout": 0.0,
    "stragglers": 0.0,
    "server_optimizer": "sgd",
    "server_lr": None,
    "server_lr_schedule": "constant",
    "sampler": "uniform",
    "algorithm": None,
    "finetune_epochs": 0,
    "combine": None,
    "clip_updates": None,
    "dp_epsilon": None,
    "dp_noise": None,
}


class Baseline:
    """Scored on the same rows as the federated runs beside it."""


@dataclass
class Local(Baseline):
    """Baseline: each user trains a model of their own, on their own examples only.

    Args:
        passes: How many rounds each takes. By default as many as they would be drawn for, but at
            least 20 if the run has that many. The rate's schedule is squeezed into them.
    """

    passes: int | None = None

    def __post_init__(self) -> None:
        if self.passes is not None:
            require_count("passes", self.passes)

    def passes_in(self, rounds: int, share_drawn: float) -> int:
        return self.passes or max(round(rounds * share_drawn), min(rounds, FEWEST_LOCAL_ROUNDS))


@dataclass
class Central(Baseline):
    """Baseline: one model trains on everybody's examples, pooled and mixed."""


@dataclass
class Constant(Baseline):
    """Baseline: the training examples' frequencies of classes, or their median, for everyone."""
