"""Random warps, crops and flips of training images, and users' own transforms."""

import numpy as np
import pytest
import torch
from scipy import ndimage
from torch import nn

import fedrobust as fr
from fedrobust._util.randomness import fold_in, uniform
from fedrobust.training import augmentation
from fedrobust.training.paths.loop import LoopPath
from fedrobust.training.requests import Plan
from tests.support.data import handwriting, random_federation
from tests.support.oracles import build_path, schedule_for
from tests.support.runs import flat, quietly


def test_augmentation_warps_as_scipy_does_and_not_by_who_else_is_staged(monkeypatch):
    data = random_federation([3, 9, 5], (1, 9, 9))
    source = build_path(LoopPath, nn.Flatten(), data, 4).examples
    monkeypatch.setitem(augmentation.STAGED_BYTES, "cpu", 0)
    augmenter, schedule = augmentation.Augmenter(source, 12), schedule_for(data, 4)
    seen = []
    for users, part in augmenter.stage(schedule, schedule.keys, Plan(4, 3, augment=0.1)):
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


def test_crops_take_every_shift_as_often_and_flips_as_often_as_asked():
    image = torch.arange(1.0, 41).view(2, 4, 5)
    images, keys = image.expand(4500, 2, 4, 5), fold_in(np.zeros(1, np.uint64), np.arange(4500))
    padded = np.pad(image.numpy(), ((0, 0), (1, 1), (1, 1)))
    windows = np.stack([padded[:, y : y + 4, x : x + 5] for y in range(3) for x in range(3)])
    crops = augmentation.cropped(images, keys, 1).numpy()
    which = (crops[:, None] == windows).all(axis=(2, 3, 4))
    assert (which.sum(axis=1) == 1).all()
    assert which.mean(axis=0) == pytest.approx(1 / 9, abs=0.02)

    flips = augmentation.flipped(images, keys, 0.3).numpy()
    mirrored = (flips == image.numpy()[..., ::-1]).all(axis=(1, 2, 3))
    assert (mirrored | (flips == image.numpy()).all(axis=(1, 2, 3))).all()
    assert mirrored.mean() == pytest.approx(0.3, abs=0.02)
    assert abs(np.corrcoef(mirrored, which.argmax(axis=1))[0, 1]) < 0.05


@pytest.mark.usefixtures("no_kernels")
def test_a_certain_flip_and_a_transform_train_as_changed_data_does():
    data = random_federation([5, 9, 7, 3] * 2, (1, 3, 4))
    owners, module = data.users.repeat(data.sizes), nn.Sequential(nn.Flatten(), nn.Linear(12, 3))

    def trained(x, y, **options):
        return flat(quietly(fr.Federation.from_arrays(x, y, owners), module, **options).model)

    x, y = data.features, data.labels
    assert trained(x, y, flip=1) == pytest.approx(trained(x[..., ::-1], y), abs=1e-6)
    assert trained(x, y, transform=lambda it: -it) == pytest.approx(trained(-x, y), abs=1e-6)
    both = trained(x, y, transform=lambda inputs, targets: (2 * inputs, 2 - targets))
    assert both == pytest.approx(trained(2 * x, 2 - y), abs=1e-6)


@pytest.mark.usefixtures("no_kernels")
def test_a_random_transform_repeats_and_differs_from_batch_to_batch():
    data, draws = random_federation([9] * 8), []

    def noisy(inputs):
        draws.append(torch.rand(()).item())
        return inputs + draws[-1]

    runs = []
    for seed in (1, 2):
        torch.manual_seed(seed)
        draws.clear()
        runs.append(flat(quietly(data, transform=noisy, batch_size=4).model))
    assert np.array_equal(*runs)
    assert len(set(draws)) == len(draws) == 1 + 3 * 4 * 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"transform": lambda it: it[:, :2]}, "must return its inputs as it got them"),
        ({"transform": lambda it: None}, "returned NoneType"),
        ({"transform": 3}, "must be a function"),
        ({"crop": 2}, "crop needs images"),
        ({"flip": 0.5}, "flip needs images"),
    ],
)
def test_what_cannot_be_applied_is_refused(options, message):
    with pytest.raises(fr.InputError, match=message):
        quietly(random_federation([9] * 8), **options)
