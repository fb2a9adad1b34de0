"""`local`, `central` and `constant`, against plain loops and closed forms."""

import copy

import numpy as np
import pytest
import torch

import fedrobust as fr
from tests.support.data import random_federation
from tests.support.runs import flat, quietly, read_csv
from tests.support.tasks import NAMES, job

pytestmark = pytest.mark.usefixtures("no_kernels")

WITHIN = {"split": "within", "users_per_round": 8, "batch_size": 100, "lr": 0.2}


def descended(work, rows, rates):
    model = copy.deepcopy(work.model)
    for lr in rates:
        model.zero_grad()
        work.loss(model, *work.tensors(rows)).backward()
        torch.optim.SGD(model.parameters(), lr).step()
    return model


@pytest.mark.parametrize("name", ["classes", "sequence"])
def test_local_scores_each_users_own_model_on_their_own_rows(name):
    work = job(name)
    result = quietly(work.data(), work.model, "local", lr_schedule="cosine", **WITHIN)
    rows = {split: result.rows(split) for split in ("train", "test")}
    for user in range(8):
        theirs = {split: it[work.users[it] == user] for split, it in rows.items()}
        model = descended(work, theirs["train"], [0.2, 0.15, 0.05])
        wanted = [work.loss(model, *work.tensors(it)).item() for it in theirs.values()]
        assert result.users["loss"][result.users["user"] == user] == pytest.approx(wanted, rel=1e-4)
    with pytest.raises(fr.InputError, match="a model of their own"):
        result.predict(work.x)


@pytest.mark.parametrize("name", ["classes", "sequence"])
def test_central_descends_the_pooled_loss_without_the_faults_of_federation(name):
    work = job(name)
    faults = {"user_dropout": 0.5, "proximal_mu": 1.0, "server_optimizer": "adam"}
    result = quietly(work.data(), work.model, "central", local_epochs=2, **WITHIN | faults)
    wanted = descended(work, result.rows("train"), [0.2] * 6)
    assert flat(result.model) == pytest.approx(flat(wanted), abs=1e-5)


def test_central_draws_a_cohorts_worth_of_rows_from_all_training_users_and_no_others():
    work, batches = job("classes"), []
    x = np.arange(len(work.y), dtype=np.float32)[:, None].repeat(6, axis=1) / 64

    def note(inputs):
        batches.append((64 * inputs[:, 0]).long().tolist())
        return inputs

    settings = WITHIN | {"users_per_round": 2, "rounds": 40, "transform": note}
    result = quietly(work._replace(x=x).data(), work.model, "central", **settings)
    training = result.rows("train")
    assert {len(set(it)) for it in batches[1:]} == {len(training) // 4}
    assert set().union(*batches[1:]) == set(training)
    assert max(len(set(work.users[it])) for it in batches[1:]) > 2


@pytest.mark.parametrize("name", NAMES)
def test_constant_answers_with_the_training_rows_best_guess(name):
    work = job(name)
    result = quietly(work.data(), work.model, "constant", **WITHIN)
    known, rows = work.y[result.rows("train")], result.rows("test")
    if name == "amounts":
        guess = np.median(known, axis=0)
    elif name == "multilabel":
        guess = (known.mean(axis=0) > 0.5).astype(int)
    else:
        guess = np.bincount(known[known >= 0]).argmax()
    misses = np.abs(work.y - guess) if name == "amounts" else work.y != guess
    theirs = (rows[work.users[rows] == user] for user in range(8))
    errors = [misses[it][work.y[it] != -100].mean() for it in theirs]
    assert result.users["error"][result.users["split"] == "test"] == pytest.approx(errors)
    assert result.summary["mean_error"] == result.summary["constant"]["mean_error"]
    assert result.predict(work.x) == pytest.approx(np.broadcast_to(guess, work.y.shape))


def test_baselines_share_rows_and_a_folder_with_the_other_runs_and_can_be_extended(tmp_path):
    work, names = job("classes"), ["local", "central", "constant", "fedavg"]

    def swept(out, rounds):
        options = WITHIN | {"attacks": ["fgsm"], "progress": False, "rounds": rounds}
        outcome = fr.sweep(work.data(), work.model, names, out=tmp_path / out, **options)
        assert not outcome.failures
        return read_csv(tmp_path / out / "users.csv")

    short = swept("extended", 2)
    assert swept("extended", 4) == swept("straight", 4) != short
    keys = {name: [] for name in names}
    for row in short:
        keys[row["strategy"]].append((row["user"], row["split"], row["examples"]))
    assert all(it == keys["fedavg"] for it in keys.values())
    assert fr.load_model(tmp_path / "straight", "central", model=work.model)
    with pytest.raises(fr.InputError, match="leaves no model"):
        fr.load_model(tmp_path / "straight", "local", model=work.model)


def test_local_splits_within_users_by_default_and_central_is_not_fine_tuned():
    data = random_federation([5] * 24)
    assert quietly(data, "linear", "local", split="auto").summary["settings"]["split"] == "within"
    plain, tuned = (quietly(data, "linear", "central", finetune_epochs=it) for it in (0, 1))
    assert np.array_equal(plain.users["loss"], tuned.users["loss"])


def test_local_is_refused_for_unseen_users():
    with pytest.raises(fr.InputError, match=r"4 held-out users have none .* split='within'"):
        quietly(job("classes").data(), "mlp", "local")
