"""Times a round of each kind of model, in one process, against a plain per-user PyTorch loop.

    python -m benchmarks.models

Rounds of the two alternate, on the same users. Exits with 1 if fedrobust is ever the slower.
"""

import argparse
import copy
import sys
import time
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import fedrobust
from benchmarks.zoo import ZOO, example
from fedrobust.runtime.placement import resolve_device

USERS, BATCH_SIZE, LR = 20, 16, 0.05


def plain_round(module: nn.Module, local: nn.Module, users: list[list[torch.Tensor]]) -> None:
    examples = sum(len(y) for _, y in users)
    total = {
        name: torch.zeros_like(it, dtype=torch.float) for name, it in module.state_dict().items()
    }
    for x, y in users:
        local.load_state_dict(module.state_dict())
        optimizer = torch.optim.SGD(local.parameters(), LR)
        for batch in torch.randperm(len(y), device=y.device).split(BATCH_SIZE):
            optimizer.zero_grad()
            functional.cross_entropy(local(x[batch]), y[batch]).backward()
            optimizer.step()
        for name, value in local.state_dict().items():
            total[name].add_(value, alpha=len(y) / examples)
    module.load_state_dict(total)
    float(total[name].sum())  # waits for a GPU


def race(name: str, width: int, rounds: int) -> tuple[float, float, str]:
    sizes = np.random.default_rng(0).integers(20, 150, 2 * USERS).tolist()
    (module, data), device = example(name, width, sizes), resolve_device("auto")
    options: dict[str, Any] = {"users_per_round": USERS, "lr": LR, "workers": 0, "progress": False}
    training = fedrobust.simulate(data, module, rounds=1, **options).weights["user"]
    users = [
        [
            torch.from_numpy(it[data.rows(user[None])]).to(device)
            for it in (data.features, data.labels)
        ]
        for user in training
    ]
    theirs, local, seconds = copy.deepcopy(module).to(device), copy.deepcopy(module).to(device), []

    def their_turn(_: object) -> None:
        started = time.perf_counter()
        plain_round(theirs, local, users)
        seconds.append(time.perf_counter() - started)

    summary = fedrobust.simulate(
        data, module, rounds=rounds, callbacks=[their_turn], **options
    ).summary
    return summary["seconds_per_round"], float(np.median(seconds)), summary["training_path"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", nargs="+", type=int, default=[16, 64, 128])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", default="", help="only the models whose name contains this")
    flags = parser.parse_args()
    print("| model | width | path | ms a round | plain loop | |\n|---|--:|---|--:|--:|--:|")
    slower = False
    for name, width in ((name, it) for name in ZOO if flags.only in name for it in flags.width):
        ours, theirs, path = race(name, width, flags.rounds)
        slower |= ours > theirs
        times = f"{1000 * ours:.1f} | {1000 * theirs:.1f} | {theirs / ours:.2f}x"
        print(f"| {name} | {width} | {path.partition(',')[0]} | {times} |", flush=True)
    return int(slower)


if __name__ == "__main__":
    sys.exit(main())
