"""Flower's own strategies, unmodified, inside this package's runs."""

import copy
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord
from flwr.serverapp import strategy as stock
from flwr.serverapp.strategy import Strategy as FlowerStrategy
from torch import nn

from fedrobust._util.arrays import Arrays, ModelState
from fedrobust._util.errors import wrap_user_errors
from fedrobust._util.seeding import seeded_globals
from fedrobust.aggregators.sampling import draw_cohort
from fedrobust.flower.interop.user_grid import DROPPED, UserGrid
from fedrobust.flower.participants import Participants
from fedrobust.flower.protocol import encode
from fedrobust.flower.server import Evaluate, FinishedRound
from fedrobust.models.state import StateLayout

__all__ = ["FLOWER_STRATEGIES", "FlowerStrategy", "StockServer"]

FLOWER_STRATEGIES = {
    f"flower.{name}": getattr(stock, name)
    for name in stock.__all__
    if name not in ("Result", "Strategy") and "Xgb" not in name
}


class StockServer:
    """Takes the place of `Server`, and leaves each stage of a round to a copy of the strategy.

    The strategy sees named arrays, seeded generators and one node per user. The nodes that it
    finds connected are the round's cohort.
    """

    def __init__(
        self, strategy: FlowerStrategy, participants: Participants, module: nn.Module
    ) -> None:
        self._strategy, self._participants = copy.deepcopy(strategy), participants
        self._layout = StateLayout(module)
        self._grid = UserGrid(participants, self._layout)
        self.tally: Arrays = {}

    def run_round(self, round: int, model: ModelState, evaluate: Evaluate) -> FinishedRound:
        started, strategy, grid = time.perf_counter(), self._strategy, self._grid
        population, settings = len(self._participants.training.users), self._participants.settings
        grid.round, grid.connected = round, draw_cohort(population, settings, round)
        with _quiet_flower():
            with self._calling(round, phase=0):
                sent = self._named(model)
                messages = list(strategy.configure_train(round, sent, ConfigRecord(), grid))
            replies = grid.send_and_receive(messages)
            errors = [reply.error.reason for reply in replies if reply.has_error()]
            with self._calling(round, phase=1):
                named, training_metrics = strategy.aggregate_train(round, replies)
                arrays = {name: array.numpy() for name, array in (named or {}).items()}
                proposed = self._layout.flat(arrays) if arrays else None

            # A strategy may discard a round for a missing reply, which is not divergence.
            trained, dropped = 0, errors.count(DROPPED)
            failed = len(errors) - dropped
            if proposed and np.isfinite(proposed.parameters).all():
                model, trained = proposed, len(replies) - len(errors)
            elif proposed:
                failed = len(replies) - dropped
            seconds, metrics = time.perf_counter() - started, dict(training_metrics or {})

            with self._calling(round, phase=2):
                sent = self._named(model)
                messages = list(strategy.configure_evaluate(round, sent, ConfigRecord(), grid))
            if replies := grid.send_and_receive(messages):
                with self._calling(round, phase=3):
                    metrics |= strategy.aggregate_evaluate(round, replies) or {}
        statistics = metrics | evaluate(round, model)
        return FinishedRound(model, seconds, trained, failed, dropped, statistics)

    def caveat(self) -> None:
        return None

    def state(self) -> None:
        """Flower's strategies keep their state in ways that only a pickle could hold."""

    def _named(self, model: ModelState) -> ArrayRecord:
        return encode(**self._layout.named(model))

    @contextmanager
    def _calling(self, round: int, phase: int) -> Iterator[None]:
        with (
            seeded_globals(self._participants.settings.seed, round, phase),
            wrap_user_errors(type(self._strategy).__name__, round),
        ):
            yield


@contextmanager
def _quiet_flower() -> Iterator[None]:
    """Leave out the lines that Flower's strategies and mods log for every round and user."""
    logger = logging.getLogger("flwr")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(level)
