"""The settings of one training run. The command's flags are made from these fields."""

import math
from dataclasses import Field, dataclass, field, fields, replace
from typing import Any, get_args

from fedrobust._util.errors import require_between, require_choice, require_count, require_positive
from fedrobust.errors import InputError

PAPER_MODELS = ("convnet", "linear", "mlp")
MODELS = (*PAPER_MODELS, "cifar-cnn", "resnet-gn", "resnet-bn", "char-gru")
DEVICES = ("auto", "cpu", "cuda")
PRECISIONS = ("auto", "float32", "bf16")
SCHEDULES = ("constant", "cosine", "step")
SERVER_OPTIMIZERS = ("sgd", "momentum", "adam", "yogi")
LOCAL_OPTIMIZERS = ("sgd", "adam", "adamw")
ADAM_LR = 1e-3
# Of the leading metric, and of the error.
LEADING_STATISTICS = ("mean", "tail", "worst_decile")
STATISTICS = (*LEADING_STATISTICS, "mean_error", "p10_error", "p90_error", "worst_decile_error")
ROUNDS_PER_HALVING = 400
DEFAULT_COHORT = 20
SPLIT_KINDS = ("auto", "users", "within", "given")
SCALINGS = ("auto", "standard", "imagenet", "none")
# With fewer users than this, percentiles over half of them say little.
FEW_USERS = 20
DEFAULT_TEST_FRACTION = 0.5


