"""Wasserstein-robust logistic regression against skwdro: the same optimum, and the time to it.

    python -m benchmarks.wasserstein

Both get the same radius, epsilon, sigma and optimiser. Each solution is scored by quadrature,
which is exact here. Exits with 1 if they disagree.
"""

import copy
import sys
import time
from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
import torch
from scipy.optimize import minimize, minimize_scalar
from scipy.special import logsumexp
from skwdro.torch import robustify
from torch import Tensor, nn
from torch.nn import functional

from fedrobust.models.loss import Loss
from fedrobust.objectives import Batch, Wasserstein

RADIUS, EPSILON, SAMPLES, STEPS = 0.3, 0.05, 10, 600
TOLERANCE = 0.002


class Logistic(nn.Module):
    """Features come multiplied by their label's sign, so that labels stay as they are."""

    def forward(self, margins: Tensor, *_: Tensor) -> Tensor:
        return functional.softplus(-margins)


def descend(parameters: Iterable[Tensor], loss: Callable[[], Tensor]) -> float:
    optimizer = torch.optim.Adam(parameters, 0.05)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    started = time.perf_counter()
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
        schedule.step()
    return time.perf_counter() - started


def exact_value(weights: np.ndarray, x: np.ndarray, sigma: float) -> float:
    """The loss varies along the weights only; the other directions integrate in closed form."""
    nodes, masses = np.polynomial.hermite_e.hermegauss(60)

    def dual(multiplier: float) -> float:
        narrowing = 1 + 2 * multiplier * sigma**2 / EPSILON
        margins = (x @ weights)[:, None] + np.linalg.norm(weights) * sigma / narrowing**0.5 * nodes
        soft = logsumexp(np.logaddexp(0, -margins) / EPSILON, 1, masses / masses.sum()).mean()
        return multiplier * RADIUS**2 + EPSILON * (soft - x.shape[1] / 2 * np.log(narrowing))

    return minimize_scalar(dual, bounds=(0, 50)).fun


def race(examples: int, features: int) -> bool:
    torch.manual_seed(0)
    x, sigma = torch.randn(examples, features) + features**-0.5, RADIUS / features**0.5
    start, data = nn.Linear(features, 1, bias=False), x.double().numpy()

    def ours(model: nn.Module) -> float:
        objective = Wasserstein(RADIUS, EPSILON, sigma=sigma, samples=SAMPLES)
        batch = Batch(x, torch.zeros(examples), loss=Loss(Logistic()))
        return descend(model.parameters(), lambda: objective(model, batch))

    def theirs(samples: int, importance: bool, model: nn.Module) -> float:
        dual = robustify(
            Logistic(), model, torch.tensor(RADIUS), x, None,
            n_samples=samples, epsilon=EPSILON, sigma=sigma, adapt=None, imp_samp=importance,
        )  # fmt: skip
        return descend(dual.parameters(), lambda: dual(x))

    contenders: dict[str, Callable[[nn.Module], float]] = {
        f"fedrobust, {SAMPLES} draws": ours,
        f"skwdro, {SAMPLES} draws": partial(theirs, SAMPLES, False),
        f"skwdro, {SAMPLES} draws, importance sampling": partial(theirs, SAMPLES, True),
        f"skwdro, {10 * SAMPLES} draws": partial(theirs, 10 * SAMPLES, False),
    }
    values, best = [], None
    for name, fit in contenders.items():
        seconds = fit(model := copy.deepcopy(start))
        weights = model.weight.detach().double().numpy()[0]
        best = best or minimize(exact_value, weights, (data, sigma), options={"maxiter": 3})
        values.append(exact_value(weights, data, sigma))
        distance = np.linalg.norm(weights - best.x) / np.linalg.norm(best.x)
        cells = f"{values[-1]:.5f} | {best.fun:.5f} | {distance:.1%} | {seconds:.1f}"
        print(f"| {examples:,} x {features} | {name} | {cells} |", flush=True)
    return abs(values[0] - min(values[1:])) <= TOLERANCE * values[0]


if __name__ == "__main__":
    print("| data | solver | value | optimum | weights off by | s |\n|---|---|--:|--:|--:|--:|")
    agreed = [race(200, 2), race(2000, 20)]
    sys.exit(not all(agreed))
