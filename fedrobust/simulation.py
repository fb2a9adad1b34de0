"""Simulation: the data, the ClientApp and the workers on one machine."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from fedrobust.aggregators.base import Aggregator
from fedrobust.aggregators.spec import describe, parse_spec
from fedrobust.data.federation import Federation
from fedrobust.data.split import split_users
from fedrobust.errors import InputError, require_choice
from fedrobust.experiment import run_experiment
from fedrobust.flower.client import client_app
from fedrobust.flower.grid import WorkerGrid, serve
from fedrobust.flower.nodes import Nodes
from fedrobust.models.checks import check_model
from fedrobust.models.networks import reference_network
from fedrobust.results.environment import hardware, versions
from fedrobust.results.folder import RunFolder
from fedrobust.results.result import Result
from fedrobust.runtime.placement import Job, Placement, place
from fedrobust.runtime.workers import Handler, start_workers
from fedrobust.settings import PRECISIONS, Settings
from fedrobust.terminal import notices
from fedrobust.training.trainer import Trainer, TrainerSetup


class Run(NamedTuple):
    label: str
    aggregator: Aggregator
    settings: Settings


def simulate(
    data: Federation,
    model: nn.Module | str = "convnet",
    aggregator: Aggregator | str = "fedavg",
    *,
    rounds: int = 100,
    users_per_round: int = 20,
    workers: int | None = None,
    device: str = "auto",
    precision: str = "auto",
    out: str | PathLike[str] | None = None,
    progress: bool = True,
    **settings: Any,
) -> Result:
    """Train on some users with one aggregator, and score the result on all of them.

    Args:
        data: The users and their examples.
        model: A classifier that returns logits, which is left as it is; or `"convnet"`,
            `"linear"` or `"mlp"`.
        aggregator: A rule, or its text, such as `"superquantile:theta=0.3"`.
        rounds: The number of rounds.
        users_per_round: The size of each round's cohort.
        workers: 0 runs in this process, and N on N Ray actors. By default, Ray for large CPU jobs.
        device: `"auto"`, `"cpu"` or `"cuda"`.
        precision: `"auto"`, `"float32"` or `"bf16"`.
        out: A run folder to write.
        progress: Whether to show the plan and a progress bar.
        **settings: `local_epochs`, `batch_size`, `lr`, `lr_schedule`, `test_fraction`,
            `validation_fraction` and `seed`; see `fedrobust.settings.Settings`.

    Raises:
        InputError: Something given is not usable. Raised before any worker starts.
        FedrobustError: Training diverged, or a worker failed.
    """
    if not isinstance(aggregator, Aggregator | str):
        raise InputError(f"aggregator must be an Aggregator instance or a name; got {aggregator!r}")
    run = Run(
        aggregator if isinstance(aggregator, str) else describe(aggregator),
        parse_spec(aggregator) if isinstance(aggregator, str) else aggregator,
        Settings(rounds=rounds, users_per_round=users_per_round, **settings),
    )
    with nullcontext() if out is None else RunFolder(Path(out)) as folder:
        (result,) = simulate_runs(data, model, [run], workers, device, precision, folder, progress)
    return result


@torch.inference_mode(False)  # which also turns gradients on, whatever the caller has set
def simulate_runs(
    data: Federation,
    model: nn.Module | str,
    runs: Sequence[Run],
    workers: int | None,
    device: str,
    precision: str,
    folder: RunFolder | None,
    progress: bool,
) -> list[Result]:
    """Carry out runs that share a batch size, one after another on the same workers."""
    if not isinstance(data, Federation):
        raise InputError("data must be a Federation, from fedrobust.load or Federation.from_arrays")
    if not isinstance(model, nn.Module | str):
        raise InputError(f"model must be a torch.nn.Module or a name; got {model!r}")
    require_choice("precision", precision, PRECISIONS)
    for run in runs:
        split_users(len(data.users), run.settings)

    def initial_model(seed: int) -> nn.Module:
        if isinstance(model, str):
            return reference_network(model, data.example_shape, data.classes, seed)
        return copy.deepcopy(model).cpu()

    module = initial_model(runs[0].settings.seed)
    check_model(module, data.example_shape, data.classes)
    job = size_up(data, module, [run.settings for run in runs])
    placement = place(device, workers, job)
    setup = TrainerSetup(
        module, runs[0].settings.batch_size, job.users_per_round, placement.device, precision
    )
    if progress:
        notices.print(f"{data!r}; {placement}")

    provenance = {
        "data_fingerprint": data.fingerprint,  # before the workers start, so that they inherit it
        "model": model if isinstance(model, str) else type(model).__name__,
        "device": placement.device,
        "workers": placement.workers,
        "versions": versions(),
        "hardware": hardware(placement.device),
    }
    results = []
    with simulated_nodes(data, setup, placement) as nodes:
        for index, (label, aggregator, settings) in enumerate(runs):
            result = run_experiment(
                nodes,
                initial_model(settings.seed),
                aggregator,
                settings,
                label=label,
                progress=progress,
                announce_path=progress and not index,
            )
            if folder:
                folder.add(result, provenance)
            results.append(result)
    return results


@contextmanager
def simulated_nodes(data: Federation, setup: TrainerSetup, placement: Placement) -> Iterator[Nodes]:
    """Start workers that each act as a Flower node with every user."""
    with start_workers(placement, partial(_simulated_node, setup), data) as workers:
        yield Nodes(WorkerGrid(workers))


def size_up(data: Federation, module: nn.Module, runs: Sequence[Settings]) -> Job:
    per_round = [run.users_per_round * run.local_epochs * data.sizes.mean() for run in runs]
    training = sum(run.rounds * examples for run, examples in zip(runs, per_round, strict=True))
    return Job(
        users_per_round=max(run.users_per_round for run in runs),
        examples_per_round=max(per_round),
        examples_in_all=training + len(runs) * len(data.labels),
        parameters=sum(parameter.numel() for parameter in module.parameters()),
    )


def _simulated_node(setup: TrainerSetup, rank: int, data: Federation) -> Handler:
    trainer = Trainer(data, setup)
    return serve(client_app(lambda _: trainer), rank)
