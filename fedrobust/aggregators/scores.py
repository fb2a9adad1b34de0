"""Dual weights that belong to users and outlive the round."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedrobust.aggregators.base import LossRule, Population


class ScoredRule(LossRule):
    """Keeps a score per user: their last weight divided by their base weight, initially 1."""

    def setup(self, population: Population) -> None:
        self.state = {"users": np.sort(population.users), "scores": np.ones(len(population.users))}

    def positions(self, users: NDArray[Any]) -> NDArray[np.intp]:
        """Find these users in `state["scores"]`, making room for any who have just joined."""
        known = self.state.get("users", users[:0])
        positions = np.searchsorted(known, users)
        if len(known) and (known.take(positions, mode="clip") == users).all():
            return positions
        everyone = np.union1d(known, users)
        scores = np.ones(len(everyone))
        scores[np.searchsorted(everyone, known)] = self.state.get("scores", 1)
        self.state.update(users=everyone, scores=scores)
        return np.searchsorted(everyone, users)
