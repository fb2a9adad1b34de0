"""Models and losses that papers use are neither refused nor misread."""

import numpy as np
import pytest
import torch
from ray import cloudpickle
from torch import nn
from torch.nn import functional

import fedrobust as fr
from fedrobust.models.copying import copied
from tests.models.idioms import Net, around
from tests.models.plain_loop import (
    DATA,
    assert_same_model,
    assert_scores_are_the_returned_models,
    plain_loop,
    seeded,
    simulated,
)
from tests.support.data import random_federation


def assert_trains_plainly(factory, data=DATA, loss=None):
    result, loss = simulated(seeded(factory), data, loss=loss), loss or functional.cross_entropy
    wanted = plain_loop(lambda: (seeded(factory), loss), data, result.weights["user"])
    assert_same_model(result, wanted)
    assert_scores_are_the_returned_models(result, data, loss)


def scripted():
    layers = around(nn.BatchNorm1d(5))
    layers[0].bias.requires_grad_(False)
    return torch.jit.script(layers)


def traced():
    return torch.jit.trace(around(nn.Identity()), torch.zeros(2, 6))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("factory", [scripted, traced])
def test_torchscript_trains_and_can_be_sent_to_workers(factory):
    assert_trains_plainly(factory)
    module = factory()
    with torch.no_grad():  # as in scoring
        twins = copied(module), cloudpickle.loads(cloudpickle.dumps(module))
    for twin in twins:
        torch.testing.assert_close(twin.state_dict(), module.state_dict())
        for ours, theirs in zip(twin.parameters(), module.parameters(), strict=True):
            assert ours.is_leaf
            assert ours.requires_grad == theirs.requires_grad


@pytest.mark.parametrize("affine", [True, False])
def test_a_lazy_batch_norm_is_an_ordinary_one(affine):
    lazy, wanted = (
        simulated(seeded(lambda norm=norm: around(norm)), DATA)
        for norm in (nn.LazyBatchNorm1d(affine=affine), nn.BatchNorm1d(5, affine=affine))
    )
    assert_same_model(lazy, wanted.model)


class Packed(nn.Module):
    def __init__(self, vocabulary=9):
        super().__init__()
        self.table, self.rnn = nn.Embedding(vocabulary, 4), nn.GRU(4, 3)

    def forward(self, x):
        packed = nn.utils.rnn.pack_padded_sequence(self.table(x), (x > 0).sum(1), True, False)
        return self.rnn(packed)[1][0]


def test_a_model_of_padded_tokens_need_not_take_an_empty_row():
    random, rows = np.random.default_rng(0), len(DATA.labels)
    tokens = random.integers(1, 9, (rows, 5)) * (np.arange(5) < random.integers(1, 6, (rows, 1)))
    data = fr.Federation.from_arrays(tokens, DATA.labels, np.repeat(DATA.users, DATA.sizes))
    assert_trains_plainly(Packed, data)
    with pytest.raises(fr.InputError, match="tokens 0 to 8"):
        simulated(Packed(vocabulary=8), data)


class Trimmed(Packed):
    def forward(self, x):
        return self.table(x[:, : (x > 0).sum(1).max()]).mean(1)


def test_unmasked_padding_that_follows_the_batch_is_refused_though_few_rows_are_short():
    tokens = np.ones((len(DATA.labels), 5), np.int64)
    tokens[:10, 2:] = 0
    data = fr.Federation.from_arrays(tokens, DATA.labels, np.repeat(DATA.users, DATA.sizes))
    with pytest.raises(fr.InputError, match="rest of its batch"):
        simulated(Trimmed(), data)


def test_a_loss_may_take_only_the_positive_scores_that_its_model_gives():
    def evidential(evidence, targets):
        alpha = 1 + evidence
        return functional.nll_loss(alpha.log() - alpha.sum(1, keepdim=True).log(), targets)

    assert_trains_plainly(lambda: nn.Sequential(Net(), nn.Softplus()), loss=evidential)


@pytest.mark.parametrize("margin", [0, 0.1])
def test_a_narrow_hinge_tips_at_zero(margin):
    data = random_federation([9] * 8, classes=2)
    result = simulated(
        seeded(lambda: nn.Linear(6, 1)),
        data,
        loss=lambda out, y: (margin - (2 * y - 1) * out).relu().mean(),
    )
    wanted = (result.outputs(data.features).flatten() > 0).numpy()
    assert np.array_equal(result.predict(data.features), wanted)


def on_distances(outputs, targets):
    return functional.cross_entropy(-outputs, targets)


def on_thresholds(outputs, targets):
    passed = (targets[:, None] >= torch.arange(3)).float()
    return functional.binary_cross_entropy_with_logits(outputs, passed)


@pytest.mark.parametrize("loss", [on_distances, on_thresholds])
def test_outputs_whose_highest_is_not_the_prediction_are_refused(loss):
    with pytest.raises(fr.InputError, match="highest output is the prediction"):
        simulated(Net(), DATA, loss=loss)


def test_a_factory_that_draws_from_numpy_is_loaded_as_it_was_trained(tmp_path, no_report):
    def build():
        mixing = torch.tensor(np.random.randn(5, 5)).float()  # noqa: NPY002
        return Net(lambda _, hidden: hidden @ mixing)

    result = simulated(build, DATA, out=tmp_path)
    loaded = fr.load_model(tmp_path, model=build)
    assert torch.equal(loaded.outputs(DATA.features), result.outputs(DATA.features))
