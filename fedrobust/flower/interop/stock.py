"""Flower's own strategies, unmodified, inside this package's runs."""

import copy
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp import strategy as stock
from torch import nn

from fedrobust._util.arrays import Arrays
from fedrobust._util.errors import wrap_user_errors
from fedrobust._util.seeding import seeded_globals
from fedrobust.aggregators.sampling import draw_cohort
from fedrobust.errors import InputError
from fedrobust.flower.interop.user_grid import DROPPED, UserGrid
from fedrobust.flower.participants import Participants
from fedrobust.flower.protocol import decode, encode
from fedrobust.flower.strategy import round_metrics
from fedrobust.models.state import ModelState, StateLayout


def stock_class(name: str) -> type[stock.Strategy]:
    names = [key for key in stock.__all__ if key not in ("Result", "Strategy") and "Xgb" not in key]
    for known in names:
        if known.lower() == name.lower():
            return getattr(stock, known)
    raise InputError(f"Flower has no strategy {name!r}; choose from {', '.join(names)}")


class StockStrategy(stock.Strategy):
    """Shows a copy of a strategy named arrays and seeded generators, as one node per user.

    The nodes that it finds connected are the round's cohort.
    """

    def __init__(
        self, strategy: stock.Strategy, participants: Participants, module: nn.Module
    ) -> None:
        self._strategy, self._participants = copy.deepcopy(strategy), participants
        self._layout = StateLayout(module)
        self.grid = UserGrid(participants, self._layout)
        self.tally: Arrays = {}

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        population, settings = len(self._participants.training.users), self._participants.settings
        self.grid.round = server_round
        self.grid.connected = draw_cohort(population, settings, server_round)
        with self._calling(server_round, 0):
            named = self._named(arrays)
            return list(self._strategy.configure_train(server_round, named, config, grid))

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord]:
        received = list(replies)
        reasons = [reply.error.reason for reply in received if reply.has_error()]
        dropped = reasons.count(DROPPED)
        with self._calling(server_round, 1):
            named, theirs = self._strategy.aggregate_train(server_round, received)
            arrays = {name: array.numpy() for name, array in (named or {}).items()}
            model = self._layout.flat(arrays) if arrays else None
        usable = model is not None and np.isfinite(model.parameters).all()
        trained = len(received) - len(reasons) if usable else 0
        # A strategy may discard a round for a missing reply, which is not divergence.
        failed = len(reasons) - dropped if usable or model is None else len(received) - dropped
        metrics = round_metrics(trained, failed, dropped)
        metrics.update(theirs or {})
        return encode(**model._asdict()) if model and usable else None, metrics

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        with self._calling(server_round, 2):
            named = self._named(arrays)
            return list(self._strategy.configure_evaluate(server_round, named, config, grid))

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        with self._calling(server_round, 3):
            return self._strategy.aggregate_evaluate(server_round, replies)

    def summary(self) -> None:
        self._strategy.summary()

    def save(self) -> None:
        """Flower's strategies keep their state in ways that only a pickle could hold."""

    def _named(self, arrays: ArrayRecord) -> ArrayRecord:
        return encode(**self._layout.named(decode(ModelState, arrays)))

    @contextmanager
    def _calling(self, round: int, phase: int) -> Iterator[None]:
        with (
            seeded_globals(self._participants.settings.seed, round, phase),
            wrap_user_errors(type(self._strategy).__name__, round),
        ):
            yield


@contextmanager
def quiet_flower() -> Iterator[None]:
    """Leave out the lines that Flower's strategies and mods log for every round and user."""
    logger = logging.getLogger("flwr")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(level)
