"""How the platform calls a sampler: its answer is checked, and its state is saved."""

import copy
from collections.abc import Callable

import numpy as np

from fedrobust._util.arrays import Arrays
from fedrobust._util.errors import wrap_user_errors
from fedrobust.aggregators.base import Population, Vector
from fedrobust.aggregators.sampling import Draw, Sample, Sampler
from fedrobust.data.federation import Indices
from fedrobust.errors import InputError


class RunningSampler:
    def __init__(self, sampler: Sampler, population: Population, size: int, saved: Arrays) -> None:
        self._sampler, self._population, self._size = copy.deepcopy(sampler), population, size
        self._name = type(sampler).__name__
        self._sampler.state.update({name: values.copy() for name, values in saved.items()})

    def sample(
        self, round: int, random: np.random.Generator, losses: Callable[[Indices], Vector]
    ) -> Sample:
        """Return the users in ascending order."""
        with wrap_user_errors(f"{self._name}.sample", round):
            found = self._sampler.sample(Draw(self._population, self._size, round, random, losses))
            users, factors = found if isinstance(found, Sample) else Sample(found)
            users = np.asarray(users) if len(users) else np.zeros(0, np.int64)
        are_positions = users.ndim == 1 and users.dtype.kind in "iu"
        order = users.argsort() if are_positions else users
        if not (are_positions and self._are_different_users(users[order])):
            raise InputError(
                f"{self._name}.sample must return different positions in the population, "
                f"but did not in round {round}"
            )
        if factors is None:
            return Sample(users[order].astype(np.int64, copy=False))
        factors = np.asarray(factors, np.float64)
        if factors.shape != users.shape or not (np.isfinite(factors) & (factors > 0)).all():
            raise InputError(f"{self._name}.sample must give each user a positive factor")
        return Sample(users[order].astype(np.int64, copy=False), factors[order])

    def save(self) -> Arrays:
        arrays = {name: np.array(value) for name, value in self._sampler.state.items()}
        if any(array.dtype.hasobject for array in arrays.values()):
            raise InputError(f"{self._name}.state must hold arrays or numbers")
        return arrays

    def _are_different_users(self, ordered: Indices) -> bool:
        edges = np.concatenate([[-1], ordered.astype(np.int64), [len(self._population.users)]])
        return bool((edges[1:] > edges[:-1]).all())
