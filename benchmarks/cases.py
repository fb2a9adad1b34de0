"""What is timed: the cases, and the work that all contenders share in each."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional

import fedrobust
from benchmarks import text_nets
from benchmarks.nets import NETS
from fedrobust._util.indices import Indices
from fedrobust._util.randomness import user_keys
from fedrobust.aggregators.sampling import draw_cohort
from fedrobust.data.federation import Federation
from fedrobust.data.labels import CLASSIFICATION, SEQUENCE
from fedrobust.data.scaling import fit_scaling, scaling_kind, take_totals
from fedrobust.data.split import TEST, TRAIN, ExampleRange, Split, split_users
from fedrobust.models.building import build_model, seeded_initialization
from fedrobust.settings import MODELS, PAPER_MODELS, Settings

CHECKED_USERS = 60
TEXT_NETS = {"transformer": "Transformer", "char-lstm": "CharacterLstm", "lora": "lora"}


class DataSet(NamedTuple):
    """What a model is built for, and the columns to name if it is a table."""

    shape: tuple[int, ...]
    outputs: int
    vocabulary: int = 0
    task: str = CLASSIFICATION
    columns: Mapping[str, Any] = {}


# The last three are generated.
DATA_SETS = {
    "femnist": DataSet((1, 28, 28), 62),
    "cifar10": DataSet((3, 32, 32), 10),
    "shakespeare": DataSet((80,), 97, 97, SEQUENCE),
    "heart": DataSet((13,), 2),
    "sites": DataSet((13,), 2, columns={"user_column": "site", "target": "disease"}),
    "sentences": DataSet((24,), 2, 30_522),
    "posts": DataSet((20,), 10_004, 10_004, SEQUENCE),
}


@dataclass(frozen=True)
class Case:
    """Peers ship no robust rule, so they run FedAvg whatever `strategy` says.

    With `planned_rounds`, fedrobust sets up for a run of that length, and stops after `rounds`.
    `population` limits the data to this many users, because fedrobust ends by scoring them all.
    """

    model: str = "convnet"
    users: int = 100
    batch_size: int = 16
    strategy: str = "fedavg"
    evaluation: bool = False
    rounds: int = 4
    warm_up_rounds: int = 1
    planned_rounds: int | None = None
    test_fraction: float = 0.5
    evaluate_every: int | None = None
    data: str = "femnist"
    population: int | None = None
    split: str = "users"
    optimizer: str = "sgd"
    lr: float | None = None

    @property
    def settings(self) -> Settings:
        rounds = self.planned_rounds or self.rounds
        return Settings(
            rounds=rounds,
            users_per_round=self.users,
            batch_size=self.batch_size,
            local_optimizer=self.optimizer,
            lr=self.lr or (0.32 if self.model == "convnet" else 0.1),
            split=self.split,
            test_fraction=self.test_fraction,
            evaluate_every=self.evaluate_every or rounds + 1,
        )

    @property
    def data_set(self) -> DataSet:
        return DATA_SETS[self.data]

    @property
    def has_named_inputs(self) -> bool:
        return self.model == "lora"

    @property
    def model_spec(self) -> str:
        """The model as `--model` takes it."""
        if self.model in MODELS:
            return self.model
        return f"{text_nets.__file__}:{TEXT_NETS[self.model]}"

    def network(self) -> nn.Module:
        if self.model in NETS and self.model not in MODELS:
            torch.manual_seed(0)
            return NETS[self.model]()
        shape, outputs, vocabulary, task, _ = self.data_set
        if self.model == "lora":  # `build_model` would copy the backbone, and add to the memory
            with seeded_initialization(0):
                return text_nets.lora(outputs)
        return build_model(self.model_spec, shape, outputs, 0, vocabulary=vocabulary, task=task)

    def loss(self, module: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        """Return the mean over examples, or over the tokens that are not padding."""
        logits = module(**text_nets.with_mask(x)).logits if self.has_named_inputs else module(x)
        return functional.cross_entropy(logits.flatten(0, -2), y.flatten())

    def local_optimizer(self, parameters: Iterable[Tensor], lr: float) -> torch.optim.Optimizer:
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        if self.optimizer == "adamw":
            return torch.optim.AdamW(trained, lr, weight_decay=0, fused=True)
        return torch.optim.SGD(trained, lr)

    def __str__(self) -> str:
        if self.evaluation:
            return f"{self.model}, evaluation of all users"
        data = "" if self.data == "femnist" else f"{self.data}, "
        rule = "" if self.strategy == "fedavg" else f", {self.strategy}"
        return f"{data}{self.model}, {self.users} users, batch {self.batch_size}{rule}"


STOCK = "flower.FedAvg:fraction_evaluate=0"
PAPER = Case(rounds=8)
# pfl's benchmark has 1,000 training users of 50 images, and 10,000 test images.
CIFAR = Case("cifar-cnn", users=50, batch_size=10, test_fraction=1 / 6, data="cifar10")
_PLANNED = Case(rounds=6, planned_rounds=200, test_fraction=0.2)
_PLAYS = replace(_PLANNED, model="char-gru", data="shakespeare", lr=1.0)
_IMAGES = replace(CIFAR, rounds=6, planned_rounds=1500)
_RESNET = replace(_IMAGES, model="resnet-gn", population=24, lr=0.02)
_HOSPITALS = replace(
    _PLANNED, model="linear", batch_size=4, split="within", test_fraction=0.34, lr=0.02
)
_LORA = replace(
    _PLANNED, model="lora", data="sentences", batch_size=8, optimizer="adamw", lr=0.003,
    planned_rounds=50, population=15,
)  # fmt: skip
SUITES = {
    "paper": [PAPER, replace(PAPER, strategy="superquantile"), replace(PAPER, strategy="minmax")],
    "stock": [Case(), Case(strategy=STOCK), Case("linear"), Case("linear", strategy=STOCK)],
    "wide": [
        case
        for model in PAPER_MODELS
        for case in (
            Case(model, users=10, rounds=20),
            Case(model),
            Case(model, users=1000, rounds=3, test_fraction=0.25),
            Case(model, batch_size=10),
            Case(model, batch_size=64),
            Case(model, evaluation=True, rounds=3),
        )
    ],
    "untuned": [Case("lenet"), Case("vgg"), Case("tanh-mlp")],
    "rules": [Case(strategy=rule, rounds=6) for rule in ("tilted", "qfedavg", "median")],
    "field": [Case(model, rounds=3) for model in NETS if model.startswith(("cnn", "resnet"))],
    "cifar": [CIFAR],
    "workloads": [
        replace(_PLAYS, users=4, rounds=12),
        replace(_PLAYS, users=16),
        replace(_IMAGES, users=4, rounds=12, population=48),
        replace(_IMAGES, population=240),
        replace(_RESNET, users=4, rounds=12),
        replace(_RESNET, users=12),
        replace(_HOSPITALS, data="heart", users=4, rounds=20),
        replace(_HOSPITALS, data="sites", users=100),
        replace(_LORA, users=4),
        replace(_LORA, users=12),
    ],
    "sequences": [
        replace(_PLANNED, model="transformer", data="posts", users=12, population=20),
        replace(_PLAYS, model="char-lstm", users=6, population=20),
    ],
}


@dataclass(frozen=True)
class Work:
    """The users and cohorts that fedrobust will draw, already scaled, for the other contenders.

    It holds only those users' training examples and then a few test users, numbered from 0.
    """

    inputs: NDArray[Any]
    labels: Indices
    offsets: Indices
    cohorts: Indices
    checked: Indices

    @staticmethod
    def save(data: Federation, case: Case, folder: Path) -> None:
        sides = split_users(data.sizes, case.settings)
        training, test = sides[TRAIN], sides[TEST]
        totals = take_totals(data, [_rows(data, training)])
        scaling = fit_scaling(scaling_kind(data), data.example_shape, [totals])
        rounds = range(1, case.rounds + 1)
        cohorts = np.array([draw_cohort(len(training.users), case.settings, it) for it in rounds])
        module = case.network()
        if case.evaluation:
            training = everyone(data)
            cohorts = np.tile(training.users, (case.rounds, 1))
            # An untrained model would have the same loss on any data, right or wrong.
            module = fedrobust.simulate(
                data, module, rounds=50, lr=case.settings.lr, workers=0, progress=False
            ).model
        save_file(exchanged(module), folder / "model")

        drawn, checked = np.unique(cohorts), np.arange(min(CHECKED_USERS, len(test.users)))
        parts = training.select(drawn), test.select(checked)
        rows = np.concatenate([_rows(data, part) for part in parts])
        features = data.features[rows]
        work = Work(
            inputs=features.astype(np.int64) if case.data_set.vocabulary else scaling(features),
            labels=data.labels[rows],
            offsets=np.concatenate([[0], *(part.sizes for part in parts)]).cumsum(),
            cohorts=np.searchsorted(drawn, cohorts),
            checked=len(drawn) + checked,
        )
        for name, array in vars(work).items():
            np.save(folder / name, array)

    @staticmethod
    def open(folder: Path) -> "Work":
        return Work(
            *(np.load(folder / f"{name}.npy", mmap_mode="c") for name in Work.__annotations__)
        )

    def user(self, position: int, device: str) -> tuple[torch.Tensor, torch.Tensor]:
        rows = slice(self.offsets[position], self.offsets[position + 1])
        return torch.from_numpy(self.inputs[rows]).to(device), torch.from_numpy(
            self.labels[rows]
        ).to(device)

    @torch.no_grad()
    def test_loss(self, case: Case, module: nn.Module, device: str) -> float:
        """Return the mean loss of a few test users, by which contenders are compared."""
        module.to(device).eval()
        users = (self.user(position, device) for position in self.checked)
        return float(np.mean([case.loss(module, x, y).item() for x, y in users]))


def exchanged(module: nn.Module) -> dict[str, Tensor]:
    """Return what a server and its users must send each other: all but the frozen parameters."""
    state = module.state_dict(keep_vars=True)
    return {
        name: value.detach()
        for name, value in state.items()
        if value.requires_grad or not isinstance(value, nn.Parameter)
    }


def everyone(data: Federation) -> Split:
    return Split(np.arange(len(data.users)), data.sizes, ExampleRange())


def _rows(data: Federation, split: Split) -> Indices:
    return split.example_range.rows(data, split.users, user_keys(data.users[split.users]))[0]
