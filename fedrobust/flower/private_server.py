"""A round under user-level differential privacy, with a server that is trusted."""

import time
from typing import Any

import numpy as np

from fedrobust._util.arrays import Arrays, ModelState
from fedrobust._util.devices import like, to_host
from fedrobust._util.randomness import Purpose, generator
from fedrobust.aggregators.base import Aggregator
from fedrobust.aggregators.server_optimizers import ServerOptimizer
from fedrobust.aggregators.server_step import step
from fedrobust.aggregators.superquantile import Superquantile
from fedrobust.flower.participants import Participants
from fedrobust.flower.server import Evaluate, FinishedRound
from fedrobust.privacy.accounting import Mechanism
from fedrobust.privacy.quantile import FIRST_THRESHOLD, next_threshold, noisy_share
from fedrobust.results.checkpoint import ServerState


class PrivateServer:
    """DP-FedAvg, or superquantile with a private threshold.

    The model depends on users only through a noisy sum and a noisy count. No weight depends on the
    data, so users count equally, and one who fails or drops out adds zero.
    """

    def __init__(
        self, aggregator: Aggregator, participants: Participants, saved: ServerState | None
    ) -> None:
        self._participants, settings = participants, participants.settings
        count = len(participants.training.users)
        self._mechanism = Mechanism.of(settings, count)
        self._theta = aggregator.theta if isinstance(aggregator, Superquantile) else 1.0
        self._noise, self._count_noise = self._mechanism.noise, 0.0
        if self._theta < 1:
            self._noise, self._count_noise = self._mechanism.shared_with_quantile()
        self._optimizer = ServerOptimizer(
            settings.server_optimizer, settings.server_lr, settings.server_momentum
        )
        self._threshold = FIRST_THRESHOLD
        self.tally: Arrays = {"rounds": np.zeros(count, np.int64), "weight": np.zeros(count)}
        if saved:
            self._threshold, self._optimizer.state = float(saved.rule["threshold"]), saved.optimizer
            self.tally = {name: column.copy() for name, column in saved.tally.items()}

    def run_round(self, round: int, model: ModelState, evaluate: Evaluate) -> FinishedRound:
        started, participants = time.perf_counter(), self._participants
        training, settings = participants.training, participants.settings
        # Whoever knows the draws can take the noise off again, so a deployment's have no seed.
        random = np.random.default_rng()
        if participants.nodes.are_simulated:
            random = generator(settings.seed, Purpose.PRIVACY, round)

        usual_cohort = self._mechanism.rate * len(training.users)
        drawn = members = np.flatnonzero(random.random(len(training.users)) < self._mechanism.rate)
        self.tally["rounds"][drawn] += 1
        divisor = usual_cohort
        if self._theta < 1:
            in_tail = participants.losses(model, training.select(drawn), round) >= self._threshold
            members = drawn[in_tail]
            share = noisy_share(in_tail, usual_cohort, self._count_noise, random)
            self._threshold = next_threshold(self._threshold, share, self._theta, round)
            # Or the step would be too long whenever the threshold is too low.
            divisor *= min(max(share, self._theta), 1)
        dropped = participants.dropped(training.select(members), round)
        members = members[~dropped]
        split = training.select(members)
        total, failed, _ = participants.train(model, split, np.ones(len(members)), round, split)

        noise = random.standard_normal(len(model.parameters), np.float32)
        noisy = like(self._noise * settings.dp_clip * noise, total.parameters)
        if not failed.all():
            noisy = noisy + total.parameters
        change = ModelState(noisy / divisor, np.zeros(len(model.buffers)))
        decay = settings.decay(settings.server_lr_schedule, round)
        model = step(self._optimizer, model, change, decay) or model
        self.tally["weight"][members[~failed]] += 1 / divisor
        seconds, statistics = time.perf_counter() - started, evaluate(round, model)
        trained, lost, gone = (int(it.sum()) for it in (~failed, failed, dropped))
        return FinishedRound(model, seconds, trained, lost, gone, statistics)

    def privacy(self, rounds: int) -> dict[str, Any]:
        """Return the guarantee after this many rounds, and what gives it."""
        return {
            "epsilon": self._mechanism.epsilon(rounds),
            "delta": self._mechanism.delta,
            "noise_multiplier": self._mechanism.noise,
            "sampling_rate": self._mechanism.rate,
            "clip": self._participants.settings.dp_clip,
            "secret_noise": not self._participants.nodes.are_simulated,
        }

    def caveat(self) -> None:
        return None

    def state(self) -> ServerState:
        moments = {name: to_host(moment) for name, moment in self._optimizer.state.items()}
        return ServerState({"threshold": np.array(self._threshold)}, moments, self.tally, {}, {})
