"""The settings of one training run, and the presets that name common ones."""

import math
from dataclasses import dataclass, fields, replace

from fedrobust.errors import InputError, require_choice, require_count, require_positive

MODELS = ("convnet", "linear", "mlp")
DEVICES = ("auto", "cpu", "cuda")
PRECISIONS = ("auto", "float32", "bf16")
LR_SCHEDULES = ("constant", "cosine", "step")
ROUNDS_PER_HALVING = 400


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What to train and for how long. Runs with equal settings share split, model and cohorts."""

    rounds: int
    users_per_round: int
    local_epochs: int = 1
    batch_size: int = 16
    lr: float = 0.1
    lr_schedule: str = "constant"
    test_fraction: float = 0.5
    validation_fraction: float = 0.0
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("rounds", "users_per_round", "local_epochs", "batch_size"):
            require_count(name, getattr(self, name))
        require_count("seed", self.seed, least=0)
        require_positive("lr", self.lr)
        require_choice("lr_schedule", self.lr_schedule, LR_SCHEDULES)
        require_positive("test_fraction", self.test_fraction, most=1)
        if not 0 <= self.validation_fraction < 1 - self.test_fraction:
            raise InputError(
                "validation_fraction must be at least 0, and with test_fraction add up to less "
                f"than 1; got {self.validation_fraction} and {self.test_fraction}"
            )
        for field in fields(self):  # NumPy's scalars cannot go into a Flower message
            if field.type in (int, float):
                object.__setattr__(self, field.name, field.type(getattr(self, field.name)))

    def lr_at(self, round: int) -> float:
        """Return the local learning rate of a round, counted from 1."""
        if self.lr_schedule == "cosine":
            return self.lr * (1 + math.cos(math.pi * (round - 1) / self.rounds)) / 2
        if self.lr_schedule == "step":
            return self.lr * 0.5 ** ((round - 1) // ROUNDS_PER_HALVING)
        return self.lr


_QUICK = Settings(rounds=200, users_per_round=20, lr=0.4, lr_schedule="cosine")
_PAPER = Settings(rounds=1000, users_per_round=100, lr=0.32, lr_schedule="step")

# Preset, then model. The paper has no MLP, so the MLP follows its ConvNet protocol.
PRESETS = {
    "quick": {"convnet": _QUICK, "linear": replace(_QUICK, lr=0.8), "mlp": _QUICK},
    "paper": {
        "convnet": _PAPER,
        "linear": replace(_PAPER, rounds=3000, batch_size=32, lr=1.0, lr_schedule="constant"),
        "mlp": _PAPER,
    },
}
