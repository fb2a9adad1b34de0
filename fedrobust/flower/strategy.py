"""The Strategy: ask for losses, weigh the users, train those with weight, add up the changes."""

import logging
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from fedrobust.aggregators.base import Aggregator, Cohort, Population, normalized_weights
from fedrobust.data.federation import Indices
from fedrobust.data.scaling import PixelTotals, Scaling, fit_scaling
from fedrobust.data.split import TRAIN, draw_cohort, split_users
from fedrobust.errors import FedrobustError
from fedrobust.flower.nodes import SECONDS_TO_REPLY, Nodes
from fedrobust.flower.protocol import decode, encode
from fedrobust.flower.rounds import Callback, RoundReport, run_rounds
from fedrobust.models.state import ModelState
from fedrobust.settings import Settings
from fedrobust.training.trainer import LocalWork, Scores

MOST_FAILED_ROUNDS = 5


class RobustStrategy(Strategy):
    """Trains with any aggregator, on nodes that run this package's ClientApp.

    Attributes:
        splits: Each user's side, in the order of `nodes.users`.
        scaling: Fitted on the training users.
        training_path: How the nodes train the model, and why.
    """

    def __init__(
        self,
        aggregator: Aggregator,
        settings: Settings,
        nodes: Nodes,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        self._aggregator, self._settings, self._nodes = aggregator, settings, nodes
        self._callbacks = callbacks
        self._failed_rounds = 0
        self.splits = split_users(len(nodes.users), settings)
        self._training = np.flatnonzero(self.splits == TRAIN)
        aggregator.setup(Population(nodes.users[self._training], nodes.sizes[self._training]))

        self.scaling = Scaling.identity(nodes.example_shape)
        if nodes.needs_scaling:
            replies = nodes.exchange(nodes.request("query.pixels", self._training))
            totals = [decode(PixelTotals, reply.array_records["totals"]) for reply in replies]
            self.scaling = fit_scaling(totals)
        self._scaling = encode(**self.scaling._asdict())
        paths = (
            reply["node"]["path"] for reply in nodes.ask_all("query.path", scaling=self._scaling)
        )
        self.training_path = " / ".join(dict.fromkeys(map(str, paths)))

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int | None = None,
        timeout: float = SECONDS_TO_REPLY,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
    ) -> Result:
        """Run `num_rounds`, by default those of the settings. The two configs are not used."""
        central: dict[int, MetricRecord] = {}

        def evaluate_centrally(report: RoundReport) -> None:
            if evaluate_fn and (metrics := evaluate_fn(report.round, report.arrays)) is not None:
                central[report.round] = metrics

        evaluate_centrally(RoundReport(0, 0.0, initial_arrays, MetricRecord()))
        rounds = range(1, (num_rounds or self._settings.rounds) + 1)
        callbacks = [evaluate_centrally, *self._callbacks]
        result = run_rounds(self, grid, initial_arrays, rounds, callbacks, timeout=timeout)
        result.evaluate_metrics_serverapp = central
        return result

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        settings, nodes = self._settings, self._nodes
        users = draw_cohort(self._training, settings, server_round)
        losses = np.empty(0)
        if self._aggregator.needs_losses:
            losses = self.score(arrays, users).losses
            users, losses = users[np.isfinite(losses)], losses[np.isfinite(losses)]
        self._without_loss = settings.users_per_round - len(users)
        cohort = Cohort(nodes.users[users], nodes.sizes[users], losses, server_round)
        weights = normalized_weights(self._aggregator, cohort) if len(users) else np.empty(0)

        self._model, self._weights = arrays, weights[weights > 0]
        work = LocalWork(
            settings.seed,
            server_round,
            settings.local_epochs,
            settings.lr_at(server_round),
        )
        self._request = nodes.request(
            "train",
            users[weights > 0],
            self._weights,
            model=arrays,
            scaling=self._scaling,
            work=ConfigRecord(work._asdict()),
        )
        return self._request.messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord]:
        contents = self._request.replies(replies)
        survived = np.ones(len(self._weights), bool)
        for members, content in zip(self._request.members, contents, strict=True):
            survived[members] = ~content.array_records["outcome"]["failed"].numpy()
        metrics = MetricRecord(
            {
                "lr": self._settings.lr_at(server_round),
                "users_trained": int(survived.sum()),
                "users_failed": self._without_loss + int((~survived).sum()),
            }
        )
        if not survived.any():
            self._failed_rounds += 1
            if self._failed_rounds >= min(MOST_FAILED_ROUNDS, self._settings.rounds):
                raise diverged(server_round)
            return None, metrics
        self._failed_rounds = 0

        surviving_weight = float(self._weights[survived].sum())
        updated = {}
        for name in ModelState._fields:
            changes = (content.array_records["change"][name].numpy() for content in contents)
            updated[name] = self._model[name].numpy() + sum(changes) / surviving_weight
        return encode(**updated), metrics

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Ask for nothing: rounds are for training, and `score` evaluates on demand."""
        return []

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> None:
        return None

    def score(self, arrays: ArrayRecord, users: Indices) -> Scores:
        """Ask the nodes for the loss and error of the users at these positions."""
        request = self._nodes.request("evaluate", users, model=arrays, scaling=self._scaling)
        scores = np.empty((2, len(users)))
        for members, content in zip(request.members, self._nodes.exchange(request), strict=True):
            scores[:, members] = decode(Scores, content.array_records["scores"])
        return Scores(*scores)

    def summary(self) -> None:
        logging.getLogger("flwr").info("%r with %r", self._aggregator, self._settings)


def diverged(round: int) -> FedrobustError:
    return FedrobustError(
        f"training diverged: by round {round}, every user's loss or update was NaN or infinite. "
        "Lower the learning rate, or scale the features"
    )
