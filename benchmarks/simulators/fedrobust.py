"""This package, through its Strategy, Grid and ClientApp."""

import time
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from functools import partial
from unittest.mock import patch

import numpy as np
import torch
from torch import nn

from benchmarks.cases import Case, everyone
from benchmarks.data import load
from benchmarks.text_nets import with_mask
from benchmarks.trial import Trial
from fedrobust import Federation, RoundReport, simulate
from fedrobust.data.scaling import scaling_kind
from fedrobust.flower.participants import Participants
from fedrobust.models.matching import Match
from fedrobust.models.state import read_state
from fedrobust.runtime.placement import JobSize, place
from fedrobust.runtime.start import start_workers
from fedrobust.simulation.scheduler import nodes_on, simulated_node
from fedrobust.training.paths import select
from fedrobust.training.trainer import TrainerSetup


def run(trial: Trial) -> nn.Module | float:
    data = load(trial.data, trial.case)
    if trial.case.has_named_inputs:
        inputs = with_mask(torch.from_numpy(data.features))
        data = Federation.from_arrays(inputs, data.labels, data.users.repeat(data.sizes))
    with _allowed_paths(trial):
        return _evaluate(trial, data) if trial.case.evaluation else _train(trial, data)


def planned_workers(case: Case, data: Federation, module: nn.Module, device: str) -> int:
    """Return the number that fedrobust takes by default for the run as it is planned."""
    size = JobSize.of(data.sizes, module, [case.settings])
    size = size.on(data.features, module, tokens=bool(case.data_set.vocabulary))
    return place(device, None, size).workers


def _allowed_paths(trial: Trial) -> AbstractContextManager[object]:
    """No option chooses the training path, so this replaces the list that it is chosen from."""
    if not trial.contender.lanes_only:
        return nullcontext()
    assert trial.contender.processes == 0, "the patch would not reach a worker"
    return patch.object(select, "_candidates", lambda workload: (select.lanes_for(workload), []))


def _train(trial: Trial, data: Federation) -> nn.Module:
    case = trial.case

    def end_round(report: RoundReport) -> bool:
        trial.end_round()
        return report.round == case.rounds

    started = time.perf_counter()
    result = simulate(
        data,
        trial.initial_model(),
        case.strategy,
        callbacks=[end_round],
        workers=trial.contender.processes,
        device=trial.device,
        precision=trial.contender.precision,
        **asdict(case.settings),
    )
    trial.run_seconds = time.perf_counter() - started
    trial.path = result.summary["training_path"]
    return result.model


def _evaluate(trial: Trial, data: Federation) -> float:
    case, module = trial.case, trial.initial_model()
    workers, precision = trial.contender.processes, trial.contender.precision
    placement = place(trial.device, workers, JobSize.of(data.sizes, module, [case.settings]))
    node = partial(
        simulated_node,
        TrainerSetup(Match(module, scaling=scaling_kind(data)), trial.device, precision),
    )
    with start_workers(placement, node, data) as pool:
        participants = Participants(nodes_on(pool)(placement.shards), case.settings)
        trial.path = participants.training_path
        state, users = read_state(module), everyone(data)
        for _ in range(case.rounds):
            scores = participants.score(state, users)
            trial.end_round()
    return float(np.average(scores.losses, weights=data.sizes))
