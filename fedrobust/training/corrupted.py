"""Makes some users' training examples wrong on a node, for the length of a run."""

from typing import NamedTuple

import numpy as np
import torch

from fedrobust._util.indices import Indices
from fedrobust._util.randomness import Purpose, generator, user_keys
from fedrobust.data.corruption import INPUTS, Corruption, add_noise, wrong_labels
from fedrobust.data.federation import Federation
from fedrobust.data.split import ExampleRange
from fedrobust.models.loss import Loss
from fedrobust.training.examples import Examples


class Victims(NamedTuple):
    corruption: Corruption
    users: tuple[int, ...]
    example_range: ExampleRange


class Corruptor:
    """Writes into `examples`, where the paths read them. `clean` must be another copy."""

    def __init__(self, clean: Federation, examples: Examples, loss: Loss) -> None:
        self._clean, self._examples, self._loss = clean, examples, loss
        self._victims: Victims | None = None

    def switch_to(self, victims: Victims | None) -> None:
        if victims == self._victims:
            return
        if self._victims:
            self._write(self._victims, is_wrong=False)
        if victims:
            self._write(victims, is_wrong=True)
        self._victims = victims

    def _write(self, victims: Victims, is_wrong: bool) -> None:
        clean, (kind, _, strength), rows = self._clean, victims.corruption, self._rows(victims)
        random = generator(victims.example_range.seed, Purpose.CORRUPTION, 1)
        if kind == INPUTS:
            held, values = self._examples.features, clean.features[rows]
            if is_wrong:
                add_noise(values, strength, random)
        else:
            held, values = self._examples.labels, clean.labels[rows]
            if is_wrong:
                possible = np.unique(clean.labels)
                values = wrong_labels(kind, values, possible[self._loss.counts(possible)], random)
        held[torch.from_numpy(rows).to(held.device)] = torch.from_numpy(values).to(held.device)

    def _rows(self, victims: Victims) -> Indices:
        users = np.array(victims.users, np.int64)
        return victims.example_range.rows(self._clean, users, user_keys(self._clean.users[users]))[
            0
        ]
