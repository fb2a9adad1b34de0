"""One training run on any set of Flower nodes, simulated or deployed."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from flwr.app import ArrayRecord
from torch import nn

from fedrobust._util.arrays import Arrays, joined, section
from fedrobust._util.errors import wrap_user_errors
from fedrobust.aggregators.base import Aggregator
from fedrobust.data.split import TEST, VALIDATION
from fedrobust.errors import FedrobustError
from fedrobust.flower.constant import score_constant
from fedrobust.flower.interop.stock import StockStrategy, quiet_flower
from fedrobust.flower.nodes import SECONDS_TO_REPLY, Nodes
from fedrobust.flower.participants import Participants
from fedrobust.flower.protocol import decode, encode
from fedrobust.flower.rounds import FinishedRound, run_rounds
from fedrobust.flower.strategy import RobustStrategy
from fedrobust.metrics.summary import error_statistics
from fedrobust.models.state import ModelState, read_state, with_state
from fedrobust.results.checkpoint import as_array
from fedrobust.results.history import History
from fedrobust.simulation.monitoring import Monitor, diverged
from fedrobust.simulation.plan import Run
from fedrobust.simulation.strategies import describe

BLOW_UP = 1000


@dataclass(frozen=True, eq=False)
class RoundReport:
    """What a callback sees: the round, counted from 1, and its row of the history."""

    round: int
    metrics: dict[str, float]
    _module: nn.Module = field(repr=False)
    _arrays: ArrayRecord = field(repr=False)

    @property
    def model(self) -> nn.Module:
        """A copy of the model after this round."""
        return with_state(self._module, decode(ModelState, self._arrays))


# Returning True ends the run.
Callback = Callable[[RoundReport], object]


class Experiment:
    """Trains a copy of `module` in stretches, each of which ends in a checkpoint.

    The last checkpoint also holds the outcome: the final model, and every user's scores.
    """

    def __init__(self, nodes: Nodes, module: nn.Module, run: Run, checkpoint: Arrays) -> None:
        self._module, self._run, self._settings = module, run, run.settings
        self.participants = Participants(nodes, run.settings)
        self._strategy: RobustStrategy | StockStrategy
        if isinstance(run.rule, Aggregator):
            self._strategy = RobustStrategy(run.rule, self.participants)
            if checkpoint:
                self._strategy.restore(section(checkpoint, "strategy"))
        else:
            self._strategy = StockStrategy(run.rule, self.participants, module)
        self._arrays = encode(**section(checkpoint, "model") or read_state(module)._asdict())
        self._history = History(section(checkpoint, "history"))
        self._monitor = Monitor(self.participants, section(checkpoint, "monitor"))
        self._stopped = False
        self.paused_at = 0.0

    @property
    def finished(self) -> bool:
        done = len(self._history)
        stopped = self._stopped or self._monitor.is_out_of_patience(done)
        return stopped or done >= self._settings.rounds

    def advance(self, seconds: float = math.inf, callbacks: Sequence[Callback] = ()) -> Arrays:
        """Train for about this long, or to the end if the strategy cannot be saved."""
        self._train(seconds, callbacks)
        strategy = self._strategy.save() if math.isfinite(seconds) else None
        if strategy is None:
            self._train(math.inf, callbacks)
        model = decode(ModelState, self._arrays)
        checkpoint = joined(
            strategy=strategy or {},
            model=model._asdict(),
            history=self._history.arrays(),
            monitor=self._monitor.save(),
        )
        return checkpoint | self._outcome(model) if self.finished else checkpoint

    def _train(self, seconds: float, callbacks: Sequence[Callback]) -> None:
        deadline = time.monotonic() + seconds

        def rounds() -> Iterator[int]:
            while not self.finished:
                yield len(self._history) + 1
                if time.monotonic() > deadline:
                    return

        def record(done: FinishedRound) -> None:
            row = {"round": done.round, "seconds": done.seconds}
            row |= {"lr": self._settings.lr_at(done.round)} | done.metrics
            if self._monitor.needs_model(done.round):
                row |= self._monitor.observe(done.round, decode(ModelState, done.arrays))
            self._history.append(row)
            self._monitor.require_progress(self._history)
            for callback in callbacks:
                with wrap_user_errors("a callback", done.round):
                    answer = callback(RoundReport(done.round, row, self._module, done.arrays))
                self._stopped |= isinstance(answer, bool | np.bool_) and bool(answer)

        strategy = self._strategy
        with quiet_flower():
            self._arrays = run_rounds(
                strategy, strategy.grid, self._arrays, rounds(), [record], timeout=SECONDS_TO_REPLY
            )
        self.paused_at = time.perf_counter()

    def _outcome(self, last: ModelState) -> Arrays:
        participants, history = self.participants, self._history
        model, ids = self._monitor.final_model(last), participants.nodes.users
        sides = {name: side for name, side in participants.sides.items() if len(side.users)}
        arrays = encode(**model._asdict())
        scores = {name: participants.score(arrays, side) for name, side in sides.items()}
        if not (np.isfinite(scores[TEST].losses).any() and np.isfinite(scores[TEST].errors).all()):
            raise diverged(len(history))
        if not sum(history["users_trained"]):
            raise FedrobustError(
                "no round changed the model: every user dropped out, or the strategy discarded "
                "each round, as Flower's privacy wrappers do when a reply is missing"
            )
        if not participants.nodes.classes:  # a regression can blow up and still be finite
            start = participants.score(encode(**read_state(self._module)._asdict()), sides[TEST])
            if scores[TEST].errors.mean() > BLOW_UP * start.errors.mean() > 0:
                raise diverged(len(history))
        rows = [
            (side.users, np.full(len(side.users), name), side.sizes, *scores[name])
            for name, side in sides.items()
        ]
        positions, *columns = map(np.concatenate, zip(*rows, strict=True))
        order = np.argsort(positions, kind="stable")
        names = ("user", "split", "examples", "loss", "error")
        users = {k: v[order] for k, v in zip(names, (ids[positions], *columns), strict=True)}

        summary: dict[str, Any] = {
            "strategy": self._run.label,
            "seed": self._settings.seed,
            "rounds": len(history),
            **error_statistics(scores[TEST].errors),
            "constant": score_constant(participants.nodes, participants.sides),
            "seconds_per_round": float(np.median(history["seconds"])),
            "users_failed": sum(history["users_failed"]),
            "users_dropped": sum(history["users_dropped"]),
            "best_round": self._monitor.best_round,
            "dataset": participants.nodes.dataset,
            "task": "classification" if participants.nodes.classes else "regression",
            "aggregator": describe(self._run.rule),
            "training_path": participants.training_path,
            "settings": asdict(self._settings),
        }
        if VALIDATION in scores:
            summary[VALIDATION] = error_statistics(scores[VALIDATION].errors)
        training, tally = participants.training, self._strategy.tally
        weights = tally and {"user": ids[training.users], "examples": training.sizes} | tally
        return {"summary": as_array(summary)} | joined(
            final=model._asdict(),
            scaling=participants.scaling._asdict(),
            users=users,
            weights=weights,
        )
