"""Each task and local optimiser, from `simulate` to `predict`, against a plain per-user loop."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import fedrobust as fr
from fedrobust.aggregators.registry import AGGREGATORS
from fedrobust.training.paths import select
from tests.support.runs import flat, quietly
from tests.support.tasks import NAMES, VOCABULARY, job

pytestmark = pytest.mark.usefixtures("no_kernels")

ROUNDS, EPOCHS = 2, 3
STEPS = {"rounds": ROUNDS, "local_epochs": EPOCHS, "batch_size": 12}
OPTIMIZERS = {
    "sgd": partial(torch.optim.SGD, lr=0.2, weight_decay=0.1),
    "adam": partial(torch.optim.Adam, lr=0.02, weight_decay=0.1),
    "adamw": partial(torch.optim.AdamW, lr=0.02, weight_decay=0.1),
}


def plain_loop(work, training_rows, optimizer):
    model = copy.deepcopy(work.model)
    for _ in range(ROUNDS):
        total = 0
        for user in np.unique(work.users[training_rows]):
            local, (x, y) = copy.deepcopy(model), work.tensors(work.users == user)
            its_optimizer = optimizer(local.parameters())
            for _ in range(EPOCHS):
                its_optimizer.zero_grad()
                work.loss(local, x, y).backward()
                its_optimizer.step()
            total += flat(local) * len(y) / len(training_rows)
        nn.utils.vector_to_parameters(torch.from_numpy(total), model.parameters())
    return model


def assert_matches_plain_loop(result, work, optimizer):
    wanted = plain_loop(work, result.rows("train"), optimizer)
    assert flat(result.model) == pytest.approx(flat(wanted), abs=2e-5)
    losses = [work.loss(wanted, *work.tensors(work.users == it)).item() for it in range(8)]
    assert result.users["loss"] == pytest.approx(losses, rel=1e-4)


@pytest.mark.parametrize("path", ["batched", "per-user loop"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("name", NAMES)
def test_each_task_and_optimizer_matches_a_plain_loop(name, optimizer, path, monkeypatch):
    if path != "batched":
        monkeypatch.setattr(select, "_candidates", lambda _: ([], []))
    work, oracle = job(name), OPTIMIZERS[optimizer]
    settings = STEPS | oracle.keywords | {"local_optimizer": optimizer}
    result = quietly(work.data(), work.model, **settings)
    assert result.summary["training_path"].startswith(path), result.summary["training_path"]
    assert_matches_plain_loop(result, work, oracle)


@pytest.mark.parametrize("name", NAMES)
def test_errors_are_those_of_the_predictions_and_a_saved_model_gives_them(name, tmp_path):
    work = job(name)
    result = quietly(work.data(), work.model, out=tmp_path / "run")
    predicted = result.predict(work.x)
    misses = np.abs(predicted - work.y) if name == "amounts" else predicted != work.y
    errors = [misses[work.users == it][work.y[work.users == it] != -100].mean() for it in range(8)]
    assert result.users["error"] == pytest.approx(errors, rel=1e-5)
    loaded = fr.load_model(tmp_path / "run", model=work.model)
    assert np.array_equal(loaded.predict(work.x), predicted)
    assert (tmp_path / "run/report.html").exists()


@pytest.mark.parametrize("name", NAMES[1:])
def test_every_strategy_lowers_the_loss_of_each_task(name):
    work, names = job(name), [*AGGREGATORS, "flower.FedAvg", "local", "central"]
    settings = {"split": "within", "rounds": 3, "users_per_round": 4, "lr": 0.05}
    outcome = fr.sweep(
        work.data(user_groups=work.users % 2), work.model, names, progress=False, **settings
    )
    assert not outcome.failures
    rows = outcome.results[0].rows("train")
    before = [work.loss(work.model, *work.tensors(rows[work.users[rows] == it])) for it in range(8)]
    for result in outcome.results:
        after = result.users["loss"][result.users["split"] == "train"]
        assert after.mean() < torch.stack(before).mean(), result.summary["strategy"]


class Weighted(fr.Classification):
    def forward(self, model, batch):
        return model(batch["features"])

    def loss(self, outputs, batch):
        each = functional.cross_entropy(outputs, batch["y"], reduction="none")
        return batch["weight"] * each, batch["weight"]


@pytest.mark.parametrize("path", ["batched", "per-user loop"])
def test_a_users_own_task_may_weigh_examples_by_an_input(path, monkeypatch, tmp_path, no_report):
    if path != "batched":
        monkeypatch.setattr(select, "_candidates", lambda _: ([], []))

    def loss(model, x, y):
        each = functional.cross_entropy(model(x["features"]), y, reduction="none")
        return (each * x["weight"]).sum() / x["weight"].sum()

    work = job("classes")
    weights = np.random.default_rng(1).uniform(0.01, 0.1, len(work.y)).astype(np.float32)
    work = work._replace(x={"features": work.x, "weight": weights}, loss=loss)
    settings = STEPS | OPTIMIZERS["sgd"].keywords
    result = quietly(work.data(), work.model, task=Weighted(), out=tmp_path / "run", **settings)
    assert result.summary["training_path"].startswith(path), result.summary["training_path"]
    assert_matches_plain_loop(result, work, OPTIMIZERS["sgd"])
    with pytest.raises(fr.InputError, match="your own task, Weighted"):
        fr.load_model(tmp_path / "run", model=work.model)
    loaded = fr.load_model(tmp_path / "run", model=work.model, task=Weighted())
    assert np.array_equal(loaded.predict(work.x), result.predict(work.x))


def smoothed(outputs, targets):
    return functional.cross_entropy(outputs.transpose(1, 2), targets, label_smoothing=0.1)


POSITIVES = torch.tensor([1.0, 2.0, 3.0])


@pytest.mark.parametrize(
    ("name", "loss", "head"),
    [
        ("sequence", nn.CrossEntropyLoss(label_smoothing=0.1), None),
        ("sequence", smoothed, None),
        ("multilabel", nn.BCEWithLogitsLoss(pos_weight=POSITIVES), None),
        ("multilabel", nn.BCELoss(), nn.Sigmoid()),
        ("multilabel", None, nn.Sigmoid()),
        ("amounts", nn.HuberLoss(), None),
    ],
)
def test_a_users_own_loss_or_head(name, loss, head):
    work, plain = job(name), smoothed if name == "sequence" else loss or nn.BCELoss()
    work = work._replace(
        model=nn.Sequential(work.model, head) if head else work.model,
        loss=lambda model, x, y: plain(model(x), y if name == "sequence" else y.float()),
    )
    result = quietly(work.data(), work.model, loss=loss, **STEPS | OPTIMIZERS["sgd"].keywords)
    assert_matches_plain_loop(result, work, OPTIMIZERS["sgd"])
    if name == "multilabel":
        wrong = (result.outputs(work.x).numpy() > (0.5 if head else 0)) != work.y
        errors = [wrong[work.users == it].mean() for it in range(8)]
        assert result.users["error"] == pytest.approx(errors)


def test_a_padding_token_that_the_loss_ignores_is_no_error():
    work = job("sequence")
    y = np.where(work.y < 0, 0, 1 + work.y % 6)
    result = quietly(
        work._replace(y=y).data(), work.model, loss=nn.CrossEntropyLoss(ignore_index=0)
    )
    wrong = result.predict(work.x) != y
    errors = [wrong[work.users == it][y[work.users == it] != 0].mean() for it in range(8)]
    assert result.users["error"] == pytest.approx(errors)


def test_built_in_models_scale_each_amount_by_itself():
    work = job("amounts")
    unit, origin = np.array([1, 1000, 0.01]), np.array([0, 5e4, -3])
    plain, moved = (
        quietly(work._replace(y=y).data(), "linear").predict(work.x)
        for y in (work.y, work.y * unit + origin)
    )
    assert (moved - origin) / unit == pytest.approx(plain, abs=1e-3)


def test_text_gets_the_gru_and_perplexity_and_adam_its_own_rate():
    result = quietly(job("sequence").data(), None, local_optimizer="adamw", preset="quick")
    assert isinstance(result.model.gru, nn.GRU)
    assert result.summary["settings"]["lr"] == 1e-3
    assert result.users["perplexity"] == pytest.approx(np.exp(result.users["loss"]), rel=1e-5)


def changed(name, **changes):
    work = job(name)
    return work._replace(**{key: change(work) for key, change in changes.items()})


def with_entry(array, value):
    array = array.copy()
    array[31, 0] = value
    return array


class TinyForCausalLM(nn.Embedding):
    pass


@pytest.mark.parametrize(
    ("work", "options", "message"),
    [
        (changed("sequence", x=lambda it: with_entry(it.x, 7)), {}, "token 7 is outside .* of 7"),
        (changed("sequence", x=lambda it: with_entry(it.x, -1)), {}, "token -1 is outside"),
        (changed("sequence", y=lambda it: with_entry(it.y, 9)), {}, "label 9, but .* only 7"),
        (changed("sequence", y=lambda it: with_entry(it.y, -1)), {}, "row 31 .* has label -1"),
        (changed("sequence", y=lambda it: it.y[:, :4]), {}, r"4 tokens need \(4, classes\)"),
        (changed("sequence", y=lambda it: it.y[..., None, None]), {}, "y needs a number or a row"),
        (
            changed("sequence", y=lambda it: np.where(it.users[:, None] == 2, -100, it.y)),
            {},
            "examples of user 2",
        ),
        (
            changed("sequence", y=lambda it: it.x, model=lambda _: TinyForCausalLM(7, VOCABULARY)),
            {},
            "y repeats the input tokens",
        ),
        (changed("multilabel", task=lambda _: None), {}, "task='multilabel'"),
        (changed("multilabel", task=lambda _: None, model=lambda _: None), {}, "task='multilabel'"),
        (changed("multilabel", task=lambda _: "classification"), {}, "argmax"),
        (changed("multilabel", y=lambda it: with_entry(it.y, 2)), {}, "must be 0 or 1"),
        (changed("multilabel", y=lambda it: it.y[:, :2]), {}, r"gives \(3,\) .* needs \(2,\)"),
        (job("multilabel"), {"loss": nn.BCELoss()}, "loss"),
        (job("amounts"), {"objective": "pgd"}, "one label or amount an example"),
        (job("amounts"), {"task": Weighted()}, "labels were read for regression"),
        (job("classes"), {"local_optimizer": "adam", "momentum": 0.9}, "momentum is for sgd"),
        (
            changed(
                "keywords", x=lambda it: it.x | {"input_ids": with_entry(it.x["input_ids"], 8)}
            ),
            {},
            "token 8 is outside",
        ),
        (changed("keywords", x=lambda it: it.x | {"typo": it.y}), {}, "unexpected keyword"),
        (changed("keywords", x=lambda it: it.x | {"mask": it.y[1:]}), {}, "mask has 55"),
        (changed("keywords", model=lambda _: "mlp"), {}, "by name"),
    ],
)
def test_a_mistake_gets_one_line_before_round_1(work, options, message):
    with pytest.raises(fr.InputError, match=message) as caught:
        quietly(work.data(), work.model, callbacks=[pytest.fail], **options)
    assert "\n" not in str(caught.value)
