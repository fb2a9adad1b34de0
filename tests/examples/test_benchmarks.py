"""The benchmarks' contenders do the same work, and the GPU check reports what it measures."""

from argparse import Namespace
from dataclasses import replace
from importlib import import_module

import numpy as np
import pytest
import torch

import fedrobust as fr
from benchmarks import gpu_check, precision
from benchmarks.cases import CIFAR, SUITES, Case, Work, exchanged
from benchmarks.data import data_source, load
from benchmarks.gpu_targets import LANES, Figure, Target
from benchmarks.measure import measure
from benchmarks.nets import NETS
from benchmarks.simulators import command
from benchmarks.trial import Contender, Trial
from fedrobust.cli import main
from fedrobust.training.paths.lanes import LanesPath
from tests.training.paths.test_lanes import TracedStream

pytestmark = pytest.mark.usefixtures("no_kernels")


@pytest.fixture
def writers(tmp_path):
    random, path = np.random.default_rng(0), tmp_path / "writers.npz"
    writer = np.arange(12).repeat(np.arange(3, 15))
    images = random.integers(256, size=(len(writer), 28, 28), dtype=np.uint8)
    np.savez(path, images=images, labels=np.arange(len(writer)) % 62, writer=writer)
    return str(path)


def trained(case, contender, source, folder):
    Work.save(load(source, case), case, folder)
    trial = Trial(case, contender, source, "cpu", folder)
    return import_module(f"benchmarks.simulators.{contender.simulator}").run(trial), trial


@pytest.mark.parametrize(
    ("name", "parameters"),
    [("cifar-cnn", 1_626_442), ("cnn-dropout", 1_206_590), ("cnn-leaf", 6_603_710)],
)
def test_networks_have_their_published_sizes(name, parameters):
    assert sum(it.numel() for it in NETS[name]().parameters()) == parameters


@pytest.mark.parametrize("name", [name for name in NETS if name != CIFAR.model])
def test_networks_take_femnist(name):
    assert NETS[name]()(torch.zeros(2, 1, 28, 28)).shape == (2, 62)


def test_synthetic_cifar_suits_its_network(tmp_path):
    data = fr.load(data_source("unused", replace(CIFAR, users=2), tmp_path, small=True))
    assert CIFAR.network()(torch.from_numpy(data.features).float()[:2]).shape == (2, data.classes)
    assert set(data.sizes) == {50}


@pytest.mark.parametrize("peer", ["loop", "pfl"])
def test_contenders_reach_the_same_model_and_running_statistics(peer, writers, tmp_path):
    if peer == "pfl":
        pytest.importorskip("pfl")
    case = Case("cnn-batchnorm", users=3, rounds=2)  # one batch a user, so shuffles do not matter
    ours, _ = trained(case, Contender("fedrobust", 0), writers, tmp_path)
    theirs, _ = trained(case, Contender(peer), writers, tmp_path)
    for name, value in ours.state_dict().items():
        if value.is_floating_point():
            torch.testing.assert_close(theirs.state_dict()[name], value, rtol=1e-3, atol=1e-4)


def tiny(data, **changes):
    case = next(it for it in SUITES["workloads"] + SUITES["sequences"] if it.data == data)
    return replace(case, users=2, rounds=2, planned_rounds=None, **changes)


@pytest.fixture
def plays(tmp_path):
    random, path = np.random.default_rng(0), tmp_path / "plays.npz"
    users = np.arange(5).repeat([2, 3, 4, 5, 6])
    x, y = random.integers(97, size=(2, len(users), 5))
    x[0, 0], y[::2, 2:] = 96, -100
    np.savez(path, x=x, y=y, users=users)
    return str(path)


@pytest.mark.parametrize("peer", ["loop", "pfl"])
@pytest.mark.parametrize("data", ["shakespeare", "sites"])
def test_contenders_agree_on_padding_adamw_and_a_split_within_users(data, peer, plays, tmp_path):
    if peer == "pfl":
        pytest.importorskip("pfl")
    case, source = tiny(data, optimizer="adamw", lr=0.01), plays
    if data == "sites":
        case = replace(case, batch_size=320, optimizer="sgd", lr=1.0)
        source = data_source("unused", case, tmp_path, small=True)
    ours, _ = trained(case, Contender("fedrobust", 0), source, tmp_path)
    theirs, _ = trained(case, Contender(peer), source, tmp_path)
    torch.testing.assert_close(theirs.state_dict(), ours.state_dict(), rtol=0, atol=5e-4)


