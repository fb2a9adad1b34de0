"""What watches a run between rounds: evaluation, early stopping, averaging and divergence."""

import math

import numpy as np

from fedrobust._util.arrays import ModelState
from fedrobust._util.randomness import Purpose, generator
from fedrobust.aggregators.server_step import MAX_FAILED_ROUNDS
from fedrobust.data.split import TEST, VALIDATION
from fedrobust.errors import DivergedError, InputError
from fedrobust.flower.participants import Participants
from fedrobust.metrics.summary import defined_statistics, error_statistics
from fedrobust.results.checkpoint import MonitorState
from fedrobust.results.history import History
from fedrobust.settings import LEADING_STATISTICS

ROUNDS_BETWEEN_VALIDATIONS = 10
# Unless asked for more, the curve comes from a sample, and costs about a twentieth of training.
USERS_SAMPLED = 100
USERS_TRAINED_PER_USER_SCORED = 8
MAX_POINTS = 20


class Monitor:
    """Follows the held-out metrics, and keeps the model that the run should end with."""

    def __init__(self, participants: Participants, saved: MonitorState) -> None:
        settings = participants.settings
        self._participants, self._settings = participants, settings
        self._name = VALIDATION if len(participants.splits[VALIDATION].users) else TEST
        self._split = participants.splits[self._name]
        self._cohort = settings.users_per_round or len(participants.training.users)
        self._every = settings.evaluate_every or ROUNDS_BETWEEN_VALIDATIONS
        if not (settings.evaluate_every or settings.patience):
            order = generator(settings.seed, Purpose.MONITORING).permutation(len(self._split.users))
            self._split = self._split.select(np.sort(order[:USERS_SAMPLED]))
            affordable = USERS_TRAINED_PER_USER_SCORED * len(self._split.users) / self._cohort
            self._every = math.ceil(max(affordable, settings.rounds / MAX_POINTS))
        self._sum, self._best = dict(saved.sum), saved.best

    def state(self) -> MonitorState:
        return MonitorState(dict(self._sum), self._best)

    def evaluate(self, round: int, model: ModelState) -> dict[str, float]:
        """Take note of a round's model, and return its statistics if they are due."""
        if self._averages(round):
            for name, value in (model.on_host()._asdict() | {"count": 1}).items():
                self._sum[name] = self._sum.get(name, 0) + np.asarray(value, np.float64)
        if not self._evaluates(round):
            return {}
        model = self._averaged(model)
        leading, error = self._participants.metrics[0], self._participants.error
        metrics = [error] if leading is error else [leading, error]
        splits = {self._name: self._split}
        scores = self._participants.score_as_served(model, splits, metrics, round)[self._name]
        statistics, stop_on = error_statistics(scores.errors), self._settings.stop_on
        of_leading = defined_statistics(scores.metrics[leading.name], leading.higher_is_better)
        if leading is not error:
            statistics |= {f"{it}_{leading.name}": of_leading[it] for it in LEADING_STATISTICS}
        if stop_on not in LEADING_STATISTICS:
            watched = statistics[stop_on]
        else:
            watched = -of_leading[stop_on] if leading.higher_is_better else of_leading[stop_on]
            if self._settings.patience and math.isnan(watched) and np.isfinite(scores.losses).all():
                raise InputError(
                    f"patience watches {leading.name}, which is undefined for every validation "
                    "user; lead with another metric, or hold more out"
                )
        if self._settings.patience and watched < self._best.get("value", math.inf):
            self._best = model.on_host()._asdict() | {
                "value": np.array(watched),
                "round": np.array(round),
            }
        return {f"{self._name}_{name}": value for name, value in statistics.items()}

    def is_out_of_patience(self, round: int) -> bool:
        patience = self._settings.patience or math.inf
        return bool(round - self._best.get("round", 0) >= patience * self._every)

    @property
    def best_round(self) -> int | None:
        return int(self._best["round"]) if self._best else None

    def final_model(self, last: ModelState) -> ModelState:
        if self._best:
            return ModelState._make(self._best[name] for name in ModelState._fields)
        return self._averaged(last)

    def require_progress(self, history: History) -> None:
        """Stop a run in which most users, or all who were to train, fail round after round."""
        window = min(MAX_FAILED_ROUNDS, self._settings.rounds)
        recent = zip(
            *(history[key][-window:] for key in ("users_failed", "users_trained")), strict=True
        )
        bad = (2 * failed > self._cohort or (failed and not trained) for failed, trained in recent)
        if len(history) >= window and all(bad):
            raise diverged(len(history))

    def _averages(self, round: int) -> bool:
        return round > self._settings.rounds * (1 - self._settings.average_last)

    def _evaluates(self, round: int) -> bool:
        last = round == self._settings.rounds and round > self._every
        return round % self._every == 0 or (last and not self._settings.patience)

    def _averaged(self, model: ModelState) -> ModelState:
        if not self._sum:
            return model
        parameters, buffers = (self._sum[name] / self._sum["count"] for name in ModelState._fields)
        return ModelState(parameters.astype(np.float32), buffers)


def diverged(round: int) -> DivergedError:
    return DivergedError(
        f"training diverged: by round {round}, users' losses or updates were NaN, infinite "
        "or huge. Lower the learning rate, clip the gradients, or scale the features"
    )
