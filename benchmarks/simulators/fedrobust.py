"""This package, through its Strategy, Grid and ClientApp."""

import time
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from functools import partial
from unittest.mock import patch

import numpy as np
from torch import nn

import fedrobust
from benchmarks.trial import Trial
from fedrobust.data.scaling import scaling_kind
from fedrobust.data.split import ExampleRange, Split
from fedrobust.flower.participants import Participants
from fedrobust.models.matching import Match
from fedrobust.models.state import read_state
from fedrobust.runtime.placement import JobSize, place
from fedrobust.runtime.start import start_workers
from fedrobust.simulation.scheduler import nodes_on, simulated_node
from fedrobust.training.paths import select
from fedrobust.training.paths.lanes import LanesPath
from fedrobust.training.trainer import TrainerSetup


def run(trial: Trial) -> nn.Module | float:
    data = fedrobust.load(trial.data)
    with _allowed_paths(trial):
        return _evaluate(trial, data) if trial.case.evaluation else _train(trial, data)


def _allowed_paths(trial: Trial) -> AbstractContextManager[object]:
    """No option chooses the training path, so this replaces the list that it is chosen from."""
    if not trial.contender.lanes_only:
        return nullcontext()
    assert trial.contender.processes == 0, "the patch would not reach a worker"
    return patch.object(select, "_candidates", lambda *_: ([LanesPath], []))


def _train(trial: Trial, data: fedrobust.Federation) -> nn.Module:
    case = trial.case

    def end_round(report: fedrobust.RoundReport) -> bool:
        trial.end_round()
        return report.round == case.rounds

    started = time.perf_counter()
    result = fedrobust.simulate(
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


def _evaluate(trial: Trial, data: fedrobust.Federation) -> float:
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
        state = read_state(module)
        everyone = Split(np.arange(len(data.users)), data.sizes, ExampleRange())
        for _ in range(case.rounds):
            scores = participants.score(state, everyone)
            trial.end_round()
    return float(np.average(scores.losses, weights=data.sizes))
