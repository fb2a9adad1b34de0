"""Who is in each round."""

import numpy as np

from fedrobust._util.randomness import Purpose, generator
from fedrobust.data.federation import Indices
from fedrobust.settings import Settings


def draw_cohort(population: int, settings: Settings, round: int) -> Indices:
    """Draw one round's users uniformly, without replacement, as positions in the training split."""
    random = generator(settings.seed, Purpose.COHORT, round)
    return np.sort(random.choice(population, settings.users_per_round or population, False))
