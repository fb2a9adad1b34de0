"""Whole rounds against plain PyTorch, and what a run refuses."""

import copy
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import fedrobust as fr
from fedrobust.models.building import build_model
from fedrobust.settings import Settings
from fedrobust.simulation.presets import preset_settings
from tests.support.data import handwriting, random_federation
from tests.support.runs import flat, quietly

DATA = random_federation([1, 9, 20, 4, 33, 7, 12, 5, 16, 2, 25, 11])


def simulate(data=DATA, *arguments, **options):
    return quietly(data, *arguments, **options)


def examples_of(user, data=DATA):
    rows = data.rows(np.array([user]))
    return torch.from_numpy(data.features[rows]), torch.from_numpy(data.labels[rows])


class Recorder(fr.Aggregator):
    def __init__(self):
        self.cohorts = []

    def weights(self, cohort):
        self.cohorts.append(cohort)
        return cohort.sizes * (cohort.losses >= np.median(cohort.losses))


def test_whole_rounds_match_a_plain_loop():
    torch.manual_seed(0)
    given, rule = nn.Linear(6, 3), Recorder()
    model = copy.deepcopy(given)
    result = simulate(model=given, aggregator=rule, batch_size=100, lr=0.5, lr_schedule="cosine")
    assert np.array_equal(flat(given), flat(model))

    for cohort, lr in zip(rule.cohorts, (0.5, 0.375, 0.125), strict=True):
        assert set(result.users["split"][cohort.users]) == {"train"}
        pairs = map(examples_of, cohort.users)
        losses = torch.stack([functional.cross_entropy(model(x), y) for x, y in pairs])
        assert cohort.losses == pytest.approx(losses.tolist(), abs=1e-5)
        weights = torch.tensor(cohort.sizes) * (losses > losses.median())
        model.zero_grad()
        (weights / weights.sum() * losses).sum().backward()
        torch.optim.SGD(model.parameters(), lr).step()
    assert flat(result.model) == pytest.approx(flat(model), abs=1e-6)
    assert result.history["users_trained"].tolist() == [2, 2, 2]

    pairs = map(examples_of, DATA.users)
    errors = np.array([(model(x).argmax(1) != y).double().mean() for x, y in pairs])
    assert result.users["error"] == pytest.approx(errors)
    unseen = errors[result.users["split"] == "test"]
    statistics = [
        result.summary[f"{name}_error"] for name in ("mean", "p10", "p90", "worst_decile")
    ]
    assert statistics == pytest.approx(
        [unseen.mean(), *np.percentile(unseen, [10, 90]), unseen.max()]
    )


@pytest.mark.usefixtures("no_kernels")
def test_test_users_have_no_effect_on_the_model_or_the_scaling():
    arrays = handwriting()

    def run():
        return simulate(
            fr.Federation.from_arrays(arrays["images"], arrays["labels"], arrays["writer"])
        )

    first = run()
    unseen = np.isin(arrays["writer"], first.users["user"][first.users["split"] == "test"])
    arrays["images"][unseen] //= 3
    second = run()
    assert np.array_equal(flat(first.model), flat(second.model))
    assert all(map(np.array_equal, first.scaling, second.scaling))
    assert not np.array_equal(first.users["loss"], second.users["loss"])


def test_one_aggregator_object_can_be_reused():
    rule = fr.MinMax()
    first, second, other = (simulate(aggregator=rule, seed=seed) for seed in (0, 0, 1))
    assert np.array_equal(flat(first.model), flat(second.model))
    assert not np.array_equal(flat(first.model), flat(other.model))


def test_batchnorm_statistics_are_averaged_and_its_counter_stays_an_integer():
    data = random_federation([10, 20, 30, 40])
    model = nn.Sequential(nn.BatchNorm1d(6, momentum=1.0), nn.Linear(6, 3))
    result = simulate(data, model, rounds=2, users_per_round=2, batch_size=100)
    rows = data.rows(np.flatnonzero(result.users["split"] == "train"))
    assert result.model[0].running_mean.numpy() == pytest.approx(
        data.features[rows].mean(0), abs=1e-6
    )
    assert result.model[0].num_batches_tracked.dtype == torch.int64
    assert result.model[0].num_batches_tracked == 2


@pytest.mark.parametrize("rule", ["fedavg", "superquantile:theta=1"])
def test_a_non_finite_user_is_counted_and_the_rest_renormalised(rule):
    data = copy.deepcopy(DATA)
    training = np.flatnonzero(simulate().users["split"] == "train")
    data.features[data.offsets[training[0]]] = np.nan

    class WithoutFirst(fr.Aggregator):
        def weights(self, cohort):
            return cohort.sizes * (cohort.users != training[0])

    result = simulate(data, aggregator=rule, users_per_round=6, scaling="none")
    wanted = simulate(aggregator=WithoutFirst(), users_per_round=6, scaling="none")
    assert result.summary["users_failed"] == 3
    assert flat(result.model) == pytest.approx(flat(wanted.model), abs=1e-6)


