"""What methods keep between rounds: it is saved whole, and only for users who were drawn."""

import numpy as np
import pytest
from torch import nn

import fedrobust as fr
from fedrobust.results.checkpoint import read_checkpoint
from tests.support.data import random_federation
from tests.support.runs import flat, quietly

pytestmark = pytest.mark.usefixtures("no_kernels", "no_report")

METHODS = [
    "fedavg:algorithm=scaffold",
    "minmax:algorithm=scaffold,outliers=auto",
    "superquantile:algorithm=ditto,finetune_epochs=1",
    "qfedavg:algorithm=fedbn",
    "median:algorithm=fedper",
    "group-dro:corrupt=random-labels",
    "drfa:corrupt=noisy-inputs,clip_updates=0.1",
    "tilted:sampler=power-of-choice,combine=median",
    "fedavg:sampler=poisson,corrupt=reversed-updates",
    "superquantile:dp_noise=1,server_optimizer=adam",
    "central",
]


def grouped():
    data = random_federation([8, 14, 6, 8, 10, 12, 7, 9])
    users = data.users.repeat(data.sizes)
    return fr.Federation.from_arrays(data.features, data.labels, users, user_groups=users % 3)


def network():
    return nn.Sequential(nn.Linear(6, 5), nn.LayerNorm(5), nn.Tanh(), nn.Linear(5, 3))


def assert_same_results(first, second):
    assert np.array_equal(flat(first.model), flat(second.model))
    for name, column in first.users.items():
        assert np.array_equal(column, second.users[name], equal_nan=column.dtype.kind == "f"), name


@pytest.mark.parametrize("method", METHODS)
def test_an_interrupted_run_resumes_bit_for_bit(method, tmp_path, checkpoint_every_round):
    def interrupt(report):
        if report.round == 4:
            raise KeyboardInterrupt

    settings = {"rounds": 6, "users_per_round": 3, "split": "within", "batch_size": 4}
    unbroken = quietly(grouped(), network, method, **settings)
    with pytest.raises(KeyboardInterrupt):
        quietly(grouped(), network, method, out=tmp_path, callbacks=[interrupt], **settings)
    rounds = []
    note = [lambda report: rounds.append(report.round)]
    resumed = quietly(
        grouped(), network, method, out=tmp_path, resume=True, callbacks=note, **settings
    )
    assert rounds == [4, 5, 6]
    assert_same_results(resumed, unbroken)


def test_among_100_000_users_only_those_drawn_have_a_state(tmp_path):
    random = np.random.default_rng(0)
    x, users = random.normal(size=(200_000, 2)), np.arange(200_000) // 2
    data = fr.Federation.from_arrays(x, x[:, 0] > 0, users)
    result = quietly(data, algorithm="scaffold", users_per_round=5, out=tmp_path)
    (checkpoint,) = tmp_path.glob("runs/*/checkpoint.npz")
    kept = read_checkpoint(checkpoint).server.algorithm["store/users"]
    assert kept == np.count_nonzero(result.weights["rounds"]) == 15


@pytest.mark.parametrize("algorithm", ["scaffold", "ditto"])
def test_states_that_spill_to_disk_and_are_scored_in_turns_change_nothing(algorithm, monkeypatch):
    settings = {"rounds": 6, "users_per_round": 3, "split": "within", "algorithm": algorithm}
    in_memory = quietly(grouped(), network, **settings)
    monkeypatch.setattr("fedrobust.results.state_store.MAX_BYTES_IN_MEMORY", 300)
    monkeypatch.setattr("fedrobust.flower.participants.BYTES_OF_STATES_TO_SCORE", 600)
    assert_same_results(quietly(grouped(), network, **settings), in_memory)


def test_a_run_is_extended_from_its_states_and_refused_without_them(tmp_path):
    settings = {"users_per_round": 3, "algorithm": "ditto", "split": "within"}
    quietly(grouped(), rounds=2, out=tmp_path, **settings)
    extended = quietly(grouped(), rounds=4, out=tmp_path, resume=True, **settings)
    assert_same_results(extended, quietly(grouped(), rounds=4, **settings))
    next(tmp_path.glob("runs/*/states.sqlite")).unlink()
    with pytest.raises(fr.InputError, match=r"states\.sqlite is missing"):
        quietly(grouped(), rounds=6, out=tmp_path, resume=True, **settings)


def test_a_state_too_large_to_store_is_refused_before_round_1():
    class Huge(fr.LocalAlgorithm):
        def init(self, model):
            return {"table": model[:1].expand(300_000_000)}

    with pytest.raises(fr.InputError, match="would keep 1,200 MB of each user"):
        quietly(grouped(), algorithm=Huge())


def test_a_resume_refuses_another_algorithm(tmp_path):
    class Pulled(fr.LocalAlgorithm):
        def __init__(self, pull):
            self.pull = pull

        def update(self, users):
            return users.train(pull=self.pull)

    pulled = quietly(grouped(), algorithm=Pulled(0.5), out=tmp_path, batch_size=4)
    assert flat(pulled.model) == pytest.approx(
        flat(quietly(grouped(), proximal_mu=0.5, batch_size=4).model), abs=1e-6
    )
    with pytest.raises(fr.InputError, match="cannot resume"):
        quietly(grouped(), algorithm=Pulled(0.7), out=tmp_path, resume=True, batch_size=4)
