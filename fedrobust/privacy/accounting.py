"""From a budget to noise, and from noise to the budget spent, by Rényi accounting."""

import logging
import math
from functools import cache
from importlib.util import find_spec
from typing import Any, NamedTuple

from fedrobust.errors import InputError
from fedrobust.settings import Settings

USUAL_DELTA = 1e-5
NOISE_RANGE = 0.1, 10_000.0
# Of each round's budget, the share that superquantile's threshold takes.
QUANTILE_SHARE = 0.05


class Mechanism(NamedTuple):
    """Each round draws users independently at `rate`, and adds Gaussian noise to their sum.

    `noise` is its standard deviation, in units of the most that one user can add.
    """

    noise: float
    rate: float
    delta: float

    @classmethod
    def of(cls, settings: Settings, users: int) -> "Mechanism":
        if not find_spec("dp_accounting"):
            raise InputError("privacy needs dp-accounting; install this package's privacy extra")
        rate = (settings.users_per_round or users) / users
        delta = settings.dp_delta or min(USUAL_DELTA, 0.1 / users)
        noise = settings.dp_noise or _noise_for(settings.dp_epsilon, rate, delta, settings.rounds)
        return cls(noise, rate, delta)

    def epsilon(self, rounds: int) -> float:
        """Return what this many rounds spend.

        >>> round(Mechanism(noise=1.5, rate=0.04, delta=1e-5).epsilon(2250), 3)
        7.329
        """
        from dp_accounting import GaussianDpEvent, PoissonSampledDpEvent, rdp

        event: Any = PoissonSampledDpEvent(self.rate, GaussianDpEvent(self.noise))
        # It logs each order that it has to leave out, which only loosens the bound.
        logger = logging.getLogger("absl")
        level = logger.level
        logger.setLevel(logging.ERROR)
        try:
            return float(rdp.RdpAccountant().compose(event, rounds).get_epsilon(self.delta))
        finally:
            logger.setLevel(level)

    def shared_with_quantile(self) -> tuple[float, float]:
        """Return the noise of the sum and of a count, which together cost what `noise` does.

        Two Gaussian answers about one cohort are one, whose `noise ** -2` is the sum of theirs.
        """
        return self.noise / math.sqrt(1 - QUANTILE_SHARE), self.noise / math.sqrt(QUANTILE_SHARE)


@cache
def _noise_for(epsilon: float, rate: float, delta: float, rounds: int) -> float:
    from scipy.optimize import brentq

    @cache
    def excess(log_noise: float) -> float:
        return Mechanism(math.exp(log_noise), rate, delta).epsilon(rounds) - epsilon

    least, most = map(math.log, NOISE_RANGE)
    if excess(most) > 0:
        raise InputError(f"no noise gives dp_epsilon {epsilon:g} over {rounds:,} rounds")
    tolerance = 1e-4
    found = least if excess(least) <= 0 else brentq(excess, least, most, xtol=tolerance)
    return math.exp(found + 2 * tolerance)  # on the safe side
