"""How the platform calls a rule: every answer is checked, and every error names its round."""

import copy
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedrobust._util.devices import like, to_host
from fedrobust._util.errors import wrap_user_errors
from fedrobust._util.fingerprints import fingerprint
from fedrobust._util.seeding import seeded_globals
from fedrobust.aggregators.base import Aggregator, Cohort, Population, Updates, Vector
from fedrobust.aggregators.qfedavg import QFedAvg
from fedrobust.errors import InputError

_FIRST_STATE, _BEFORE_SETUP = "_state_before_first_run", "_attributes_before_setup"
_METHODS = ("setup", "weights", "combine", "combine_buffers", "sample")


class RunningRule:
    """An aggregator in one run. Without a `seed`, the global generators are the caller's affair."""

    def __init__(
        self, aggregator: Aggregator, population: Population, seed: int | None = None
    ) -> None:
        # Seeding takes a good part of a fast round, and built-in rules draw nothing.
        is_built_in = type(aggregator).__module__.startswith(f"{__package__}.")
        self._seed = None if is_built_in else seed
        self._takes_tensors = is_built_in  # a user's own rule gets NumPy
        self._aggregator, self.name = aggregator, type(aggregator).__name__
        self.needs_losses = aggregator.needs_losses
        self.needs_updates = (
            type(aggregator).combine is not Aggregator.combine
            or type(aggregator).combine_buffers is not Aggregator.combine_buffers
        )
        # Then the nodes' sum will do, with each user's squared norm.
        self.needs_only_norms = type(aggregator) is QFedAvg
        # So that an object that is used twice gives the same run twice.
        first_state = vars(aggregator).setdefault(_FIRST_STATE, aggregator.state)
        vars(aggregator)["state"] = copy.deepcopy(first_state)  # a dataclass may be frozen
        before = attributes_of(aggregator)
        with self._calling("setup", round=0):
            aggregator.setup(copy.deepcopy(population))
        self._attributes = attributes_of(aggregator)
        for name, value in self._attributes.items():
            if value != before.get(name):
                vars(aggregator).setdefault(_BEFORE_SETUP, {}).setdefault(name, before.get(name))

    def weights(self, cohort: Cohort) -> Vector:
        """Return the rule's weights, scaled to sum to 1."""
        with self._calling("weights", cohort.round):
            weights = np.asarray(self._aggregator.weights(replace(cohort)), np.float64)
        if weights.shape != cohort.users.shape:
            problem = f"shape {weights.shape} for {len(cohort.users)} users"
        elif not np.isfinite(weights).all():
            problem = "a NaN or infinite weight"
        elif (weights < 0).any():
            problem = "a negative weight"
        elif not weights.any():
            problem = "only zeros"
        else:
            weights = weights / weights.max()  # so that the sum cannot overflow
            return weights / weights.sum()
        raise InputError(f"{self.name}.weights returned {problem} in round {cohort.round}")

    def combine(self, updates: Updates, weights: Vector, cohort: Cohort) -> Updates:
        updates = updates if self._takes_tensors else to_host(updates)
        with self._calling("combine", cohort.round):
            combined = self._aggregator.combine(updates, weights / weights.sum(), cohort)
            update = like(combined, updates)
        if update.shape != updates.shape[1:]:
            raise InputError(
                f"{self.name}.combine returned shape {update.shape} for {updates.shape[1]} "
                f"parameters in round {cohort.round}"
            )
        return update

    def step_factor(self, squares: Vector, weights: Vector, cohort: Cohort) -> float:
        assert isinstance(self._aggregator, QFedAvg)
        with self._calling("combine", cohort.round):
            return self._aggregator.step_factor(squares, weights / weights.sum(), cohort)

    def combine_buffers(self, changes: Vector, weights: Vector, cohort: Cohort) -> Vector:
        changes = changes if self._takes_tensors else to_host(changes)
        with self._calling("combine_buffers", cohort.round):
            combined = self._aggregator.combine_buffers(changes, weights / weights.sum(), cohort)
            return like(combined, changes).reshape(changes.shape[1:])

    def unsaveable(self) -> list[str]:
        return unsaveable(self._aggregator, self._attributes)

    def save(self) -> dict[str, NDArray[Any]]:
        return {key: np.array(value) for key, value in self._aggregator.state.items()}

    def restore(self, saved: Mapping[str, NDArray[Any]]) -> None:
        vars(self._aggregator)["state"] = {
            key: value.copy() if value.ndim else value.item() for key, value in saved.items()
        }

    def caveat(self) -> str | None:
        with wrap_user_errors(f"{self.name}.caveat"):
            return self._aggregator.caveat()

    def _calling(self, method: str, round: int) -> ExitStack:
        return calling(self.name, method, round, self._seed)


def calling(owner: str, method: str, round: int, seed: int | None) -> ExitStack:
    """Name a user's method in its errors. With a `seed`, seed the global generators for it."""
    stack = ExitStack()
    if seed is not None:
        stack.enter_context(seeded_globals(seed, round, _METHODS.index(method)))
    stack.enter_context(wrap_user_errors(f"{owner}.{method}", round))
    return stack


def start_from(aggregator: Aggregator, state: dict[str, Any]) -> None:
    """Add to the state with which the rule begins each run."""
    vars(aggregator)[_FIRST_STATE] = vars(aggregator).get(_FIRST_STATE, aggregator.state) | state


def attributes_of(rule: object) -> dict[str, str]:
    """Fingerprint all that a rule holds outside its `state`."""
    ours = "state", _FIRST_STATE, _BEFORE_SETUP
    return {name: fingerprint(value) for name, value in vars(rule).items() if name not in ours}


def unsaveable(rule: Any, first_attributes: dict[str, str]) -> list[str]:
    """Name what a rule or a sampler remembers that a checkpoint would lose."""
    now, state = attributes_of(rule), rule.state
    changed = [name for name in now if now[name] != first_attributes.get(name)]
    return changed + [f"state[{key!r}]" for key in state if not _is_array(key, state[key])]


def parameters_of(rule: object) -> dict[str, str]:
    """The same, without what the `setup` of an earlier run has left."""
    held = attributes_of(rule) | vars(rule).get(_BEFORE_SETUP, {})
    return {name: value for name, value in held.items() if value is not None}


def _is_array(key: object, value: object) -> bool:
    plain = isinstance(value, np.ndarray | np.generic | int | float | str)
    return isinstance(key, str) and plain and not np.asarray(value).dtype.hasobject
