"""What every aggregator should satisfy, as one call for its author's tests."""

import copy
from collections.abc import Callable

import numpy as np

from fedrobust.aggregators.base import Aggregator, Cohort, Population, Vector
from fedrobust.aggregators.running_rule import RunningRule
from fedrobust.errors import FedrobustError

USERS = 12
ROUNDS = 6
PARAMETERS = 5
LARGEST_LOSS = float(np.finfo(np.float32).max)


def check_aggregator(aggregator: Aggregator, seed: int = 0) -> None:
    """Run copies of a rule through seeded rounds, and raise `AssertionError` at the first fault.

    The checks are: valid weights, order independence, ties, one user, huge losses, and resume.

    >>> from fedrobust import Superquantile
    >>> check_aggregator(Superquantile(0.3))
    """
    for name, check in _CHECKS.items():
        try:
            check(_Trial(aggregator, seed))
        except (AssertionError, FedrobustError) as error:
            message = f"{type(aggregator).__name__} fails the check of {name}: {error}"
            raise AssertionError(message) from None


class _Trial:
    def __init__(self, aggregator: Aggregator, seed: int) -> None:
        self._aggregator, self.random = aggregator, np.random.default_rng(seed)
        self._seed = seed
        self._sizes = self.random.integers(1, 500, USERS)
        self._sizes[:4] = self._sizes[0]
        self._updates = self.random.normal(size=(USERS, PARAMETERS)).astype(np.float32)
        self.cohorts = [
            self.cohort(self.random.permutation(USERS)[:8], self.random.gamma(2, size=8), number)
            for number in range(1, ROUNDS + 1)
        ]

    def start(self) -> RunningRule:
        population = Population(np.arange(USERS), self._sizes)
        return RunningRule(copy.deepcopy(self._aggregator), population, self._seed)

    def cohort(self, users: np.ndarray, losses: Vector, round: int = 1) -> Cohort:
        told = losses if self._aggregator.needs_losses else np.empty(0)
        return Cohort(users, self._sizes[users], told, round, lr=0.1)

    def play(self, rule: RunningRule, cohort: Cohort) -> Vector:
        """Return the weights in the order of the ids, followed by the combined update."""
        weights = rule.weights(cohort)
        trained = cohort.select(weights > 0)
        update = rule.combine(self._updates[trained.users], weights[weights > 0], trained)
        _require(np.isfinite(update).all(), "combine returned a NaN or infinite value")
        return np.r_[weights[cohort.users.argsort()], update]


def _valid_weights(trial: _Trial) -> None:
    rule = trial.start()
    for cohort in trial.cohorts:
        trial.play(rule, cohort)


def _order_independence(trial: _Trial) -> None:
    first, second = trial.start(), trial.start()
    for cohort in trial.cohorts:
        shuffled = cohort.select(trial.random.permutation(len(cohort.users)))
        same = np.allclose(trial.play(first, cohort), trial.play(second, shuffled), atol=1e-6)
        _require(same, f"shuffling the cohort changes round {cohort.round}")


def _ties(trial: _Trial) -> None:
    for others in ([1.0] * 4, [0.2, 0.5, 2.0, 3.0]):
        twins = trial.play(trial.start(), trial.cohort(np.arange(8), np.r_[[1.0] * 4, others]))[:4]
        _require(np.allclose(twins, twins[0]), f"users with one loss and size weigh {twins}")


def _one_user(trial: _Trial) -> None:
    for loss in (0.0, 1.5):
        trial.play(trial.start(), trial.cohort(np.array([5]), np.array([loss])))


def _huge_losses(trial: _Trial) -> None:
    for losses in ([0, 1, 1e3, 1e4], [0, 1, 2, LARGEST_LOSS], [LARGEST_LOSS] * 4):
        rule = trial.start()
        trial.play(rule, trial.cohort(np.arange(2, 6), np.array(losses, float)))
        trial.play(rule, trial.cohorts[1])


def _resume(trial: _Trial) -> None:
    unbroken = trial.start()
    for cohort in trial.cohorts:
        lost = unbroken.unsaveable()
        _require(not lost, f"keep {', '.join(lost)} in self.state, as arrays or numbers")
        resumed = trial.start()
        resumed.restore(unbroken.save())
        same = np.array_equal(trial.play(resumed, cohort), trial.play(unbroken, cohort))
        _require(same, f"round {cohort.round} differs when it starts from the saved state")


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise AssertionError(problem)


_CHECKS: dict[str, Callable[[_Trial], None]] = {
    "valid weights": _valid_weights,
    "order independence": _order_independence,
    "ties": _ties,
    "one user": _one_user,
    "huge losses": _huge_losses,
    "resume": _resume,
}
