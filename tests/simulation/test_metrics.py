"""Metrics in a run, against scikit-learn on the rows that the run says it tested."""

import numpy as np
import pytest
import torch
from sklearn import metrics as sklearn
from torch import nn

import fedrobust as fr
from tests.support.runs import quietly, read_csv
from tests.support.tasks import job

pytestmark = [
    pytest.mark.usefixtures("no_kernels"),
    pytest.mark.filterwarnings("ignore::UserWarning"),  # scikit-learn's, on users of one class
]


def patients():
    """Few different rows, so that scores tie. User 0 has one class."""
    random = np.random.default_rng(0)
    users, x = random.integers(6, size=400), random.integers(3, size=(400, 2)).astype(np.float32)
    y = (x.sum(axis=1) + random.normal(size=400) > 3) & (users > 0)
    return x, y.astype(int), users


def largest_logit(outputs, targets):
    return outputs.max()


def assert_equals_scikit_learn(head=None, loss=None, **options):
    x, y, users = patients()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 1), head or nn.Identity())
    asked = ["auc", "balanced_error", "f1", sklearn.brier_score_loss, largest_logit]
    data, settings = fr.Federation.from_arrays(x, y, users), {"split": "within", "rounds": 20}
    result = quietly(data, model, metrics=asked, loss=loss, lr=0.5, **settings | options)
    tested, rows = result.users["split"] == "test", result.rows("test")
    for user in range(6):
        theirs = rows[users[rows] == user]
        logits = result.model[0](torch.from_numpy(x[theirs])).detach().flatten()
        truth, predicted = y[theirs], result.predict(x[theirs])
        wanted = {
            "error": 1 - sklearn.accuracy_score(truth, predicted),
            "auc": sklearn.roc_auc_score(truth, logits),
            "balanced_error": 1 - sklearn.balanced_accuracy_score(truth, predicted),
            "f1": sklearn.f1_score(truth, predicted, zero_division=np.nan),
            "brier_score_loss": ((logits.sigmoid().numpy() - truth) ** 2).mean(),
            "largest_logit": logits.max().item(),
        }
        found = {name: result.users[name][tested][user] for name in wanted}
        assert found == pytest.approx(wanted, rel=1e-4, nan_ok=True)
    auc, values = result.summary["metrics"]["auc"], result.users["auc"][tested]
    assert (result.summary["metric"], auc["users"], auc["undefined"]) == ("auc", 5, 1)
    assert auc["mean"] == pytest.approx(np.nanmean(values))
    assert auc["tail"] == pytest.approx(np.nanpercentile(values, 10))


@pytest.mark.parametrize(
    ("head", "loss"), [(None, None), (nn.Sigmoid(), None), (nn.Sigmoid(), nn.BCELoss())]
)
def test_each_metric_equals_scikit_learns_with_ties_and_one_class(head, loss):
    assert_equals_scikit_learn(head, loss)


def test_a_users_function_gets_the_models_own_shape_for_the_constant_too():
    x, y, users = patients()

    def log_loss(outputs, targets):
        return nn.BCEWithLogitsLoss()(outputs, targets.float().view(-1, 1))

    data = fr.Federation.from_arrays(x, y, users)
    result = quietly(data, nn.Linear(2, 1), metrics=[log_loss], split="within")
    share, rows = y[result.rows("train")].mean(), result.rows("test")
    wanted = -np.log(np.where(y, share, 1 - share))[rows[users[rows] == 1]].mean()
    assert result.summary["constant"]["by_user"]["log_loss"]["1"] == pytest.approx(wanted)
    with pytest.raises(fr.InputError, match="log_loss"):
        quietly(data, nn.Linear(2, 2), metrics=[log_loss], callbacks=[pytest.fail])


def assert_padding_is_left_out(**options):
    work = job("sequence")
    result = quietly(work.data(), work.model, metrics=["perplexity", "top2", "f1"], **options)
    for user in range(8):
        x, y = work.x[work.users == user], work.y[work.users == user]
        chances, truth = result.outputs(x).double().softmax(2).numpy()[y >= 0], y[y >= 0]
        wanted = {
            "perplexity": np.exp(sklearn.log_loss(truth, chances, labels=range(7))),
            "top_2": sklearn.top_k_accuracy_score(truth, chances, k=2, labels=range(7)),
            "f1": sklearn.f1_score(truth, chances.argmax(1), average="macro"),
        }
        assert {it: result.users[it][user] for it in wanted} == pytest.approx(wanted, rel=1e-5)


def test_padding_is_left_out():
    assert_padding_is_left_out()


def test_rmse_is_in_the_datas_units():
    work = job("amounts")
    y = 100 * work.y[:, 0] + 1000
    result = quietly(work._replace(y=y).data(), "linear", metrics="rmse")
    pairs = ((y[work.users == it], result.predict(work.x[work.users == it])) for it in range(8))
    wanted = [sklearn.root_mean_squared_error(*pair) for pair in pairs]
    assert result.users["rmse"] == pytest.approx(wanted, rel=1e-5)


def test_imbalanced_classes_get_more_metrics_and_an_undefined_one_is_an_empty_cell(tmp_path):
    data = fr.Federation.from_arrays(*patients())
    quietly(data, split="within", out=tmp_path / "run")
    first = read_csv(tmp_path / "run/users.csv")[0]
    assert list(first)[-3:] == ["error", "balanced_error", "auc"]
    assert (first["user"], first["auc"]) == ("0", "")
    with pytest.raises(fr.InputError, match="metrics was"):
        quietly(data, split="within", out=tmp_path / "run", resume=True, metrics=["f1"])


@pytest.mark.parametrize(
    ("name", "best"), [("auc", np.nanargmax), ("balanced_error", np.nanargmin)]
)
def test_early_stopping_keeps_the_round_with_the_best_tail_of_the_leading_metric(name, best):
    x, y, users = patients()
    x = x + np.random.default_rng(1).normal(size=x.shape)
    settings = {"split": "within", "validation_fraction": 0.2, "evaluate_every": 1, "patience": 4}
    data = fr.Federation.from_arrays(x, y, users)
    result = quietly(data, "mlp", metrics=[name], rounds=40, lr=0.3, **settings)
    tails = result.history[f"validation_tail_{name}"]
    assert len(set(tails)) > 2
    assert result.summary["best_round"] == best(tails) + 1 == len(tails) - 4
    assert result.summary["validation"]["metrics"][name]["tail"] == tails[best(tails)]


def test_rows_are_positions_as_given_and_a_given_split_fixes_them():
    x, y, users = patients()
    sides = np.random.default_rng(2).choice(["train", "validation", "test"], len(y))
    result = quietly(fr.Federation.from_arrays(x, y, users, split=sides), split="given")
    for name in ("train", "validation", "test"):
        assert np.array_equal(result.rows(name), np.flatnonzero(sides == name))
    with pytest.raises(fr.InputError, match="must be one of"):
        result.rows("holdout")


def test_an_unknown_metric_is_refused_before_round_1():
    with pytest.raises(fr.InputError, match="unknown metric 'acu'; choose from"):
        quietly(job("classes").data(), metrics=["acu"], callbacks=[pytest.fail])
