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
from fedrobust.aggregators.sampling import draw_cohort
from fedrobust.data.federation import Federation, Indices
from fedrobust.data.scaling import PIXELS, ScalingKind, fit_scaling, take_totals
from fedrobust.data.split import TEST, TRAIN, split_users
from fedrobust.models.building import build_model
from fedrobust.settings import MODELS, Settings

CHECKED_USERS = 60


@dataclass(frozen=True)
class Case:
    """Peers ship no robust rule, so they run FedAvg whatever `strategy` says."""

    model: str = "convnet"
    users: int = 100
    batch_size: int = 16
    strategy: str = "fedavg"
    evaluation: bool = False
    rounds: int = 4

    @property
    def settings(self) -> Settings:
        return Settings(
            rounds=self.rounds,
            users_per_round=self.users,
            batch_size=self.batch_size,
            lr=0.32 if self.model == "convnet" else 0.1,
            test_fraction=0.5 if self.users <= 300 else 0.25,
        )

    def network(self) -> nn.Module:
        if self.model in MODELS:
            return build_model(self.model, (1, 28, 28), 62, seed=0)
        torch.manual_seed(0)
        return {"lenet": LeNet, "vgg": small_vgg, "tanh-mlp": tanh_mlp}[self.model]()

    def __str__(self) -> str:
        if self.evaluation:
            return f"{self.model}, evaluation of all users"
        rule = f", {self.strategy}" * (self.strategy != "fedavg")
        return f"{self.model}, {self.users} users, batch {self.batch_size}{rule}"


STOCK = "flower.FedAvg:fraction_evaluate=0"
PAPER = Case(rounds=8)
SUITES = {
    "paper": [PAPER, replace(PAPER, strategy="superquantile"), replace(PAPER, strategy="minmax")],
    "stock": [Case(), Case(strategy=STOCK), Case("linear"), Case("linear", strategy=STOCK)],
    "wide": [
        case
        for model in MODELS
        for case in (
            Case(model, users=10, rounds=20),
            Case(model),
            Case(model, users=1000, rounds=3),
            Case(model, batch_size=10),
            Case(model, batch_size=64),
            Case(model, evaluation=True, rounds=3),
        )
    ],
    "untuned": [Case("lenet"), Case("vgg"), Case("tanh-mlp")],
}


class LeNet(nn.Module):
    """Written as tutorials write it, with functions in `forward`."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = nn.Conv2d(1, 6, 5, padding=2), nn.Conv2d(6, 16, 5)
        self.dense = nn.ModuleList([nn.Linear(400, 120), nn.Linear(120, 84), nn.Linear(84, 62)])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = functional.max_pool2d(functional.relu(self.first(x)), 2)
        x = functional.max_pool2d(functional.relu(self.second(x)), 2).reshape(x.size(0), -1)
        for layer in self.dense[:2]:
            x = functional.relu(layer(x))
        return self.dense[2](x)


def small_vgg() -> nn.Module:
    def conv(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU()]

    return nn.Sequential(
        *conv(1, 16), *conv(16, 16), nn.MaxPool2d(2), *conv(16, 48), nn.MaxPool2d(2),
        nn.Flatten(), nn.Linear(48 * 49, 62),
    )  # fmt: skip


def tanh_mlp() -> nn.Module:
    """The fused kernels do not cover this one."""
    return nn.Sequential(
        nn.Flatten(), nn.Linear(784, 64), nn.LayerNorm(64), nn.Tanh(), nn.Linear(64, 62)
    )


@dataclass(frozen=True)
class Work:
    """The users and cohorts that fedrobust will draw, already scaled, for the other contenders."""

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
        inputs = fit_scaling(ScalingKind(PIXELS), data.example_shape, [totals])(data.features)
        for name, array in vars(Work(inputs, data.labels, data.offsets, cohorts, checked)).items():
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
    def test_loss(self, module: nn.Module) -> float:
        """Return the mean loss of a few test users, by which contenders are compared."""
        users = (self.user(position, "cpu") for position in self.checked)
        return float(np.mean([functional.cross_entropy(module(x), y) for x, y in users]))
