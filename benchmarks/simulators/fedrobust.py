"""This package, through its Strategy, Grid and ClientApp."""

from dataclasses import asdict, replace
from functools import partial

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
from fedrobust.training.trainer import TrainerSetup


def run(trial: Trial) -> nn.Module | float:
    case, data, module = trial.case, fedrobust.load(trial.data), trial.initial_model()
    workers, precision = trial.contender.processes, trial.contender.precision
    if not case.evaluation:
        result = fedrobust.simulate(
            data,
            module,
            case.strategy,
            callbacks=[lambda _: trial.end_round()],
            workers=workers,
            device=trial.device,
            precision=precision,
            **asdict(replace(case.settings, evaluate_every=case.rounds + 1)),
        )
        trial.path = result.summary["training_path"].partition(";")[0]
        return result.model

    placement = place(trial.device, workers, JobSize.of(data.sizes, module, [case.settings]))
    node = partial(
        simulated_node,
        TrainerSetup(Match(module, scaling=scaling_kind(data)), trial.device, precision),
    )
    with start_workers(placement, node, data) as pool:
        participants = Participants(nodes_on(pool)(placement.shards), case.settings)
        trial.path = participants.training_path.partition(";")[0]
        state = read_state(module)
        everyone = Split(np.arange(len(data.users)), data.sizes, ExampleRange())
        for _ in range(case.rounds):
            scores = participants.score(state, everyone)
            trial.end_round()
    return float(np.average(scores.losses, weights=data.sizes))
