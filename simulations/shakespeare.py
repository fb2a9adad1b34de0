"""A character GRU on Shakespeare's roles, tested on unseen roles beside a bigram model."""

import argparse
from typing import Any

import numpy as np
from numpy.typing import NDArray

import fedrobust as fr
from fedrobust.cli import comparison
from fedrobust.cli.script import Findings, run_script
from fedrobust.results.units import Unit

QUICK: dict[str, Any] = {"rounds": 25, "users_per_round": 4, "batch_size": 8}
QUICK |= {"local_optimizer": "adam", "lr": 0.02, "lr_schedule": "cosine"}
# After Laguel et al., whose cohort of 100 is more than this text has for training. They halve the
# rate after 200 rounds.
FULL: dict[str, Any] = {"rounds": 400, "users_per_round": 50, "batch_size": 16, "lr": 0.1}
PSEUDO_COUNT = 0.03


def bigram(data: fr.Federation, result: fr.Result) -> dict[str, NDArray[Any]]:
    """Count pairs of characters in a run's training rows, and score each role's test rows."""
    rows = np.arange(len(data.labels))
    roles = np.broadcast_to(data.users.repeat(data.sizes)[:, None], data.labels.shape)
    training, test = (
        np.isin(rows, result.rows(split))[:, None] & (data.labels >= 0)  # without the padding
        for split in ("train", "test")
    )
    counts = np.full((data.vocabulary, data.classes), PSEUDO_COUNT)
    np.add.at(counts, (data.features[training], data.labels[training]), 1)
    chances = counts / counts.sum(axis=1, keepdims=True)

    last, following = data.features[test], data.labels[test]
    _, role, lengths = np.unique(roles[test], return_inverse=True, return_counts=True)
    return {
        "error": np.bincount(role, chances.argmax(axis=1)[last] != following) / lengths,
        "perplexity": np.exp(np.bincount(role, -np.log(chances[last, following])) / lengths),
    }


def experiment(flags: argparse.Namespace) -> Findings:
    data = fr.load(flags.data)
    if data.task != "sequence":
        raise fr.InputError(f"{flags.data} is not a text of speeches")
    settings = comparison.chosen(flags, QUICK, FULL)
    settings.update(split="users", test_fraction=0.3)
    outcome = fr.sweep(data, "char-gru", comparison.RULES_AND_CONSTANT, **settings)
    scores = comparison.scores_of(outcome)
    splits = [it for it in outcome.results if it.summary["strategy"] == comparison.BASELINE]
    scores["bigram"] = [bigram(data, result) for result in splits]
    note = f"{data}. {settings['rounds']} rounds; the test roles are never trained on."
    return comparison.compared(scores, "role", note, {"perplexity": Unit.plain("perplexity", 10)})


if __name__ == "__main__":
    parser = comparison.parser_for(__doc__, "400 rounds of SGD, after Laguel et al.", "shakespeare")
    run_script("shakespeare", parser, experiment)
