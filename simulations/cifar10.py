"""A CNN on CIFAR-10 with random crops and flips, over users who each favour a few classes."""

import argparse
from typing import Any

import numpy as np

import fedrobust as fr
from fedrobust.cli import comparison
from fedrobust.cli.script import Findings, run_script

QUICK: dict[str, Any] = {"rounds": 70, "users_per_round": 4, "lr": 0.15, "lr_schedule": "cosine"}
QUICK |= {"crop": 2, "flip": 0.5}
# pfl's benchmark, which has IID users and no augmentation.
FULL: dict[str, Any] = {"rounds": 1500, "users_per_round": 50, "batch_size": 10, "lr": 0.1}


def experiment(flags: argparse.Namespace) -> Findings:
    if flags.full:
        data = fr.load(flags.data, partition="iid:users=1000")
    else:  # a quarter of the users, since scoring all would take as long as training
        data = fr.load(flags.data, partition="dirichlet:users=400,alpha=0.5").select(np.arange(100))
    settings = comparison.chosen(flags, QUICK, FULL)
    outcome = fr.sweep(data, "cifar-cnn", comparison.RULES_AND_CONSTANT, **settings)
    note = f"{data}. {settings['rounds']:,} rounds."
    return comparison.compared(comparison.scores_of(outcome), "user", note)


if __name__ == "__main__":
    parser = comparison.parser_for(__doc__, "pfl's benchmark; for a GPU", "cifar10")
    run_script("cifar10", parser, experiment)
