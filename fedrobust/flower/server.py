"""One round, from the server's side. Start reading here."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fedrobust._util.arrays import Arrays, ModelState
from fedrobust._util.devices import to_host
from fedrobust._util.terminal import notices
from fedrobust.aggregators.base import Aggregator, Cohort, Population
from fedrobust.aggregators.running_rule import RunningRule
from fedrobust.aggregators.sampling import draw_cohort
from fedrobust.aggregators.server_optimizers import ServerOptimizer
from fedrobust.aggregators.server_step import combine, step
from fedrobust.flower.participants import Participants
from fedrobust.results.checkpoint import ServerState

# Takes a round's number and its model, and returns held-out statistics if they are due.
Evaluate = Callable[[int, ModelState], dict[str, float]]


class FinishedRound(NamedTuple):
    """`seconds` covers all of the round but its evaluation."""

    model: ModelState
    seconds: float
    users_trained: int
    users_failed: int
    users_dropped: int
    metrics: dict[str, Any]


class Server:
    """Trains with any aggregator, on nodes that run this package's ClientApp.

    Attributes:
        tally: For each training user, the rounds in which they were drawn and their total weight.
    """

    def __init__(
        self, aggregator: Aggregator, participants: Participants, saved: ServerState | None
    ) -> None:
        self._participants, settings = participants, participants.settings
        self._ids = participants.nodes.users[participants.training.users]
        population = Population(self._ids, participants.training.sizes)
        self._rule = RunningRule(aggregator, population, settings.seed)
        self._optimizer = ServerOptimizer(
            settings.server_optimizer, settings.server_lr, settings.server_momentum
        )
        count = len(self._ids)
        self.tally: Arrays = {"rounds": np.zeros(count, np.int64), "weight": np.zeros(count)}
        if saved:
            self._rule.restore(saved.rule)
            self._optimizer.state = saved.optimizer
            self.tally = {name: column.copy() for name, column in saved.tally.items()}

    def run_round(self, round: int, model: ModelState, evaluate: Evaluate) -> FinishedRound:
        """Users are positions in the training split. Each stage may narrow `members` down."""
        started = time.perf_counter()
        participants, rule = self._participants, self._rule
        training, settings = participants.training, participants.settings

        # 1. Sample the cohort.
        drawn = draw_cohort(len(training.users), settings, round)
        self.tally["rounds"][drawn] += 1

        # 2. Query their losses, unless the rule ignores them.
        members, losses = drawn, np.empty(0)
        if rule.needs_losses:
            losses = participants.losses(model, training.select(drawn), round)
            members, losses = drawn[np.isfinite(losses)], losses[np.isfinite(losses)]
        without_loss = len(drawn) - len(members)

        # 3. Weigh them. Those with no weight do not train, and nor do those who drop out.
        lr = settings.lr_at(round)
        cohort = Cohort(self._ids[members], training.sizes[members], losses, round, lr)
        weights = rule.weights(cohort) if len(members) else np.empty(0)
        dropped = participants.dropped(training.select(members), round) & (weights > 0)
        chosen = (weights > 0) & ~dropped
        members, weights, cohort = members[chosen], weights[chosen], cohort.select(chosen)

        # 4. Train. Nodes send a weighted sum, or each user's change if the rule needs that.
        changes, failed = participants.train(
            model,
            training.select(members),
            None if rule.needs_updates else weights,
            round,
            cohort=training.select(drawn),
        )
        members, weights, cohort = members[~failed], weights[~failed], cohort.select(~failed)

        trained = 0
        if len(members):
            # 5. Combine the changes into one.
            change = combine(rule, changes, weights, cohort, settings.buffers == "mean")

            # 6. Step the server's optimiser.
            decay = settings.decay(settings.server_lr_schedule, round)
            if stepped := step(self._optimizer, model, change, decay):
                model, trained = stepped, len(members)
                self.tally["weight"][members] += weights / weights.sum()
        seconds = time.perf_counter() - started

        # 7. Evaluate on held-out users, in some rounds.
        statistics = evaluate(round, model)

        users_failed = without_loss + int(chosen.sum()) - trained
        return FinishedRound(model, seconds, trained, users_failed, int(dropped.sum()), statistics)

    def caveat(self) -> str | None:
        return self._rule.caveat()

    def state(self) -> ServerState | None:
        """Return all that later rounds depend on, or None if that cannot be saved."""
        if lost := self._rule.unsaveable():
            notices.print(
                f"{self._rule.name} cannot be checkpointed, and would start again if resumed: "
                f"keep {', '.join(lost)} in self.state, as arrays or numbers",
                style="yellow",
            )
            return None
        moments = {name: to_host(moment) for name, moment in self._optimizer.state.items()}
        return ServerState(self._rule.save(), moments, self.tally)
