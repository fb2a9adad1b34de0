"""A short run, and reading what it leaves."""

import csv
from pathlib import Path

import torch

import fedrobust as fr


def quietly(data, model="linear", aggregator="fedavg", **options):
    defaults = {"rounds": 3, "users_per_round": 4, "precision": "float32", "progress": False}
    defaults["split"] = "users"  # whatever their number
    return fr.simulate(data, model, aggregator, **defaults | options)


def read_csv(path):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def flat(module):
    return torch.cat([value.detach().flatten() for value in module.parameters()]).numpy()
