"""Prints a digest of the model and of `users.csv` for seeded runs that cover each way of training.

Run it before and after a change that should alter no result, on one machine, and compare the lines.
"""

import hashlib
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

import fedrobust as fr


def with_dropout(features: int, outputs: int) -> nn.Module:
    layers = nn.Linear(features, 16), nn.Dropout(0.1), nn.Tanh(), nn.Linear(16, outputs)
    return nn.Sequential(nn.Flatten(), *layers)


def with_batch_norm(outputs: int) -> nn.Module:
    layers = nn.Conv2d(1, 4, 5, stride=3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(4 * 8 * 8, outputs))


CASES: dict[str, dict[str, Any]] = {
    "fused, fedavg": {"model": "convnet"},
    "fused, minmax, Adam": {"model": "convnet", "aggregator": "minmax", "server_optimizer": "adam"},
    "fused, median, faults": {"model": "linear", "aggregator": "median", "user_dropout": 0.2},
    "fused, augmented, averaged": {"model": "linear", "augment": 0.05, "average_last": 0.5},
    "batched, minmax": {"model": with_dropout, "aggregator": "minmax", "momentum": 0.5},
    "loop, minmax, Adam": {
        "model": with_batch_norm,
        "aggregator": "minmax",
        "server_optimizer": "adam",
    },
    "loop, objective": {"model": "linear", "objective": "pgd:epsilon=0.1,steps=2"},
    "within, patience": {
        "model": "linear",
        "split": "within",
        "validation_fraction": 0.2,
        "patience": 2,
        "evaluate_every": 1,
    },
    "Ray, minmax": {"model": "convnet", "aggregator": "minmax", "workers": 2},
    "stock FedAdam": {"model": "linear", "aggregator": "flower.FedAdam"},
    "stock Krum, loop": {"model": with_batch_norm, "aggregator": "flower.Krum"},
}


def main() -> None:
    data = fr.load("glyphs").select(np.arange(48))
    for name, options in CASES.items():
        common: dict[str, Any] = {
            "rounds": 6,
            "users_per_round": 8,
            "workers": 0,
            "progress": False,
            "seed": 1,
        }
        with tempfile.TemporaryDirectory() as out:
            result = fr.simulate(data, out=out, **common | options)
            files = next(Path(out).glob("runs/*/model.safetensors")), Path(out, "users.csv")
            digests = (hashlib.sha256(file.read_bytes()).hexdigest()[:16] for file in files)
            print(*digests, f"{name} ({result.summary['training_path'].partition(',')[0]})")


if __name__ == "__main__":
    main()