@pytest.mark.parametrize("rounds", [2, 50])
@pytest.mark.usefixtures("no_kernels")
def test_divergence_stops_the_run_with_advice(rounds):
    model = nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 3))
    with pytest.raises(fr.FedrobustError, match="Lower the learning rate"):
        simulate(model=model, lr=1e25, rounds=rounds, batch_size=2)


def test_batchnorm_survives_a_batch_of_one_and_a_constant_buffer_may_be_infinite():
    model = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4), nn.Linear(4, 3))
    model.register_buffer("mask", torch.tensor([0, -torch.inf]))
    data = random_federation([5, 5, 5, 5])
    result = simulate(data, model, rounds=1, users_per_round=2, batch_size=4, local_epochs=2)
    assert result.summary["users_failed"] == 0
    assert result.model[1].num_batches_tracked == 2
    assert result.model.mask.tolist() == [0, -torch.inf]


def test_numpy_scalars_and_inference_mode_change_nothing(tmp_path):
    plain = simulate(lr=0.5, lr_schedule="cosine")
    scalars = {"lr": np.float32(0.5), "users_per_round": np.int64(4), "workers": np.int64(0)}
    with torch.inference_mode():
        unusual = simulate(lr_schedule="cosine", out=tmp_path, **scalars)
    assert np.array_equal(flat(unusual.model), flat(plain.model))


@contextmanager
def doubles_by_default():
    torch.set_default_dtype(torch.float64)
    try:
        yield
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.usefixtures("no_kernels")
@pytest.mark.parametrize(
    "mode", [lambda: torch.autocast("cpu"), lambda: torch.device("meta"), doubles_by_default]
)
def test_the_callers_modes_of_pytorch_change_nothing(mode):
    plain = simulate(DATA, "mlp")
    with mode():
        inside = simulate(DATA, "mlp")
    assert np.array_equal(flat(inside.model), flat(plain.model))
    assert np.array_equal(inside.users["loss"], plain.users["loss"])


@pytest.mark.usefixtures("no_kernels")
def test_a_model_may_set_the_flags_of_cudnn_and_the_callers_come_back(monkeypatch):
    class Flagged(nn.Linear):
        def forward(self, x):
            with torch.backends.cudnn.flags(enabled=False):
                return super().forward(x)

    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    assert simulate(DATA, Flagged(6, 3)).summary["users_failed"] == 0
    assert torch.backends.cudnn.benchmark
    assert torch.backends.cudnn.allow_tf32


def test_an_error_in_the_model_surfaces_with_its_traceback():
    class Faulty(nn.Linear):
        def forward(self, x):
            if self.training and len(x) < 3:
                raise ZeroDivisionError("my own mistake")
            return super().forward(x)

    with pytest.raises(fr.FedrobustError, match=r"(?s)round 1.*in forward.*my own mistake"):
        simulate(model=Faulty(6, 3))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": nn.Linear(5, 3)}, "does not fit"),
        ({"model": nn.Linear(6, 2)}, "label 2, but the model has only 2 outputs"),
        ({"model": nn.Linear(6, 3).double()}, "float64"),
        ({"model": "convnet"}, "convnet needs images"),
        ({"model": "resnet"}, "unknown model 'resnet'; choose from convnet"),
        ({"aggregator": fr.FedAvg}, "instance"),
        ({"users_per_round": 7}, "only 6 of the 12 users"),
        ({"data": random_federation([5])}, "too few users"),
        ({"learning_rate": 1}, "unknown setting 'learning_rate'"),
        ({"model": lambda width: nn.Linear(width, 3)}, "may ask for shape"),
        ({"loss": nn.MSELoss()}, "the loss does not fit"),
        ({"augment": 0.1}, "augment needs images"),
        ({"patience": 2}, "needs a validation_fraction"),
        ({"resume": True}, "need a run folder"),
        ({"lr": float("nan")}, "lr must be"),
        ({"workers": 10**6}, "too many"),
    ],
)
@pytest.mark.filterwarnings("ignore:Using a target size")
def test_bad_input_is_refused_before_any_worker_starts(options, message, monkeypatch):
    monkeypatch.delattr("fedrobust.simulation.scheduler.start_workers")
    with pytest.raises(fr.InputError, match=message):
        simulate(**options)


def test_the_paper_preset_is_the_published_protocol():
    paper = Settings(**preset_settings("paper", "convnet"))
    assert (paper.rounds, paper.users_per_round, paper.batch_size) == (1000, 100, 16)
    assert [paper.lr_at(number) for number in (1, 400, 401, 1000)] == [0.32, 0.32, 0.16, 0.08]
    assert len(flat(build_model("convnet", (1, 28, 28), 62, seed=0))) == 115_646
