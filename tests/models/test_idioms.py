"""Whatever a module does, it trains as in a plain loop and is scored as returned, or is refused."""

import zlib

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import fedrobust as fr
from tests.models.idioms import RANDOM, REFUSED, WORKING, Net, TwoHeads, is_rare
from tests.models.plain_loop import (
    DATA,
    assert_same_model,
    assert_scores_are_the_returned_models,
    examples,
    plain_loop,
    seeded,
    simulated,
)
from tests.support.data import random_federation


@pytest.mark.parametrize("name", WORKING)
@pytest.mark.parametrize("sgd", [{}, {"momentum": 0.5, "weight_decay": 0.1}], ids=["sgd", "more"])
def test_an_idiom_trains_as_in_a_plain_loop(name, sgd):
    seed = zlib.crc32(f"{name} {sgd}".encode())
    sizes = np.random.default_rng(seed).integers(3, 13, size=3)
    data = random_federation([7, 7, 7, 7, 7, *sizes], seed=seed)
    result = simulated(seeded(WORKING[name], seed), data, **sgd)

    def build():
        return seeded(WORKING[name], seed), functional.cross_entropy

    assert_same_model(result, plain_loop(build, data, result.weights["user"], **sgd))
    assert_scores_are_the_returned_models(result, data)


@pytest.mark.parametrize("name", RANDOM)
def test_a_random_idiom_follows_the_seed(name):
    first, second = (simulated(seeded(RANDOM[name]), DATA) for _ in range(2))
    torch.testing.assert_close(first.model.state_dict(), second.model.state_dict(), atol=0, rtol=0)
    assert not torch.equal(
        first.outputs(DATA.features), simulated(seeded(Net), DATA).outputs(DATA.features)
    )
    assert_scores_are_the_returned_models(first, DATA)


@pytest.mark.parametrize("name", REFUSED)
def test_what_the_loop_would_misrepresent_is_refused_before_round_1(name):
    factory, cause = REFUSED[name]
    rounds = []
    with pytest.raises(fr.InputError, match=cause):
        simulated(seeded(factory), DATA, callbacks=[rounds.append])
    assert not rounds


def penalised_weights():
    model = seeded(Net)

    def loss(outputs, targets):
        return functional.cross_entropy(outputs, targets) + 0.1 * model.last.weight.abs().sum()

    return model, loss


def penalised_activations():
    def keep(self, hidden):
        self.penalty = hidden.square().mean()
        return hidden

    class Penalised(nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, outputs, targets):
            return functional.cross_entropy(outputs, targets) + self.model.penalty

    model = seeded(lambda: Net(keep))
    model.penalty = 0.0
    return model, Penalised(model)


def model_in_a_global():
    names = {"model": seeded(Net), "functional": functional}
    exec("size = lambda: model.last.weight.square().sum()", names)
    return names["model"], eval("lambda out, y: functional.cross_entropy(out, y) + size()", names)


def second_head():
    def loss(outputs, targets):
        heads = outputs if isinstance(outputs, tuple) else [outputs]
        return sum(functional.cross_entropy(head, targets) for head in heads)

    return seeded(TwoHeads), loss


@pytest.mark.parametrize(
    "build", [penalised_weights, penalised_activations, model_in_a_global, second_head]
)
def test_a_loss_that_reads_the_model_reads_the_one_in_training(build):
    model, loss = build()
    result = simulated(model, DATA, loss=loss)
    assert_same_model(result, plain_loop(build, DATA, result.weights["user"]))
    torch.testing.assert_close(model.state_dict(), build()[0].state_dict())

    model.load_state_dict(result.model.state_dict())
    x, y = examples(DATA, 1)
    assert result.users["loss"][1] == pytest.approx(loss(model.eval()(x), y).item(), rel=1e-4)


@pytest.mark.slow
def test_hooks_closures_and_frozen_state_reach_ray_workers():
    def build():
        model, loss = penalised_weights()
        model.first.weight.register_hook(lambda gradient: gradient * model.first.weight.abs().data)
        return nn.Sequential(model, nn.Linear(3, 6), seeded(WORKING["mean teacher"])), loss

    model, loss = build()
    result = simulated(model, DATA, loss=loss, workers=1)
    assert_same_model(result, plain_loop(build, DATA, result.weights["user"]))


@pytest.mark.parametrize("rule", ["fedavg", "median", "flower.FedAvg"])
@pytest.mark.parametrize("name", ["frozen running mean", "weights folded for evaluation"])
def test_the_saved_model_is_the_returned_one(name, rule, tmp_path, no_report):
    result = simulated(WORKING[name], DATA, aggregator=rule, out=tmp_path, seed=1)
    assert_scores_are_the_returned_models(result, DATA)
    loaded = fr.load_model(tmp_path, model=WORKING[name])
    assert torch.equal(loaded.outputs(DATA.features), result.outputs(DATA.features))


def test_a_model_that_differs_outside_its_state_dict_is_not_loaded(tmp_path, no_report):
    def projecting(seed):
        net = seeded(lambda: Net(lambda self, hidden: hidden @ self.projection), seed)
        net.projection = torch.randn(5, 5)
        return net

    simulated(projecting(0), DATA, out=tmp_path)
    fr.load_model(tmp_path, model=projecting(0))
    with pytest.raises(fr.InputError, match="other outputs than the run's"):
        fr.load_model(tmp_path, model=projecting(1))


def test_an_attack_takes_a_scripted_model_and_refuses_one_without_input_gradients():
    plain, scripted = (
        simulated(wrap(seeded(lambda: nn.Linear(6, 3))), DATA, attacks=["fgsm"]).summary["attacks"]
        for wrap in (nn.Sequential, torch.jit.script)
    )
    assert plain == scripted
    with pytest.raises(fr.InputError, match="fgsm needs the gradient"):
        simulated(WORKING["padded embedding"](), DATA, attacks=["fgsm"])


def test_a_factorys_mask_matches_its_weights_in_every_seed():
    weights = simulated(WORKING["gradient mask"], DATA, seed=3).model.first.weight
    assert (
        10
        <= (weights == 0).sum()
        == (simulated(WORKING["gradient mask"], DATA).model.first.weight == 0).sum()
    )


def test_a_frozen_parameter_that_begins_to_change_late_stops_the_run():
    def middle(self, hidden):
        if is_rare(hidden):
            self.first.bias.data += 1
        return hidden

    model = Net(middle, lambda self: self.first.requires_grad_(False))
    with pytest.raises(fr.FedrobustError, match=r"change its frozen parameter first.bias"):
        simulated(model, DATA)
