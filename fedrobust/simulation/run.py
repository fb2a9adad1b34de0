"""One training run on any set of Flower nodes, simulated or deployed: the one round loop."""

import copy
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from fedrobust._util.arrays import ModelState
from fedrobust._util.errors import wrap_user_errors
from fedrobust.aggregators.base import Aggregator
from fedrobust.aggregators.baselines import Central
from fedrobust.data.split import TEST
from fedrobust.errors import FedrobustError
from fedrobust.flower.central import CentralServer
from fedrobust.flower.instructions import Cohorts
from fedrobust.flower.interop.stock import StockServer
from fedrobust.flower.nodes import Nodes
from fedrobust.flower.participants import Participants
from fedrobust.flower.private_server import PrivateServer
from fedrobust.flower.server import Server
from fedrobust.flower.user_states import UserStates
from fedrobust.metrics.base import Metric
from fedrobust.models.state import read_state, with_state
from fedrobust.results.checkpoint import Ending, RunState
from fedrobust.results.history import History
from fedrobust.simulation.ending import (
    corrupt_shares,
    held_out_statistics,
    summary_of,
    user_columns,
    weight_columns,
)
from fedrobust.simulation.monitoring import Monitor, diverged
from fedrobust.simulation.plan import RunSpec
from fedrobust.training.requests import Scores

BLOW_UP = 1000


@dataclass(frozen=True, eq=False)
class RoundReport:
    """What a callback sees after each round.

    Attributes:
        strategy: The run's label.
        seed: The run's seed.
        round: Counted from 1.
        metrics: The round's row of the history.
    """

    strategy: str
    seed: int
    round: int
    metrics: dict[str, float]
    _module: nn.Module = field(repr=False)
    _state: ModelState = field(repr=False)

    @property
    def model(self) -> nn.Module:
        """A copy of the model after this round."""
        return with_state(self._module, self._state)


# Returning True ends the run.
Callback = Callable[[RoundReport], object]


class Run:
    """Trains `module`'s numbers, from a saved state, in segments that each end in a new one."""

    def __init__(
        self,
        nodes: Nodes,
        module: nn.Module,
        spec: RunSpec,
        saved: RunState,
        metrics: Sequence[Metric] = (),
        states_file: Path | None = None,
    ) -> None:
        self._module, self._spec, self._settings = module, spec, spec.settings
        strategy: Any = spec.strategy
        cohorts = Cohorts.POOLED if isinstance(strategy, Central) else Cohorts.DRAWN
        states = None
        if spec.algorithm:
            kept = saved.server.algorithm if saved.server else {}
            text = spec.settings.algorithm or ""
            states = UserStates(nodes, text, spec.algorithm, kept, states_file)
        self.participants = Participants(nodes, spec.settings, metrics, cohorts, states)
        self.server: Server | PrivateServer | StockServer | CentralServer
        if spec.settings.is_private:
            self.server = PrivateServer(strategy, self.participants, saved.server)
        elif isinstance(strategy, Aggregator):
            self.server = Server(strategy, spec.sampler, self.participants, saved.server)
        elif isinstance(strategy, Central):
            self.server = CentralServer(self.participants)
        else:
            self.server = StockServer(strategy, self.participants, module)
        # A copy, since Ray hands arrays over read-only.
        self._model = copy.deepcopy(saved.model) or read_state(module)
        self._history = History(saved.history)
        self._monitor = Monitor(self.participants, saved.monitor)
        self._stopped = False
        self.paused_at = 0.0

    @property
    def is_finished(self) -> bool:
        done = len(self._history)
        stopped = self._stopped or self._monitor.is_out_of_patience(done)
        return stopped or done >= self._settings.rounds

    def caveat(self) -> str | None:
        return self.server.caveat()

    def advance(self, seconds: float = math.inf, callbacks: Sequence[Callback] = ()) -> RunState:
        """Train for about this long, or to the end if the strategy cannot be saved."""
        self._train(seconds, callbacks)
        server = self.server.state() if math.isfinite(seconds) else None
        if server is None:
            self._train(math.inf, callbacks)
        ending = self._ending() if self.is_finished else None
        return RunState(
            self._model.on_host(), server, self._monitor.state(), self._history.arrays(), ending
        )

    def _train(self, seconds: float, callbacks: Sequence[Callback]) -> None:
        deadline = time.monotonic() + seconds
        while not self.is_finished:
            round = len(self._history) + 1
            done = self.server.run_round(round, self._model, self._monitor.evaluate)
            self._model = done.model
            row = {
                "round": round,
                "seconds": done.seconds,
                "lr": self._settings.lr_at(round),
                "users_trained": done.users_trained,
                "users_failed": done.users_failed,
                "users_dropped": done.users_dropped,
                **done.metrics,
            }
            self._history.append(row)
            self._monitor.require_progress(self._history)
            label, seed = self._spec.label, self._settings.seed
            report = RoundReport(label, seed, round, row, self._module, self._model)
            for callback in callbacks:
                with wrap_user_errors("a callback", round):
                    answer = callback(report)
                self._stopped |= _is_true(answer)
            if time.monotonic() > deadline:
                break
        self.paused_at = time.perf_counter()

    def _ending(self) -> Ending:
        participants, model = self.participants, self._monitor.final_model(self._model.on_host())
        splits = {name: split for name, split in participants.splits.items() if len(split.users)}
        metrics, rounds = participants.metrics, len(self._history)
        scores = participants.score_as_served(model, splits, metrics)
        self._require_trained(scores[TEST])
        summary = summary_of(self._spec, participants, scores, self._history)
        summary["best_round"] = self._monitor.best_round
        if caveat := self.caveat():
            summary["caveat"] = caveat
        if isinstance(self.server, PrivateServer):
            summary["privacy"] = self.server.privacy(rounds)
        users, weights = user_columns(participants, scores), {}
        if participants.has_personal_models:
            shared = {
                name: participants.score(model, it, 0, metrics) for name, it in splits.items()
            }
            summary["global"] = held_out_statistics(participants, shared)
            columns = user_columns(participants, shared)
            users |= {f"global_{it.name}": columns[it.name] for it in metrics}
        if self.server.tally:
            weights = weight_columns(participants, self.server.tally)
        if self._settings.corrupt:
            summary["corrupt"] = corrupt_shares(participants, self.server.tally)
        return Ending(summary, model, participants.scaling, users, weights)

    def _require_trained(self, test: Scores) -> None:
        participants, rounds = self.participants, len(self._history)
        if not (np.isfinite(test.losses).any() and np.isfinite(test.errors).all()):
            raise diverged(rounds)
        if not sum(self._history["users_trained"]):
            raise FedrobustError(
                "no round changed the model: every user dropped out, or the strategy discarded "
                "each round, as Flower's privacy wrappers do when a reply is missing"
            )
        if not participants.nodes.classes:  # a regression can blow up and still be finite
            start = participants.score(read_state(self._module), participants.splits[TEST])
            if test.errors.mean() > BLOW_UP * start.errors.mean() > 0:
                raise diverged(rounds)


def _is_true(answer: Any) -> bool:
    """A comparison of arrays or tensors counts too. What a logger happens to return does not."""
    is_one_value = getattr(answer, "shape", None) in ((), (1,))
    return (answer.item() if is_one_value else answer) is True
