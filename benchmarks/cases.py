"""What is timed: the cases, and the work that all contenders share in each."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import save_model
from torch import nn
from torch.nn import functional

import fedrobust
from benchmarks.nets import NETS
from fedrobust.aggregators.sampling import draw_cohort
from fedrobust.data.federation import Federation, Indices
from fedrobust.data.scaling import PIXELS, ScalingKind, fit_scaling, take_totals
from fedrobust.data.split import TEST, TRAIN, split_users
from fedrobust.models.building import build_model
from fedrobust.settings import PAPER_MODELS, Settings

CHECKED_USERS = 60


@dataclass(frozen=True)
class Case:
    """Peers ship no robust rule, so they run FedAvg whatever `strategy` says.

    With `planned_rounds`, fedrobust sets up for a run of that length, and stops after `rounds`.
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

    @property
    def settings(self) -> Settings:
        rounds = self.planned_rounds or self.rounds
        return Settings(
            rounds=rounds,
            users_per_round=self.users,
            batch_size=self.batch_size,
            lr=0.32 if self.model == "convnet" else 0.1,
            split="users",
            test_fraction=self.test_fraction,
            evaluate_every=self.evaluate_every or rounds + 1,
        )

    def network(self) -> nn.Module:
        if self.model in PAPER_MODELS:
            return build_model(self.model, (1, 28, 28), 62, seed=0)
        torch.manual_seed(0)
        return NETS[self.model]()

    def __str__(self) -> str:
        if self.evaluation:
            return f"{self.model}, evaluation of all users"
        rule = "" if self.strategy == "fedavg" else f", {self.strategy}"
        return f"{self.model}, {self.users} users, batch {self.batch_size}{rule}"


STOCK = "flower.FedAvg:fraction_evaluate=0"
PAPER = Case(rounds=8)
# pfl's benchmark has 1,000 training users of 50 images, and 10,000 test images.
CIFAR = Case("cifar-cnn", users=50, batch_size=10, test_fraction=1 / 6)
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
}


@dataclass(frozen=True)
class Work:
    """The users and cohorts that fedrobust will draw, already scaled, for the other contenders.

    It holds only those users and a few test users, and numbers them from 0.
    """

    inputs: NDArray[np.float32]
    labels: Indices
    offsets: Indices
    cohorts: Indices
    checked: Indices

    @staticmethod
    def save(data: Federation, case: Case, folder: Path) -> None:
        sides = split_users(data.sizes, case.settings)
        training, checked = sides[TRAIN].users, sides[TEST].users[:CHECKED_USERS]
        rounds = range(1, case.rounds + 1)
        cohorts = training[[draw_cohort(len(training), case.settings, number) for number in rounds]]
        module = case.network()
        if case.evaluation:
            cohorts = np.tile(np.arange(len(data.users)), (case.rounds, 1))
            # An untrained model would have the same loss on any data, right or wrong.
            module = fedrobust.simulate(
                data, module, rounds=50, lr=case.settings.lr, workers=0, progress=False
            ).model
        save_model(module, str(folder / "model"))
        totals = take_totals(data, [data.rows(training)])
        scaling = fit_scaling(ScalingKind(PIXELS), data.example_shape, [totals])
        positions = np.union1d(cohorts, checked)
        kept = data.select(positions)
        cohorts, checked = np.searchsorted(positions, cohorts), np.searchsorted(positions, checked)
        work = Work(scaling(kept.features), kept.labels, kept.offsets, cohorts, checked)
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
    def test_loss(self, module: nn.Module, device: str) -> float:
        """Return the mean loss of a few test users, by which contenders are compared."""
        module.to(device).eval()
        users = (self.user(position, device) for position in self.checked)
        return float(np.mean([functional.cross_entropy(module(x), y).item() for x, y in users]))
