"""Each local algorithm against its textbook form, on every path that takes it."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import fedrobust as fr
from fedrobust.aggregators.sampling import Uniform
from fedrobust.training import local_users
from fedrobust.training.paths import select
from fedrobust.training.paths.fused.cpu.path import NumbaPath
from fedrobust.training.paths.lanes import LanesPath
from fedrobust.training.paths.vmap.path import VmappedPath
from tests.support.data import random_federation
from tests.support.runs import flat, quietly
from tests.training.paths.test_lanes import TracedStream

DATA = random_federation([8, 14, 6, 8, 10, 12])
OWNERS = DATA.users.repeat(DATA.sizes)
ROUNDS, EPOCHS, LR = 4, 2, 0.2
STEPS = {"rounds": ROUNDS, "local_epochs": EPOCHS, "lr": LR, "split": "within"}
PATHS = {"loop": [], "batched": [VmappedPath], "fused": [NumbaPath], "graphs": [LanesPath]}


class MyDitto(fr.LocalAlgorithm):
    def init(self, model):
        return {"personal": model}

    def update(self, users):
        users.state["personal"] = users.train(users.state["personal"], pull=0.5)
        return users.train()

    def personalize(self, model, state):
        return state["personal"]


class Recording(Uniform):
    """Takes three users in turn, so that some sit rounds out."""

    def sample(self, draw):
        return cohort_of(draw.round)


def cohort_of(round):
    return (2 * round + np.arange(3)) % 6


def network(norm=False):
    torch.manual_seed(0)
    middle = [nn.BatchNorm1d(5)] if norm else []
    return nn.Sequential(nn.Linear(6, 5, bias=not norm), *middle, nn.ReLU(), nn.Linear(5, 3))


def use_path(name, monkeypatch):
    monkeypatch.setattr(select, "_candidates", lambda _: (PATHS[name], []))
    monkeypatch.setattr(local_users, "BYTES_PER_TABLE", {"cpu": 600})
    monkeypatch.setattr(VmappedPath, "_users_in_a_group", lambda *_: 2)
    monkeypatch.setattr("fedrobust.training.paths.lanes.MAX_LANES", 1)
    monkeypatch.setattr(LanesPath, "stream_type", TracedStream)


def examples(result, split, user):
    rows = result.rows(split)[OWNERS[result.rows(split)] == user]
    return torch.from_numpy(DATA.features[rows]), torch.from_numpy(DATA.labels[rows])


def descend(module, batch, steps=EPOCHS, lr=LR, extra=lambda _: 0):
    module = copy.deepcopy(module).train()
    for _ in range(steps):
        module.zero_grad()
        parameters = nn.utils.parameters_to_vector(module.parameters())
        (functional.cross_entropy(module(batch[0]), batch[1]) + extra(parameters)).backward()
        torch.optim.SGD(module.parameters(), lr).step()
    return module


def vector(module):
    return torch.from_numpy(flat(module))


def textbook(name, result, start):
    """Return the shared model and each user's own, under FedAvg by size."""
    model, own = copy.deepcopy(start), {}
    sizes = np.array([len(examples(result, "train", user)[1]) for user in range(6)])
    controls = torch.zeros(6, len(vector(model)))
    kept = {"fedbn": "1.", "fedper": f"{len(start) - 1}."}.get(name, "nothing")

    def held(user):
        module = copy.deepcopy(model)
        theirs = own.get(user, start).state_dict()
        module.load_state_dict({k: v for k, v in theirs.items() if k.startswith(kept)}, False)
        return module

    for round in range(1, ROUNDS + 1):
        cohort, total, now = cohort_of(round), {}, vector(model)
        control = torch.from_numpy(sizes / sizes.sum()).float() @ controls
        for user in cohort:
            batch, correction = examples(result, "train", user), control - controls[user]
            if name == "scaffold":
                end = descend(model, batch, extra=correction.dot)
                controls[user] = (now - vector(end)) / (EPOCHS * LR) - correction
            elif name == "ditto":
                end, before = descend(model, batch), own.get(user, model)
                own[user] = descend(
                    before, batch, extra=lambda it, to=now: (it - to).square().sum() / 4
                )
            else:
                end = own[user] = descend(held(user), batch)
            for key, value in end.state_dict().items():
                total[key] = total.get(key, 0) + value * sizes[user] / sizes[cohort].sum()
        model.load_state_dict({k: v for k, v in total.items() if not k.startswith(kept)}, False)
    return model, own if name == "ditto" else {user: held(user) for user in range(6)}


