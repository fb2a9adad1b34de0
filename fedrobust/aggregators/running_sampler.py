"""How the platform calls a sampler: its answer is checked, and its state is saved."""

import copy
from collections.abc import Callable

import numpy as np

from fedrobust._util.arrays import Arrays
from fedrobust._util.indices import Indices
from fedrobust.aggregators.base import Population, Vector
from fedrobust.aggregators.running_rule import attributes_of, calling, unsaveable
from fedrobust.aggregators.sampling import Draw, Sample, Sampler
from fedrobust.errors import InputError


class RunningSampler:
    def __init__(
        self, sampler: Sampler, population: Population, size: int, saved: Arrays, seed: int
    ) -> None:
        self._sampler, self._population, self._size = copy.deepcopy(sampler), population, size
        self.name = type(sampler).__name__
        self._sampler.state.update({name: values.copy() for name, values in saved.items()})
        self._attributes = attributes_of(self._sampler)
        # Built-in samplers draw from `rng` alone.
        self._seed = None if type(sampler).__module__ == Sampler.__module__ else seed

    def sample(
        self, round: int, random: np.random.Generator, losses: Callable[[Indices], Vector]
    ) -> Sample:
        """Return the users in ascending order."""
        with calling(self.name, "sample", round, self._seed):
            found = self._sampler.sample(Draw(self._population, self._size, round, random, losses))
            users, factors = found if isinstance(found, Sample) else Sample(found)
            users = np.asarray(users) if len(users) else np.zeros(0, np.int64)
        are_positions = users.ndim == 1 and users.dtype.kind in "iu"
        order = users.argsort() if are_positions else users
        if not (are_positions and self._are_different_users(users[order])):
            raise InputError(
                f"{self.name}.sample must return different positions in the population, "
                f"but did not in round {round}"
            )
        if factors is None:
            return Sample(users[order].astype(np.int64, copy=False))
        factors = np.asarray(factors, np.float64)
        if factors.shape != users.shape or not (np.isfinite(factors) & (factors > 0)).all():
            raise InputError(f"{self.name}.sample must give each user a positive factor")
        return Sample(users[order].astype(np.int64, copy=False), factors[order])

    def unsaveable(self) -> list[str]:
        return unsaveable(self._sampler, self._attributes)

    def save(self) -> Arrays:
        return {name: np.array(value) for name, value in self._sampler.state.items()}

    def _are_different_users(self, ordered: Indices) -> bool:
        edges = np.concatenate([[-1], ordered.astype(np.int64), [len(self._population.users)]])
        return bool((edges[1:] > edges[:-1]).all())
