"""The Strategy: ask for losses, weigh the users, train those with weight, add up the changes."""

import logging
from collections.abc import Iterable

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fedrobust._util.arrays import Arrays, joined, section
from fedrobust._util.terminal import notices
from fedrobust.aggregators.base import Aggregator, Cohort, Population
from fedrobust.aggregators.running_rule import RunningRule
from fedrobust.aggregators.sampling import draw_cohort
from fedrobust.aggregators.server_optimizers import ServerOptimizer
from fedrobust.flower.participants import Participants
from fedrobust.flower.protocol import decode, encode
from fedrobust.models.state import ModelState


class RobustStrategy(Strategy):
    """Trains with any aggregator, on nodes that run this package's ClientApp.

    Attributes:
        tally: For each training user, the rounds in which they were drawn and their total weight.
    """

    def __init__(self, aggregator: Aggregator, participants: Participants) -> None:
        self._participants, self.grid = participants, participants.nodes.grid
        self._settings = settings = participants.settings
        self._ids = participants.nodes.users[participants.training.users]
        self._name = type(aggregator).__name__
        population = Population(self._ids, participants.training.sizes)
        self._rule = RunningRule(aggregator, population, settings.seed)
        self._optimizer = ServerOptimizer(
            settings.server_optimizer, settings.server_lr, settings.server_momentum
        )
        count = len(self._ids)
        self.tally: Arrays = {"rounds": np.zeros(count, np.int64), "weight": np.zeros(count)}

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        participants, training = self._participants, self._participants.training
        drawn = draw_cohort(len(self._ids), self._settings, server_round)
        self.tally["rounds"][drawn] += 1
        losses, members = np.empty(0), drawn
        if self._rule.needs_losses:
            losses = participants.losses(arrays, training.select(drawn), server_round)
            members, losses = drawn[np.isfinite(losses)], losses[np.isfinite(losses)]
        lr = self._settings.lr_at(server_round)
        cohort = Cohort(self._ids[members], training.sizes[members], losses, server_round, lr)
        weights = self._rule.weights(cohort) if len(members) else np.empty(0)
        dropped = participants.dropped(training.select(members), server_round) & (weights > 0)
        chosen = (weights > 0) & ~dropped

        self._model, self._cohort = decode(ModelState, arrays), cohort.select(chosen)
        self._members, self._weights = members[chosen], weights[chosen]
        self._without_loss, self._dropped = len(drawn) - len(members), int(dropped.sum())
        self._training = participants.ask_to_train(
            arrays,
            training.select(self._members),
            None if self._rule.needs_updates else self._weights,
            server_round,
            training.select(drawn),
        )
        return self._training.request.messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord]:
        change, failed = self._training.read(replies)
        model = None if failed.all() else self._step(change, ~failed, server_round)
        trained = 0 if model is None else int((~failed).sum())
        metrics = round_metrics(trained, self._without_loss + len(failed) - trained, self._dropped)
        return None if model is None else encode(**model._asdict()), metrics

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Ask for nothing: `Participants.score` evaluates on demand."""
        return []

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> None:
        return None

    def summary(self) -> None:
        logging.getLogger("flwr").info("%s with %r", self._name, self._settings)

    def save(self) -> Arrays | None:
        """Return all that later rounds depend on, or None if that cannot be saved."""
        if lost := self._rule.unsaveable():
            notices.print(
                f"{self._name} cannot be checkpointed, and would start again if resumed: "
                f"keep {', '.join(lost)} in self.state, as arrays or numbers",
                style="yellow",
            )
            return None
        return joined(rule=self._rule.save(), optimizer=self._optimizer.state, tally=self.tally)

    def restore(self, saved: Arrays) -> None:
        self._rule.restore(section(saved, "rule"))
        self._optimizer.state, self.tally = section(saved, "optimizer"), section(saved, "tally")

    def _step(self, change: ModelState, survived: np.ndarray, round: int) -> ModelState | None:
        weights = self._weights[survived]
        total = float(weights.sum())
        if self._rule.needs_updates:
            rows = slice(None) if survived.all() else survived
            update = self._rule.combine(change.parameters[rows], weights, self._cohort.select(rows))
            buffers = change.buffers[rows]
            if self._settings.buffers == "mean" or not buffers.size:
                drift = weights @ buffers / total
            else:
                drift = self._rule.combine_buffers(buffers, weights, self._cohort.select(rows))
        else:
            update, drift = change.parameters / total, change.buffers / total
        decay = self._settings.decay(self._settings.server_lr_schedule, round)
        parameters = self._optimizer.step(self._model.parameters, update, decay)
        if parameters is None:
            return None
        self.tally["weight"][self._members[survived]] += weights / total
        return ModelState(parameters, self._model.buffers + drift)


def round_metrics(trained: int, failed: int, dropped: int) -> MetricRecord:
    return MetricRecord(
        {"users_trained": trained, "users_failed": failed, "users_dropped": dropped}
    )