def assert_scored_with(result, modules, column="loss"):
    batches = [examples(result, "test", user) for user in range(6)]
    outputs = [modules[user].eval()(x) for user, (x, _) in enumerate(batches)]
    wanted = [
        functional.cross_entropy(it, y) if column == "loss" else (it.argmax(1) != y).double().mean()
        for it, (_, y) in zip(outputs, batches, strict=True)
    ]
    found = result.users[column][result.users["split"] == "test"]
    assert found == pytest.approx([it.item() for it in wanted], rel=2e-4)


def assert_matches_textbook(name, algorithm, **options):
    start = network(norm=name == "fedbn")
    result = quietly(DATA, start, algorithm=algorithm, sampler=Recording(), **STEPS | options)
    model, own = textbook(name, result, start)
    assert flat(result.model) == pytest.approx(flat(model), abs=2e-5)
    assert_scored_with(result, own)
    if name != "scaffold":
        assert_scored_with(result, [model] * 6, "global_error")
    return result


@pytest.mark.parametrize(
    ("name", "path"),
    [
        (name, path)
        for name in ("scaffold", "ditto", "fedper", "fedbn")
        for path in PATHS
        if (name, path) not in (("fedbn", "fused"), ("fedper", "graphs"), ("ditto", "graphs"))
    ],
)
def test_each_algorithm_matches_its_textbook_form(name, path, monkeypatch):
    use_path(path, monkeypatch)
    result = assert_matches_textbook(name, "ditto:pull=0.5" if name == "ditto" else name)
    assert path in result.summary["training_path"].partition(";")[0]


def test_a_users_own_ditto(no_kernels):
    assert_matches_textbook("ditto", MyDitto())


def test_fine_tuning_starts_from_the_final_model_and_leaves_it_alone(no_kernels):
    settings = STEPS | {"split": "auto", "users_per_round": 3}
    plain = quietly(DATA, network(), "minmax", **settings)
    tuned = quietly(DATA, network(), "minmax", finetune_epochs=3, finetune_lr=0.1, **settings)
    assert np.array_equal(flat(tuned.model), flat(plain.model))
    assert np.array_equal(tuned.users["global_error"], plain.users["error"])
    assert tuned.summary["global"]["p90_error"] == plain.summary["p90_error"]
    own = [descend(plain.model, examples(tuned, "train", user), 3, 0.1) for user in range(6)]
    assert_scored_with(tuned, own)


