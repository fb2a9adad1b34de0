"""LoRA on a pretrained transformer: from its words, does a role's sentence end in . or ? or !

Needs `pip install '.[huggingface]'`.
"""

import argparse
import re
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import AutoModelForSequenceClassification, AutoTokenizer, set_seed

import fedrobust as fr
from fedrobust.cli import comparison
from fedrobust.cli.script import Findings, run_script
from fedrobust.data.text import decode
from fedrobust.report.tables import Table

MARKS = ".?!"
FEWEST_SENTENCES = 20
QUICK: dict[str, Any] = {"rounds": 10, "users_per_round": 4, "batch_size": 8, "lr": 0.01}
FULL: dict[str, Any] = {"rounds": 200, "users_per_round": 10, "batch_size": 16, "lr": 0.003}


def sentences(plays: fr.Federation, most_words: int) -> list[tuple[str, int, str]]:
    """Return each sentence's words without punctuation, its final mark, and its role."""
    found = []
    for role, windows in zip(
        plays.users, np.split(plays.features, plays.offsets[1:-1]), strict=True
    ):
        theirs = [
            (" ".join(words), MARKS.index(mark), role)
            for text, mark in re.findall(f"([^{MARKS}]+)([{MARKS}])", decode(windows.ravel()))
            if 0 < len(words := re.findall(r"[A-Za-z']+", text)) <= most_words
        ]
        if len(theirs) >= FEWEST_SENTENCES:
            found += theirs
    if not found:
        raise fr.InputError(f"no role has {FEWEST_SENTENCES} sentences of up to {most_words} words")
    return found


def sizes(model: nn.Module, folder: Path) -> Table:
    trainable = sum(it.nbytes for it in model.parameters() if it.requires_grad)
    by_name = {
        "whole model": sum(it.nbytes for it in model.parameters()),
        "trainable weights": trainable,
        "checkpoint": max(it.stat().st_size for it in folder.glob("runs/*/checkpoint.npz")),
    }
    rows = [[name, f"{it / 1e6:.3f}", f"{it / trainable:.2f}"] for name, it in by_name.items()]
    note = "The frozen backbone is neither sent nor stored."
    return Table("Sizes", note, ["what", "MB", "times the trainable weights"], rows)


def experiment(flags: argparse.Namespace) -> Findings:
    most_words, most_tokens = (40, 48) if flags.full else (6, 10)
    texts, marks, roles = zip(*sentences(fr.load(flags.data), most_words), strict=True)
    tokens = AutoTokenizer.from_pretrained(flags.model)(
        list(texts), padding=True, truncation=True, max_length=most_tokens, return_tensors="np"
    )
    data = fr.Federation.from_arrays(tokens, marks, roles, "sentences")

    set_seed(0)  # for the new head and the adapters
    base = AutoModelForSequenceClassification.from_pretrained(flags.model, num_labels=len(MARKS))
    model = get_peft_model(base, LoraConfig(task_type="SEQ_CLS", r=8, lora_alpha=16))

    settings = comparison.chosen(flags, QUICK, FULL)
    settings.update(split="users", test_fraction=0.3)
    settings.update(local_optimizer="adamw", lr_schedule="cosine", weight_decay=0.01)
    with TemporaryDirectory() as folder:
        outcome = fr.sweep(data, model, comparison.RULES_AND_CONSTANT, out=folder, **settings)
        note = f"{data}. {settings['rounds']} rounds; the test roles are never trained on."
        figure, tables = comparison.compared(comparison.scores_of(outcome), "role", note)
        return Findings(figure, [*tables, sizes(model, Path(folder))])


if __name__ == "__main__":
    parser = comparison.parser_for(__doc__, "long sentences too, and 200 rounds", "shakespeare")
    parser.add_argument(
        "--model", default="sentence-transformers/all-MiniLM-L6-v2", help="on the hub, or a folder"
    )
    run_script("finetune_transformer", parser, experiment)
