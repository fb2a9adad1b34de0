"""One round, from the server's side. Start reading here."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from fedrobust._util.arrays import Arrays, ModelState
from fedrobust._util.devices import to_host
from fedrobust._util.indices import Indices
from fedrobust._util.randomness import Purpose, generator
from fedrobust._util.terminal import notices
from fedrobust.aggregators.base import Aggregator, Cohort, Population, Vector
from fedrobust.aggregators.fedavg import FedAvg
from fedrobust.aggregators.registry import parse_robust_mean
from fedrobust.aggregators.running_rule import RunningRule
from fedrobust.aggregators.running_sampler import RunningSampler
from fedrobust.aggregators.sampling import BySize, Poisson, Sampler, Uniform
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
        self,
        aggregator: Aggregator,
        sampler: Sampler,
        participants: Participants,
        saved: ServerState | None,
    ) -> None:
        self._participants, settings = participants, participants.settings
        nodes, training = participants.nodes, participants.training
        groups = None if nodes.user_groups is None else nodes.user_groups[training.users]
        self._population = Population(nodes.users[training.users], training.sizes, groups)
        count = len(training.users)
        self._rule = self._combiner = RunningRule(aggregator, self._population, settings.seed)
        if robust_mean := parse_robust_mean(settings.combine):
            self._combiner = RunningRule(robust_mean, self._population)
        # The weights that users have in every round, if neither the rule nor the sampler adapts.
        self._lasting_weights = None
        if isinstance(aggregator, FedAvg) and isinstance(sampler, Uniform | Poisson | BySize):
            everyone = Cohort(self._population.users, training.sizes, np.empty(0), 0)
            self._lasting_weights = everyone.shares(aggregator.weighting)
        size, sampled = settings.users_per_round or count, saved.sampler if saved else {}
        self._sampler = RunningSampler(sampler, self._population, size, sampled, settings.seed)
        self._optimizer = ServerOptimizer(
            settings.server_optimizer, settings.server_lr, settings.server_momentum
        )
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
        losses_of = _LossQuery(participants, model, round)
        random = generator(settings.seed, Purpose.COHORT, round)
        drawn, factors = self._sampler.sample(round, random, losses_of)
        self.tally["rounds"][drawn] += 1

        # 2. Query their losses, unless the rule ignores them.
        members, losses = drawn, losses_of(drawn) if rule.needs_losses else np.empty(0)
        cohort = self._cohort(drawn, losses, factors, round)
        if not np.isfinite(losses).all():
            members, cohort = drawn[np.isfinite(losses)], cohort.select(np.isfinite(losses))
        without_loss = len(drawn) - len(members)

        # 3. Weigh them. Those with no weight do not train, and nor do those who drop out.
        weights = rule.weights(cohort) if len(members) else np.empty(0)
        dropped = participants.dropped(training.select(members), round) & (weights > 0)
        chosen = (weights > 0) & ~dropped
        members, weights, cohort = members[chosen], weights[chosen], cohort.select(chosen)

        # 4. Train. Nodes send a weighted sum, or each user's change if the rule needs that.
        combiner = self._combiner
        with self._means_of_states(members, weights):
            changes, failed, norms = participants.train(
                model,
                training.select(members),
                None if combiner.needs_updates and not combiner.needs_only_norms else weights,
                round,
                cohort=training.select(drawn),
                wants_norms=combiner.needs_only_norms,
            )
        members, weights, cohort = members[~failed], weights[~failed], cohort.select(~failed)

        trained = 0
        if len(members):
            # 5. Combine the changes into one.
            change = combine(combiner, changes, weights, cohort, settings.buffers == "mean")
            if norms is not None:
                factor = combiner.step_factor(norms[~failed] ** 2, weights, cohort)
                change = change._replace(parameters=factor * change.parameters)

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
        states = self._participants.states
        if states and states.are_on_nodes:
            return None
        for part in (self._rule, self._sampler):
            if lost := part.unsaveable():
                notices.print(
                    f"{part.name} cannot be checkpointed, and would start again if resumed: "
                    f"keep {', '.join(lost)} in self.state, as arrays or numbers",
                    style="yellow",
                )
                return None
        moments = {name: to_host(moment) for name, moment in self._optimizer.state.items()}
        kept = states.save() if states else {}
        return ServerState(self._rule.save(), moments, self.tally, self._sampler.save(), kept)

    def _cohort(self, users: Indices, losses: Vector, factors: Vector | None, round: int) -> Cohort:
        everyone, settings = self._population, self._participants.settings
        groups = None if everyone.groups is None else everyone.groups[users]
        ids, sizes, lr = everyone.users[users], everyone.sizes[users], settings.lr_at(round)
        return Cohort(ids, sizes, losses, round, lr, groups, factors, settings.seed)

    @contextmanager
    def _means_of_states(self, members: Indices, weights: Vector) -> Iterator[None]:
        """Keep the local algorithm's means weighted as the updates are, around a round's training.

        Lasting weights give a mean over all users, which follows their changes. Any others give
        one over the cohort.
        """
        states = self._participants.states
        if not (states and states.means and len(members)):
            yield
            return
        split = self._participants.training.select(members)
        if self._lasting_weights is None:
            states.means = states.sums(split, weights / weights.sum())
            yield
            return
        before = states.sums(split, self._lasting_weights[members])
        yield
        after = states.sums(split, self._lasting_weights[members])
        states.means = {
            name: it + (after[name] - before[name]) for name, it in states.means.items()
        }


class _LossQuery:
    """Asks each user at most once in a round, since a sampler and a rule may both want to know."""

    def __init__(self, participants: Participants, model: ModelState, round: int) -> None:
        self._participants, self._model, self._round = participants, model, round
        self._known: dict[int, float] = {}

    def __call__(self, users: Indices) -> Vector:
        wanted = np.asarray(users).tolist()
        if new := sorted(set(wanted) - self._known.keys()):
            split = self._participants.training.select(np.array(new))
            losses = self._participants.losses(self._model, split, self._round)
            self._known.update(zip(new, losses.tolist(), strict=True))
        return np.array([self._known[user] for user in wanted], np.float64)
