"""Who is in each round."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fedrobust._util.errors import require_between, require_positive
from fedrobust._util.indices import Indices
from fedrobust._util.randomness import Purpose, generator
from fedrobust.aggregators.base import Population, Vector
from fedrobust.minmax import project_simplex
from fedrobust.settings import Settings


class Draw(NamedTuple):
    """What a sampler is given. Users are positions in the `population`.

    Attributes:
        size: The cohort's size that was asked for.
        rng: Depends on the run's seed and the round alone.
        losses: Asks users for their losses at the round's model. One that failed is NaN.
    """

    population: Population
    size: int
    round: int
    rng: np.random.Generator
    losses: Callable[[Indices], Vector]


class Sample(NamedTuple):
    """Different users, and how much each stands for. `cohort.shares` is multiplied by that."""

    users: Indices
    factors: Vector | None = None


class Sampler(ABC):
    """Chooses each round's cohort. Only `sample` is required."""

    @cached_property
    def state(self) -> dict[str, Any]:
        """Arrays that outlive the round. They are checkpointed."""
        return {}

    @abstractmethod
    def sample(self, draw: Draw) -> Sample | Indices:
        """Return the users' positions, or a `Sample` with their factors too."""


@dataclass
class Uniform(Sampler):
    """Every set of `size` users is as likely."""

    def sample(self, draw: Draw) -> Indices:
        return draw.rng.choice(len(draw.population.users), draw.size, replace=False)


@dataclass
class Poisson(Sampler):
    """Each user joins independently, so that a cohort has `size` users on average."""

    def sample(self, draw: Draw) -> Indices:
        count = len(draw.population.users)
        return draw.rng.choice(count, draw.rng.binomial(count, draw.size / count), replace=False)


@dataclass
class BySize(Sampler):
    """A user's chance is in proportion to their examples, and the weights allow for that."""

    def sample(self, draw: Draw) -> Sample:
        chances = inclusion_chances(draw.population.sizes, draw.size)
        # Systematic sampling, in a random order, gives each user exactly their chance.
        order = draw.rng.permutation(len(chances))
        marks = draw.rng.random() + np.arange(draw.size)
        users = np.unique(order[chances[order].cumsum()[:-1].searchsorted(marks, "right")])
        return Sample(users, 1 / chances[users])


@dataclass
class PowerOfChoice(Sampler):
    """Draw `candidates` times as many users by size, and keep those with the highest losses."""

    candidates: float = 2.0

    def __post_init__(self) -> None:
        require_between("candidates", self.candidates, 1)

    def sample(self, draw: Draw) -> Sample:
        count = min(round(self.candidates * draw.size), len(draw.population.users))
        users, factors = BySize().sample(draw._replace(size=count))
        assert factors is not None
        worst = np.argsort(-draw.losses(users), kind="stable")[: draw.size]
        return Sample(users[worst], factors[worst])


@dataclass
class Drfa(Sampler):
    """Draw users from a mixture that climbs towards the worst one. One drawn twice counts twice.

    Each round asks a uniform cohort for their losses, at the round's model. Each of them gains
    `step_size * loss` times the uniform weight, and the mixture is projected onto the simplex.
    """

    step_size: float = 0.1

    def __post_init__(self) -> None:
        require_positive("step_size", self.step_size)

    def sample(self, draw: Draw) -> Sample:
        count = len(draw.population.users)
        mixture = self.state.get("mixture", np.full(count, 1 / count)).copy()
        asked = np.sort(Uniform().sample(draw))
        mixture[asked] += self.step_size / count * np.nan_to_num(draw.losses(asked), posinf=0)
        mixture = self.state["mixture"] = project_simplex(mixture)
        drawn = draw.rng.choice(count, draw.size, p=mixture / mixture.sum())
        users, times = np.unique(drawn, return_counts=True)
        return Sample(users, times.astype(np.float64))


SAMPLERS: dict[str, Callable[..., Sampler]] = {
    "uniform": Uniform,
    "size": BySize,
    "poisson": Poisson,
    "power-of-choice": PowerOfChoice,
    "drfa": Drfa,
}


def inclusion_chances(sizes: Indices, cohort: int) -> Vector:
    """Return chances in proportion to the sizes that add up to `cohort`, but none above 1."""
    certain = np.zeros(len(sizes), bool)
    while not certain.all():
        chances = sizes * (cohort - certain.sum()) / sizes[~certain].sum()
        if (chances[~certain] < 1).all():
            return np.where(certain, 1, chances)
        certain |= chances >= 1
    return np.ones(len(sizes))


def draw_cohort(population: int, settings: Settings, round: int) -> Indices:
    """Return the cohort that the uniform sampler draws, as positions in the training split."""
    random = generator(settings.seed, Purpose.COHORT, round)
    return np.sort(random.choice(population, settings.users_per_round or population, False))
