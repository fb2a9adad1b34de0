"""Random warps of training images."""

import numpy as np
import pytest
from scipy import ndimage
from torch import nn

import fedrobust as fr
from fedrobust._util.randomness import fold_in, uniform
from fedrobust.training import augmentation
from fedrobust.training.paths.loop import LoopPath
from tests.support.data import handwriting, random_federation
from tests.support.oracles import build_path, schedule_for
from tests.support.runs import flat, quietly


def test_augmentation_warps_as_scipy_does_and_not_by_who_else_is_staged(monkeypatch):
    data = random_federation([3, 9, 5], (1, 9, 9))
    source = build_path(LoopPath, nn.Flatten(), data, 4).examples
    monkeypatch.setitem(augmentation.STAGED_BYTES, "cpu", 0)
    augmenter, schedule = augmentation.Augmenter(source, 12), schedule_for(data, 4)
    seen = []
    for users, part in augmenter.stage(schedule, schedule.keys, 0.1):
        seen.append(users)
        last = len(part.steps) - 1
        staged = part.rows[part.first_batches[last], 0]
        row = schedule.rows[schedule.first_batches[users][last], 0]
        draws = uniform(fold_in(fold_in(schedule.keys[users][[last]], 0), np.arange(6)))
        matrix = np.eye(3, 2) + (draws.reshape(3, 2) - 0.5) * 0.1 * 12**0.5
        down, across = (np.mgrid[:9, :9] - 4) / 4.5
        x, y = np.moveaxis(np.dstack([across, down, np.ones((9, 9))]) @ matrix, 2, 0) * 4.5 + 4
        wanted = ndimage.map_coordinates(data.features[row, 0], [y, x], order=1, mode="nearest")
        assert augmenter.staged.features[staged, 0].numpy() == pytest.approx(wanted, abs=1e-4)
        assert augmenter.staged.labels[staged] == data.labels[row]
    assert seen == [slice(0, 2), slice(2, 3)]


@pytest.mark.parametrize("rule", ["fedavg", "median"])
def test_vanishing_augmentation_gives_the_plain_run(rule, monkeypatch):
    monkeypatch.setitem(augmentation.STAGED_BYTES, "cpu", 0)
    arrays = handwriting()
    data = fr.Federation.from_arrays(arrays["images"][:, None], arrays["labels"], arrays["writer"])
    plain, slight, strong = (
        flat(quietly(data, "linear", rule, augment=it).model) for it in (0, 1e-9, 0.1)
    )
    assert slight == pytest.approx(plain, abs=1e-5)
    assert strong != pytest.approx(plain, abs=1e-3)
