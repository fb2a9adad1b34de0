from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

from fedrobust._util.fingerprints import fingerprint


@dataclass(slots=True)
class Holder:
    value: object

    def method(self):
        return self.value


def circular(number):
    holder = Holder(None)
    holder.value = [holder, holder, number]
    return holder


@pytest.mark.parametrize(
    "make",
    [
        Holder,
        range,
        circular,
        np.random.default_rng,
        lambda number: Holder(number).method,
        lambda number: lambda: number,
        lambda number: Path(str(number)),
        lambda number: np.r_[np.zeros(9999), number],
        lambda number: torch.nn.CrossEntropyLoss(torch.full((2,), number)),
        lambda number: torch.Generator().manual_seed(number),
    ],
)
def test_it_follows_the_values_and_not_the_object(make):
    assert fingerprint(make(1)) == fingerprint(make(1)) != fingerprint(make(2))


def test_the_order_of_a_mapping_does_not_count():
    assert (
        fingerprint({"a": 1, "b": 2})
        == fingerprint({"b": 2, "a": 1})
        != fingerprint({"a": 2, "b": 1})
    )