def quadratics():
    """Four users whose features differ in spread, and whose optima differ."""
    random, users = np.random.default_rng(0), np.arange(4).repeat([6, 12, 8, 10])
    x = random.normal(size=(len(users), 2)) * random.uniform(0.3, 1.5, (4, 2))[users]
    y = (x * random.normal(size=(4, 2))[users]).sum(axis=1)
    x, y, users = (np.concatenate([it, it]) for it in (x, y, users))
    sides = np.repeat(["train", "test"], len(y) // 2)
    return fr.Federation.from_arrays(x, y, users, split=sides), x, y, users


@pytest.mark.parametrize(("rule", "cohort"), [("fedavg", 4), ("fedavg", 2), ("tilted:tilt=0.1", 4)])
def test_scaffold_reaches_the_rules_optimum_where_plain_local_steps_stop_short(
    rule, cohort, no_kernels
):
    data, x, y, users = quadratics()
    settings = {"rounds": 70, "local_epochs": 6, "lr": 0.05, "users_per_round": cohort}

    def gradient(algorithm):
        torch.manual_seed(0)
        module = nn.Linear(2, 1, bias=False)
        result = quietly(data, module, rule, algorithm=algorithm, split="given", **settings)
        misses = x @ flat(result.model) - y
        losses = np.bincount(users, misses**2) / np.bincount(users)
        weights = np.exp(0 * losses if rule == "fedavg" else 0.1 * losses)[users]
        return np.linalg.norm(weights * misses @ x / weights.sum())

    assert gradient("scaffold") < 1e-3 < 0.02 < gradient(None)


def test_a_rule_sees_the_loss_of_the_model_that_a_user_holds(no_kernels):
    seen = []

    class Watching(fr.Aggregator):
        def weights(self, cohort):
            seen.append(cohort.losses)
            return cohort.sizes

    settings = STEPS | {"algorithm": "fedper", "users_per_round": 6}
    before = quietly(DATA, network(), **settings | {"rounds": 2})
    quietly(DATA, network(), Watching(), **settings | {"rounds": 3})
    assert seen[2] == pytest.approx(
        before.users["loss"][before.users["split"] == "train"], rel=1e-5
    )


def test_scaffold_follows_a_sampler_that_seeks_the_worst_user(no_kernels):
    # Nine users want 0 and one wants 10. The mean is 1, and the min-max solution 5.
    users = np.arange(10).repeat(4)
    data = fr.Federation.from_arrays(
        np.zeros((40, 1)), 10.0 * (users == 9), users, task="regression"
    )
    settings = {"rounds": 120, "users_per_round": 10, "lr": 0.05, "split": "within"}
    result = quietly(data, nn.Linear(1, 1), "drfa:step_size=0.01", algorithm="scaffold", **settings)
    assert result.model.bias.item() == pytest.approx(5, abs=1.5)


def test_users_own_samplers_and_algorithms_repeat_and_are_named_in_errors(no_kernels):
    class Careless(fr.Sampler):
        def sample(self, draw):
            return torch.randperm(len(draw.population.users))[:2].numpy()

    class Noisy(fr.LocalAlgorithm):
        def update(self, users):
            return users.train() + torch.randn_like(users.model)

    class Broken(fr.LocalAlgorithm):
        def update(self, users):
            return users.state["missing"]

    module, settings = network(), STEPS | {"users_per_round": 2}
    runs = [quietly(DATA, module, sampler=Careless, algorithm=Noisy, **settings) for _ in range(2)]
    assert np.array_equal(flat(runs[0].model), flat(runs[1].model))
    with pytest.raises(fr.FedrobustError, match=r"Broken\.update failed in round 1"):
        quietly(DATA, module, algorithm=Broken, **settings)


def test_a_sampler_that_remembers_outside_its_state_is_not_checkpointed(
    tmp_path, capsys, no_kernels, no_report, checkpoint_every_round
):
    class InTurn(fr.Sampler):
        def sample(self, draw):
            self.last = getattr(self, "last", -1) + 1
            return [self.last]

    quietly(DATA, network(), sampler=InTurn, out=tmp_path, **STEPS | {"users_per_round": 2})
    assert "keep last in self.state" in capsys.readouterr().err


def test_clipping_bounds_a_corrupt_users_buffers_too(no_kernels):
    module, settings = network(norm=True), STEPS | {"users_per_round": 6, "clip_updates": 1e-3}
    mild, wild = (
        quietly(DATA, module, corrupt=f"scaled-updates:factor={factor}", **settings).model
        for factor in (1, 1000)
    )
    torch.testing.assert_close(mild.state_dict(), wild.state_dict())


class Truncating(fr.LocalAlgorithm):
    def personalize(self, model, state):
        return model[:3]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"algorithm": "dito"}, "unknown algorithm 'dito'"),
        ({"algorithm": object()}, "must be a name or a fedrobust.LocalAlgorithm"),
        ({"algorithm": "ditto", "split": "users"}, "split='within'"),
        ({"finetune_epochs": 1, "split": "users"}, "split='within'"),
        ({"algorithm": "fedbn"}, "no layer of the kind"),
        ({"algorithm": "fedper:last=2"}, "every layer"),
        ({"algorithm": "scaffold", "momentum": 0.5}, "plain SGD"),
        ({"algorithm": "scaffold", "aggregator": "median"}, "would undo a robust mean"),
        ({"algorithm": "scaffold", "combine": "median"}, "would undo a robust mean"),
        ({"algorithm": "scaffold", "clip_updates": 1}, "would undo a robust mean"),
        ({"algorithm": Truncating}, "Truncating.personalize must return one flat model"),
        ({"combine": "trimmed-mean"}, "can trim nobody"),
        ({"corrupt": "random-labels:share=0.03"}, "corrupts none of 6"),
        ({"algorithm": "ditto", "average_last": 0.5}, "another round's model"),
        ({"algorithm": "scaffold", "aggregator": "flower.FedAvg"}, "takes no algorithm"),
    ],
)
def test_what_cannot_work_is_refused_before_round_1(options, message):
    with pytest.raises(fr.InputError, match=message):
        quietly(
            DATA, network(), callbacks=[pytest.fail], **STEPS | {"users_per_round": 2} | options
        )
