"""Dropout and a final log_softmax in the fused kernels."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from fedrobust._util.randomness import fold_in
from fedrobust.models.state import read_state
from fedrobust.training.paths.base import UnsupportedError
from fedrobust.training.paths.fused.cpu.path import NumbaPath
from fedrobust.training.paths.select import choose_path
from tests.support.data import random_federation
from tests.support.oracles import DEVICE, assert_matches_textbook, build_path, schedule_for

SHAPE = (2, 8, 8)


@pytest.fixture(params=["numba", "triton"])
def build(request):
    if request.param == "numba":
        return lambda *arguments, **options: build_path(NumbaPath, *arguments, **options)
    pytest.importorskip("triton")
    from fedrobust.training.paths.fused.gpu.path import TritonPath

    return lambda *arguments, **options: build_path(
        TritonPath, *arguments, device=DEVICE, **options
    )


def dropout_everywhere():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Dropout(0.1), nn.Conv2d(2, 5, 3, padding=1), nn.Dropout2d(0.2), nn.MaxPool2d(2),
        nn.ReLU(), nn.Flatten(), nn.Dropout(0.25), nn.Linear(80, 7), nn.Dropout(0.6), nn.ReLU(),
        nn.Linear(7, 3), nn.LogSoftmax(dim=1),
    )  # fmt: skip


def with_stand_ins(module, make):
    kinds = nn.Dropout | nn.Dropout2d
    return nn.Sequential(
        *(make(part) if isinstance(part, kinds) else copy.deepcopy(part) for part in module)
    )


class Functional(nn.Module):
    """The layers of `dropout_everywhere`, so that it needs no new kernels."""

    def __init__(self, end=lambda x: functional.log_softmax(x, dim=1), always=False):
        super().__init__()
        self.conv, self.hidden, self.out = (dropout_everywhere()[index] for index in (1, 7, 10))
        self.end, self.always = end, always

    def forward(self, x):
        x = functional.max_pool2d(self.conv(x), 2).relu().view(-1, 80)
        x = functional.dropout(self.hidden(x).relu(), 0.6, self.training or self.always)
        return self.end(self.out(x))


def mix(bits):
    bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B)
    bits = (bits ^ bits >> 13) * np.uint32(0xC2B2AE35)
    return bits ^ bits >> 16


def masks_of(path, key, examples):
    """The factors of `dropout_everywhere`'s four dropouts, in PyTorch's layout."""
    factors = []
    for mask in (mask for placed in path.chain for mask in placed.masks):
        places = np.arange(examples * mask.units, dtype=np.uint32).reshape(examples, -1)
        seed = mix(np.array([key]).astype(np.uint32) + np.uint32(mask.salt))
        factors.append(torch.from_numpy(mix(mix(places) ^ seed) / 2**32 >= mask.chance).double())
    pixels, channels, pooled, hidden = factors
    return [
        pixels.view(examples, 8, 8, 2).movedim(3, 1) / 0.9,
        channels[:, :5, None, None] / 0.8,
        pooled.view(examples, 16, -1)[..., :5].mT.flatten(1) / 0.75,
        hidden[:, :7] / 0.4,
    ]


def test_steps_match_autograd_given_the_same_masks(build):
    module, data = dropout_everywhere(), random_federation([3, 6, 2], SHAPE)
    path, schedule = build(module, data, 4, cohort=2), schedule_for(data, 4)
    changes = path.train(read_state(module), schedule, None).change.on_host().parameters
    x, y = torch.from_numpy(data.features).double(), torch.from_numpy(data.labels)
    for user, first in enumerate(schedule.first_batches):
        local = copy.deepcopy(module).double()
        optimizer = torch.optim.SGD(local.parameters(), schedule.step.lr)
        steps = np.arange(schedule.steps[user])
        for batch, key in enumerate(fold_in(schedule.keys[[user]], steps), first):
            rows = schedule.rows[batch, : schedule.counts[batch]]
            values, masks = x[rows], masks_of(path, key, len(rows))
            for part in local:
                drops = isinstance(part, nn.Dropout | nn.Dropout2d)
                values = values * masks.pop(0) if drops else part(values)
            optimizer.zero_grad()
            functional.nll_loss(values, y[rows]).backward()
            optimizer.step()
        wanted = read_state(local).parameters - read_state(module).parameters
        assert changes[user] == pytest.approx(wanted, abs=2e-6)


def test_without_dropout_it_is_the_plain_loop_and_evaluation_has_none(build):
    module, data = dropout_everywhere(), random_federation([7], SHAPE)
    path, schedule = build(module, data, 4, loss=nn.NLLLoss()), schedule_for(data, 4)
    plain = with_stand_ins(module, lambda _: nn.Identity())
    with path.without_dropout():
        assert_matches_textbook(path, plain, data, schedule, loss=nn.NLLLoss())
    with pytest.raises(AssertionError):
        assert_matches_textbook(path, plain, data, schedule, loss=nn.NLLLoss())
    outputs = next(path.logits(read_state(module), torch.arange(7, device=path.device)))
    assert torch.allclose(outputs.cpu(), plain(torch.from_numpy(data.features)), atol=1e-5)


def test_a_users_update_repeats_bit_for_bit_in_any_group(build):
    module, data = dropout_everywhere(), random_federation([3, 6], SHAPE)
    alone, together = (build(module, data, 4, cohort=cohort) for cohort in (1, 2))
    first, *others = (
        path.train(read_state(module), schedule_for(data, 4), None).change.on_host().parameters
        for path in (alone, together, together)
    )
    assert all(np.array_equal(first, other) for other in others)


def test_masks_keep_their_share_and_are_independent(build):
    """On inputs of ones, a linear model's first step from zero is its mask."""
    features, users = 512, 24
    module = nn.Sequential(nn.Dropout(0.3), nn.Linear(features, 2))
    nn.init.zeros_(module[1].weight), nn.init.zeros_(module[1].bias)
    data = random_federation([1] * users, (features,), 2)
    data.features[:] = 1
    path = build(module, data, 1)
    space = path.workspaces[0]
    space.keys[:] = torch.arange(users)  # the hardest case: real keys are already hashed
    rows = torch.zeros(users, 1, dtype=torch.int64, device=path.device)
    space.step(rows, torch.full((users, 1), 2.0, device=path.device))
    factors = path.unpack(space.parameters)[:, :features].abs().cpu().numpy()

    assert np.unique(factors) == pytest.approx([0, 1 / 0.7])
    kept = factors > 0
    assert kept.mean() == pytest.approx(0.7, abs=0.015)
    assert kept.mean(axis=0).var() == pytest.approx(0.7 * 0.3 / users, rel=0.2)
    between_keys = np.corrcoef(kept)[np.triu_indices(users, 1)]
    assert np.abs(between_keys).max() < 4 / features**0.5
    for gap in (1, 2, 16, 64, 256):
        along = np.corrcoef(kept[:, gap:].ravel(), kept[:, :-gap].ravel())[0, 1]
        assert abs(along) < 4 / kept[:, gap:].size ** 0.5


