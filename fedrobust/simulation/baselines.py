"""The baselines that have no shared model to train round by round: `local` and `constant`."""

import time
from collections.abc import Sequence

import numpy as np
from torch import nn

from fedrobust._util.arrays import ModelState
from fedrobust.aggregators.baselines import Local
from fedrobust.data.split import TEST
from fedrobust.flower.constant import score_constant
from fedrobust.flower.instructions import Cohorts
from fedrobust.flower.nodes import Nodes
from fedrobust.flower.participants import Participants
from fedrobust.metrics.base import Metric
from fedrobust.models.state import read_state
from fedrobust.results.checkpoint import Ending, RunState
from fedrobust.results.history import History
from fedrobust.simulation.ending import SplitScores, summary_of, user_columns
from fedrobust.simulation.monitoring import diverged
from fedrobust.simulation.plan import RunSpec


class BaselineRun:
    """Does all its work in one segment, which its history shows as one round.

    Its ending has no parameters, and for the constant has that answer in the place of buffers.
    """

    def __init__(
        self, nodes: Nodes, module: nn.Module, spec: RunSpec, metrics: Sequence[Metric]
    ) -> None:
        self._module, self._spec = module, spec
        self.participants = Participants(nodes, spec.settings, metrics, Cohorts.ALONE)
        splits = self.participants.splits
        self._splits = {name: split for name, split in splits.items() if len(split.users)}
        self.paused_at = 0.0

    def caveat(self) -> None:
        return None

    def advance(self, *_: object) -> RunState:
        started, participants = time.perf_counter(), self.participants
        users, answer, failed = len(participants.training.users), np.zeros(0), 0
        if isinstance(self._spec.strategy, Local):
            scores, failed = self._train_alone(self._spec.strategy)
        else:
            answer, scores = score_constant(participants, list(self._splits))
        self.paused_at = time.perf_counter()
        history = History({})
        history.append(
            {
                "round": 1,
                "seconds": self.paused_at - started,
                "users_trained": users - failed,
                "users_failed": failed,
                "users_dropped": 0,
            }
        )
        model = ModelState(np.zeros(0, np.float32), answer)
        summary = summary_of(self._spec, participants, scores, history)
        ending = Ending(
            summary, model, participants.scaling, user_columns(participants, scores), {}
        )
        return RunState(model, history=history.arrays(), ending=ending)

    def _train_alone(self, local: Local) -> tuple[SplitScores, int]:
        settings, users = self._spec.settings, len(self.participants.training.users)
        passes = local.passes_in(settings.rounds, (settings.users_per_round or users) / users)
        rounds = 1 + np.arange(passes) * settings.rounds // passes
        rates = [settings.lr_at(round) for round in rounds.tolist()]
        start, metrics = read_state(self._module), self.participants.metrics
        scores, failed = self.participants.score_alone(start, self._splits, rates, metrics)
        if 2 * failed > users or not np.isfinite(scores[TEST].errors).all():
            raise diverged(passes)
        return scores, failed