@pytest.mark.usefixtures("no_report")
def test_the_command_does_the_work_of_the_python_api(plays, tmp_path):
    case, out = tiny("shakespeare"), tmp_path / "out"
    module, trial = trained(case, Contender("fedrobust", 0), plays, tmp_path)
    assert not main(command.arguments(trial, out))
    report = command.report(trial, out)
    assert len(report["round_seconds"]) == case.rounds
    assert report["loss"] == pytest.approx(trial.work.test_loss(case, module, "cpu"), rel=1e-6)


def test_peers_send_buffers_but_no_frozen_weights():
    module = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.InstanceNorm1d(2, affine=True))
    module[0].requires_grad_(False).register_buffer("count", torch.zeros(1))
    assert set(exchanged(module)) == {"0.count", "1.weight", "1.bias"}


def test_lanes_can_be_forced_and_a_long_run_cut_short(writers, tmp_path, monkeypatch):
    monkeypatch.setattr(LanesPath, "stream_type", TracedStream)
    case = Case("linear", users=2, rounds=2, planned_rounds=1000)
    _, trial = trained(case, LANES, writers, tmp_path)
    assert trial.path.startswith(LanesPath.name)
    assert len(trial.round_ends) == 2


@pytest.mark.skipif(torch.cuda.is_available(), reason="a card keeps this model in float32")
def test_the_comparison_of_precisions_rounds_one_run_of_each_pair(writers):
    flags = Namespace(rounds=2, users=3)
    exact, rounded = (
        precision.train(fr.load(writers), "tanh-mlp", 1, it, flags) for it in ("float32", "auto")
    )
    assert "float32" in exact.summary["training_path"]
    assert "bf16" in rounded.summary["training_path"]
    assert 0 < np.abs(exact.users["loss"] - rounded.users["loss"]).max() < 0.05


def rows(capsys):
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("|")]
    cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[2:]]
    return {name: rest for name, *rest in cells}


def test_gpu_check_judges_each_target_and_goes_on_past_a_failure(monkeypatch, capsys):
    def broken(_):
        raise RuntimeError("a long log\nout of memory")

    def twenty(_):
        return Figure(20, "a path", "")

    targets = {
        "broken": Target("", "ms", 30, None, broken),
        "quick": Target("", "ms", 30, 10, twenty),
        "slow": Target("", "s", 15, 10, twenty),
        "ahead": Target("", "x", 15, 40, twenty),
        "behind": Target("", "x", 30, 40, twenty),
    }
    monkeypatch.setattr(gpu_check, "ALL_TARGETS", targets)
    assert gpu_check.main(["--device", "cpu", "--only", *targets]) == 1
    printed = rows(capsys)
    assert [row[4] for row in printed.values()] == ["failed", "pass", "miss", "pass", "miss"]
    assert printed["broken"][-1] == "out of memory"
    assert printed["quick"][1:6] == ["30 ms", "10 ms", "20.0 ms", "pass", "a path"]
    assert gpu_check.main(["--device", "cpu", "--only", "quick", "ahead"]) == 0
    assert gpu_check.main(["--device", "cpu", "--only", "quick", "--seconds", "0"]) == 1
    assert rows(capsys)["quick"][4] == "not measured"


@pytest.mark.slow
def test_gpu_check_measures_a_real_trial(writers, capsys):
    gpu_check.main(["--device", "cpu", "--tiny", "--data", writers, "--only", "batchnorm"])
    *_, measured, verdict, path, _ = rows(capsys)["batchnorm"]
    assert float(measured.removesuffix(" ms")) > 0
    assert verdict in ("pass", "miss")
    assert "float32" in path


@pytest.mark.slow
def test_a_trial_past_its_time_limit_is_stopped(writers, tmp_path):
    case = Case("lenet", users=2, rounds=3)
    Work.save(fr.load(writers), case, tmp_path)
    with pytest.raises(TimeoutError):
        measure(Trial(case, Contender("loop"), writers, "cpu", tmp_path), time_limit=0)
    assert not (tmp_path / "0.json").exists()
