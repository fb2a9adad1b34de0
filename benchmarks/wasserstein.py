"""Wasserstein-robust logistic regression against skwdro: the same optimum, and the time to it.

    python -m benchmarks.wasserstein

Both get the same radius, epsilon, sigma and optimiser. Each solution is scored by quadrature,
which is exact here. Exits with 1 if they disagree.
"""

import sys
import time
from collections.abc import Callable, Iterable

import numpy as np
import torch
from scipy.optimize import minimize, minimize_scalar
from scipy.special import logsumexp
from skwdro.torch import robustify
from torch import Tensor, nn
from torch.nn import functional

from fedrobust.objectives import Batch, Wasserstein
from fedrobust.objectives.loss import Loss

RADIUS, EPSILON, SAMPLES, STEPS = 0.3, 0.05, 10, 600
TOLERANCE = 0.01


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
    ours, theirs = (nn.Linear(features, 1, bias=False) for _ in range(2))
    theirs.load_state_dict(ours.state_dict())
    objective = Wasserstein(RADIUS, EPSILON, sigma=sigma, samples=SAMPLES)
    batch = Batch(x, torch.zeros(examples), loss=Loss(Logistic()))
    peer = robustify(
        Logistic(), theirs, torch.tensor(RADIUS), x, None,
        n_samples=SAMPLES, epsilon=EPSILON, sigma=sigma, adapt=None, imp_samp=False,
    )  # fmt: skip
    seconds = (
        descend(ours.parameters(), lambda: objective(ours, batch)),
        descend(peer.parameters(), lambda: peer(x)),
    )
    data, found = (
        x.double().numpy(),
        [it.weight.detach().double().numpy()[0] for it in (ours, theirs)],
    )
    best = minimize(exact_value, found[0], (data, sigma), "L-BFGS-B", options={"maxiter": 3}).fun
    values = [exact_value(weights, data, sigma) for weights in found]
    gap = np.linalg.norm(found[0] - found[1]) / np.linalg.norm(found[1])
    print(
        f"| {examples:,} x {features} | {values[0]:.5f} | {values[1]:.5f} | {best:.5f} | {gap:.1%} "
        f"| {seconds[0]:.1f} | {seconds[1]:.1f} |",
        flush=True,
    )
    return abs(values[0] - values[1]) <= TOLERANCE * best


if __name__ == "__main__":
    print("| data | our value | skwdro's | polished | weights differ by | our s | skwdro's s |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    agreed = [race(200, 2), race(2000, 20)]
    sys.exit(not all(agreed))
