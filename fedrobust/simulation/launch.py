"""Checks a simulation, decides where it runs, and wires the data, the ClientApp and the workers."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import nn

from fedrobust._util.errors import require_choice
from fedrobust._util.fingerprints import fingerprint
from fedrobust._util.terminal import notices
from fedrobust._util.user_code import load_loss
from fedrobust.data.federation import Federation
from fedrobust.data.split import TRAIN, given_sizes, split_users
from fedrobust.errors import InputError
from fedrobust.flower.client import client_app
from fedrobust.flower.grid import WorkerGrid, serve
from fedrobust.flower.nodes import Nodes
from fedrobust.models.building import (
    Model,
)
from fedrobust.models.loss import LossFunction
from fedrobust.results.environment import hardware, versions
from fedrobust.results.folder import RunFolder
from fedrobust.results.identity import identity
from fedrobust.results.result import Outcome
from fedrobust.results.tensorboard import require_tensorboard
from fedrobust.runtime.placement import JobSize, cluster_address, place
from fedrobust.runtime.start import start_workers
from fedrobust.runtime.workers import Handler, InProcessWorker, Workers
from fedrobust.settings import PRECISIONS, Settings
from fedrobust.simulation.assessment import Assessment
from fedrobust.simulation.format1 import as_it_was_read, is_format_1, with_old_defaults
from fedrobust.simulation.plan import Run, as_list, with_cohort
from fedrobust.simulation.prepare import prepare
from fedrobust.simulation.run import Callback
from fedrobust.simulation.scheduler import NodesFor, Runner, Task, stretch_handler
from fedrobust.simulation.suitability import check_suitability
from fedrobust.training.trainer import Trainer, TrainerSetup


class Options(NamedTuple):
    """What all the runs of one launch share. `cohort` is a default, cut down to fit the data."""

    loss: LossFunction | str | None = None
    attacks: Sequence[str] = ()
    workers: int | None = None
    device: str = "auto"
    precision: str = "auto"
    scaling: str = "auto"
    ray_address: str | None = None
    tensorboard: bool = False
    progress: bool = True
    save_examples: bool = False
    callbacks: Sequence[Callback] = ()
    cohort: int | None = None

    @classmethod
    def separate(cls, given: dict[str, Any]) -> tuple["Options", dict[str, Any]]:
        """Return the options among these keywords, and the rest."""
        ours = {key: value for key, value in given.items() if key in cls._fields[:-2]}
        ours["attacks"] = as_list(ours.get("attacks") or ())
        return cls(**ours), {key: value for key, value in given.items() if key not in ours}


@torch.inference_mode(False)  # which also turns gradients on, whatever the caller has set
def launch(
    data: Federation,
    model: Model | None,
    runs: list[Run],
    options: Options,
    folder: RunFolder | None,
) -> Outcome:
    if not isinstance(data, Federation):
        raise InputError("data must be a Federation, from fedrobust.load or Federation.from_arrays")
    begun = folder.begun if folder else None
    if begun and is_format_1(begun):
        data, runs = as_it_was_read(data, begun), [with_old_defaults(run) for run in runs]
        model = begun["shared"]["model"] if model is None else model
    runs = _checked_runs(data, runs, options)
    loss = load_loss(options.loss) if isinstance(options.loss, str) else options.loss
    prepared = prepare(data, model, loss, options.scaling, format_1=is_format_1(begun))
    check_suitability(prepared, runs, options.attacks)
    # Before the workers start, so that they inherit the data's fingerprint.
    shared = identity(data, prepared.model, prepared.module, loss)
    shared |= {"precision": options.precision, "scaling": options.scaling}
    if runs[0].settings.split == "given":
        shared["given_split"] = fingerprint(data.splits)
    data, interface = prepared.data, prepared.interface
    initial_model = cache(prepared.initial_model)
    job = size_up(data, prepared.module, [run.settings for run in runs])
    with _cluster(address := cluster_address(options.ray_address)):
        placement = place(options.device, options.workers, job, on_cluster=bool(address))
        tasks = [Task(run, initial_model(run.settings.seed), placement.shards) for run in runs]
        setup = TrainerSetup(prepared.match, placement.device, options.precision)
        assess = Assessment(data, setup, options.attacks)
        runner = Runner(
            tasks, interface, folder, shared, options.progress, options.tensorboard, assess
        )
        if options.progress:
            left = f"; {len(runner.pending)} of {len(runs)} runs to do" * (len(runs) > 1)
            notices.print(f"{data!r}; {placement}{left}")
            notices.print("Inputs: " + "; ".join(prepared.described_inputs()))
        provenance = {"device": placement.device, "workers": placement.workers}
        provenance["inputs"] = prepared.described_inputs()
        provenance |= {"versions": versions(), "hardware": hardware(placement.device)}
        try:
            if runner.pending:
                host = _host_of_runs if placement.whole_runs else simulated_node
                with start_workers(placement, partial(host, setup), data) as workers:
                    if placement.whole_runs:
                        runner.side_by_side(workers)
                    else:
                        runner.one_after_another(nodes_on(workers), options.callbacks)
        finally:
            runner.summarize(provenance)
    runner.report(data if data.public or options.save_examples else None)
    return runner.outcome


def simulated_node(setup: TrainerSetup, data: Federation) -> Handler:
    """Act as a Flower node with every user."""
    trainer = Trainer(data, setup)
    return serve(client_app(lambda _: trainer))


def nodes_on(workers: Workers) -> NodesFor:
    return cache(lambda shards: Nodes(WorkerGrid(workers, shards)))


def size_up(data: Federation, module: nn.Module, runs: Sequence[Settings]) -> JobSize:
    cohorts = [run.users_per_round or len(data.users) // 2 for run in runs]
    passes = [users * run.local_epochs for users, run in zip(cohorts, runs, strict=True)]
    in_all = sum(run.rounds * users for run, users in zip(runs, passes, strict=True))
    return JobSize(
        users_per_round=max(cohorts),
        examples_per_round=max(passes) * data.sizes.mean(),
        examples_in_all=in_all * data.sizes.mean() + len(runs) * len(data.labels),
        parameters=sum(parameter.numel() for parameter in module.parameters()),
        runs=len(runs),
    )


def _host_of_runs(setup: TrainerSetup, data: Federation) -> Handler:
    return stretch_handler(nodes_on(InProcessWorker(simulated_node(setup, data))))


def _checked_runs(data: Federation, runs: list[Run], options: Options) -> list[Run]:
    require_choice("precision", options.precision, PRECISIONS)
    if options.tensorboard:
        require_tensorboard()
    facts = len(data.users), data.splits is not None
    runs = [run._replace(settings=run.settings.with_split(*facts)) for run in runs]
    given = given_sizes(data)
    training = (len(split_users(data.sizes, run.settings, given)[TRAIN].users) for run in runs)
    return [
        with_cohort(run, options.cohort, users) for run, users in zip(runs, training, strict=True)
    ]


def _cluster(address: str | None) -> AbstractContextManager[None]:
    if not address:
        return nullcontext()
    from fedrobust.runtime.cluster import joined_cluster

    return joined_cluster(address)
