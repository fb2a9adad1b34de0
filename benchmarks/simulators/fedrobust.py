"""This package, through its Strategy, Grid and ClientApp."""

import numpy as np
from torch import nn

from benchmarks.trial import Trial
from fedrobust.aggregators.spec import parse_spec
from fedrobust.data.sources import load
from fedrobust.flower.protocol import decode, encode
from fedrobust.flower.rounds import run_rounds
from fedrobust.flower.strategy import RobustStrategy
from fedrobust.models.state import ModelState, read_state, write_state
from fedrobust.runtime.placement import place
from fedrobust.simulation import simulated_nodes, size_up
from fedrobust.training.trainer import TrainerSetup


def run(trial: Trial) -> nn.Module | float:
    case, data, module = trial.case, load(trial.data), trial.initial_model()
    placement = place(
        trial.device, trial.contender.processes, size_up(data, module, [case.settings])
    )
    setup = TrainerSetup(
        module, case.batch_size, case.users, trial.device, trial.contender.precision
    )
    with simulated_nodes(data, setup, placement) as nodes:
        strategy = RobustStrategy(parse_spec(case.strategy), case.settings, nodes)
        trial.path = strategy.training_path.partition(";")[0]
        arrays = encode(**read_state(module)._asdict())
        if case.evaluation:
            for _ in range(case.rounds):
                scores = strategy.score(arrays, np.arange(len(data.users)))
                trial.end_round()
            return float(np.average(scores.losses, weights=data.sizes))
        rounds = range(1, case.rounds + 1)
        result = run_rounds(strategy, nodes.grid, arrays, rounds, [lambda _: trial.end_round()])
    write_state(module, decode(ModelState, result.arrays))
    return module