@pytest.mark.parametrize(
    ("end", "loss"),
    [
        (lambda x: functional.log_softmax(x, dim=1), None),
        (lambda x: torch.log_softmax(x, -1), nn.CrossEntropyLoss()),
        (lambda x: x.log_softmax(1), functional.nll_loss),
    ],
)
def test_the_functional_forms_pass_the_first_use_check(end, loss):
    module, data = Functional(end), random_federation([4, 6], SHAPE)
    before = torch.get_rng_state()
    path, reasons = build_path(choose_path, module, data, 4, loss=loss)
    assert isinstance(path, NumbaPath), reasons
    assert path.has_dropout
    assert torch.equal(torch.get_rng_state(), before)


def pooled_after_dropout():
    layers = nn.Conv2d(2, 5, 3), nn.Dropout(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(45, 3)
    return nn.Sequential(*layers)


@pytest.mark.parametrize(
    ("make", "loss", "reason"),
    [
        (pooled_after_dropout, None, "before pooling"),
        (lambda: nn.Sequential(nn.Dropout2d(), nn.Flatten(), nn.Linear(128, 3)), None, "channels"),
        (lambda: nn.Sequential(nn.Dropout(1), nn.Flatten(), nn.Linear(128, 3)), None, "everything"),
        (lambda: Functional(always=True), None, "differs between training and evaluation"),
        (lambda: Functional(nn.Dropout()), None, "after the last layer"),
        (lambda: Functional(lambda x: x.log_softmax(0)), None, "not over the classes"),
        (lambda: Functional(lambda x: x.log_softmax(1).relu()), None, "after log_softmax"),
        (lambda: Functional(nn.Identity()), nn.NLLLoss(), "cross-entropy"),
        (Functional, nn.NLLLoss(torch.tensor([1.0, 2, 3])), "cross-entropy"),
        (Functional, nn.NLLLoss(ignore_index=1), "cross-entropy"),
        (Functional, nn.NLLLoss(reduction="sum"), "cross-entropy"),
    ],
)
def test_what_the_kernels_would_get_wrong_is_left_to_the_next_path(make, loss, reason):
    with pytest.raises(UnsupportedError, match=reason):
        build_path(NumbaPath, make(), random_federation([4], SHAPE), 4, loss=loss)