def _setting(default: Any, help: str, **limits: Any) -> Any:
    """Numbers must be positive, unless `least` says otherwise. None switches a setting off."""
    return field(default=default, metadata={"help": help, **limits})


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What to train and for how long. Runs with equal settings share split, model and cohorts.

    Each field is a keyword of `simulate` and `sweep`, and with dashes a flag of the command. Its
    declaration gives its default, its meaning and its limits, as `fedrobust run --help` does.
    """

    rounds: int = _setting(100, "rounds of training")
    users_per_round: int | None = _setting(None, "the size of each round's cohort")
    sampler: str = _setting("uniform", "or size, poisson, power-of-choice, drfa, FILE.py:CLASS")

    local_epochs: int = _setting(1, "passes over a user's examples in a round")
    batch_size: int = _setting(16, "examples in a local step")
    local_optimizer: str = _setting("sgd", "starts afresh each round", choices=LOCAL_OPTIMIZERS)
    lr: float = _setting(0.1, "the local learning rate; with adam or adamw, by default 0.001")
    lr_schedule: str = _setting("constant", "step halves every 400 rounds", choices=SCHEDULES)
    momentum: float = _setting(0.0, "local momentum, from zero each round", least=0, most=0.9999)
    weight_decay: float = _setting(0.0, "local L2 penalty, or adamw's own decay", least=0)
    proximal_mu: float = _setting(0.0, "FedProx's pull towards the round's model", least=0)
    clip_norm: float | None = _setting(None, "the largest norm of a batch's gradient")
    max_local_steps: int | None = _setting(None, "the most steps a user takes in a round")
    augment: float = _setting(0.0, "random affine jitter of images, such as 0.05", least=0, most=1)
    crop: int = _setting(0, "shift images at random by up to this many pixels", least=0)
    flip: float = _setting(0.0, "the chance that an image is mirrored", least=0, most=1)
    objective: str | None = _setting(None, "finite-max, pgd, trades, wasserstein or renyi")
    algorithm: str | None = _setting(None, "scaffold, ditto, fedbn, fedper or FILE.py:CLASS")
    finetune_epochs: int = _setting(0, "each user's own passes before they are scored", least=0)
    finetune_lr: float | None = _setting(None, "by default a tenth of SGD's rate, or Adam's")

    clip_updates: float | None = _setting(None, "the largest norm of a user's update")
    combine: str | None = _setting(None, "median or trimmed-mean, in place of the weighted mean")

    server_optimizer: str = _setting("sgd", "applies a round's update", choices=SERVER_OPTIMIZERS)
    server_lr: float | None = _setting(None, "by default 1, 0.3 with momentum, or 0.01")
    server_lr_schedule: str = _setting("constant", "as for the local rate", choices=SCHEDULES)
    server_momentum: float = _setting(0.9, "for momentum, adam and yogi", least=0, most=0.9999)
    buffers: str = _setting(
        "auto", "combine buffers as the rule says, or by their mean", choices=("auto", "mean")
    )
    average_last: float = _setting(
        0.0, "average the models of this share of rounds", least=0, most=1
    )

    user_dropout: float = _setting(0.0, "the chance that a user never replies", least=0, most=0.99)
    stragglers: float = _setting(0.0, "the chance that a user stops early", least=0, most=1)
    corrupt: str | None = _setting(None, "some training users, as in random-labels:share=0.2")

    dp_epsilon: float | None = _setting(None, "train with user-level differential privacy")
    dp_noise: float | None = _setting(None, "or with this noise multiplier, and report epsilon")
    dp_delta: float | None = _setting(None, "by default 1e-5, or less for many users", most=0.5)
    dp_clip: float = _setting(1.0, "the largest norm of a user's update under privacy")

    split: str = _setting(
        "auto", "hold out users, examples, or the data's own test set", choices=SPLIT_KINDS
    )
    test_fraction: float | None = _setting(None, "the share held out, by default 0.5", most=1)
    validation_fraction: float = _setting(0.0, "the share held out for tuning", least=0, most=1)
    evaluate_every: int | None = _setting(None, "rounds between evaluations of all held-out users")
    patience: int | None = _setting(None, "stop after this many validations with no gain")
    stop_on: str = _setting("tail", "the statistic that patience watches", choices=STATISTICS)
    seed: int = _setting(0, "decides the split, the initial model and every draw", least=0)

    def __post_init__(self) -> None:
        for setting in fields(self):
            value = getattr(self, setting.name)
            if not (value is None and setting.default is None):
                _check(setting, value)
                # NumPy's scalars cannot go into a Flower message.
                object.__setattr__(self, setting.name, kind_of(setting)(value))
        if self.momentum and self.local_optimizer != "sgd":
            raise InputError(f"momentum is for sgd; {self.local_optimizer} has its own")
        if self.dp_epsilon and self.dp_noise:
            raise InputError("give dp_epsilon or dp_noise; each follows from the other")
        if self.split == "given" and self.test_fraction:
            raise InputError("the data's own split takes no test_fraction")
        if (self.test_fraction or 0) + self.validation_fraction >= 1:
            raise InputError(
                "validation_fraction and test_fraction must add up to less than 1; "
                f"got {self.validation_fraction} and {self.test_fraction}"
            )

    def with_split(self, users: int, has_own_split: bool) -> "Settings":
        """Fill in how data with this many users is split."""
        split = self.split
        if split == "auto" and has_own_split and not self.test_fraction:
            split = "given"
        elif split == "auto":
            split = "within" if users < FEW_USERS else "users"
        if split != "given":
            fraction = self.test_fraction or DEFAULT_TEST_FRACTION
            return replace(self, split=split, test_fraction=fraction)
        if not has_own_split:
            raise InputError("split is given, but the data came with no split of its own")
        return replace(self, split=split)

    @property
    def can_be_extended(self) -> bool:
        """Whether the first rounds are the same whatever the number of rounds."""
        schedules = self.lr_schedule, self.server_lr_schedule
        return not (self.average_last or self.dp_epsilon) and "cosine" not in schedules

    @property
    def is_private(self) -> bool:
        return bool(self.dp_epsilon or self.dp_noise)

    @property
    def finetuning_rates(self) -> list[float]:
        usual = self.lr / 10 if self.local_optimizer == "sgd" else self.lr
        return [self.finetune_lr or usual] * self.finetune_epochs

    @property
    def server_is_plain(self) -> bool:
        server = self.server_optimizer, self.server_lr or 1, self.server_lr_schedule
        return server == ("sgd", 1, "constant")

    def decay(self, schedule: str, round: int) -> float:
        """Return a schedule's factor in a round, counted from 1."""
        if schedule == "cosine":
            return (1 + math.cos(math.pi * (round - 1) / self.rounds)) / 2
        return 0.5 ** ((round - 1) // ROUNDS_PER_HALVING) if schedule == "step" else 1.0

    def lr_at(self, round: int) -> float:
        return self.lr * self.decay(self.lr_schedule, round)


# Runs are only comparable if they share these.
SHARED_SETTINGS = ("seed", "split", "test_fraction", "validation_fraction")
OWN_SETTINGS = tuple(field.name for field in fields(Settings) if field.name not in SHARED_SETTINGS)


def kind_of(setting: "Field[Any]") -> Any:
    """Return `int`, `float` or `str`."""
    return (get_args(setting.type) or [setting.type])[0]


def make_settings(values: dict[str, Any]) -> Settings:
    known = [setting.name for setting in fields(Settings)]
    for name in values:
        if name not in known:
            raise InputError(f"unknown setting {name!r}; the settings are: {', '.join(known)}")
    return Settings(**values)


def _check(setting: "Field[Any]", value: object) -> None:
    name, limits = setting.name, setting.metadata
    if "choices" in limits:
        require_choice(name, value, limits["choices"])
    elif kind_of(setting) is str:
        if not isinstance(value, str):
            raise InputError(f"{name} must be text, such as 'name:key=value'; got {value!r}")
    elif kind_of(setting) is int:
        require_count(name, value, limits.get("least", 1))
    elif "least" in limits:
        require_between(name, value, limits["least"], limits.get("most"))
    else:
        require_positive(name, value, limits.get("most"))
