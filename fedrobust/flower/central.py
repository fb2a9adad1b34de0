"""The baseline without federation: training on everybody's examples, pooled."""

import time

import numpy as np

from fedrobust._util.arrays import Arrays, ModelState
from fedrobust.aggregators.server_optimizers import ServerOptimizer
from fedrobust.aggregators.server_step import step
from fedrobust.flower.participants import Participants
from fedrobust.flower.server import Evaluate, FinishedRound
from fedrobust.results.checkpoint import ServerState


class CentralServer:
    """Each round sees as many examples as a cohort holds, drawn from all training users."""

    def __init__(self, participants: Participants) -> None:
        self._participants = participants
        self.tally: Arrays = {}

    def run_round(self, round: int, model: ModelState, evaluate: Evaluate) -> FinishedRound:
        started, training = time.perf_counter(), self._participants.training
        users = len(training.users)
        update = self._participants.train(model, training, np.ones(users), round, training)
        stepped = None if update.failed.any() else step(ServerOptimizer(), model, update.change)
        model, trained = (stepped, users) if stepped else (model, 0)
        seconds = time.perf_counter() - started
        return FinishedRound(model, seconds, trained, users - trained, 0, evaluate(round, model))

    def caveat(self) -> None:
        return None

    def state(self) -> ServerState:
        # A checkpoint takes a state without any array for one that could not be saved.
        return ServerState({"is_pooled": np.array(True)}, {}, {}, {}, {})
