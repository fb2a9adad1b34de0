"""Control variates against the drift of local steps."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedrobust.algorithms.base import LocalAlgorithm, State, Users


@dataclass
class Scaffold(LocalAlgorithm):
    """Add `c - c_k` to each gradient, where c_k is user k's mean gradient when they last trained.

    c is the users' mean of those, so local steps head for the common optimum and not their own.
    After K steps from w to y, `c_k` becomes `c_k - c + (w - y) / (K * lr)`.
    """

    averaged = ("control",)

    def init(self, model: Tensor) -> State:
        return {"control": torch.zeros_like(model)}

    def update(self, users: Users) -> Tensor:
        correction = users.mean["control"] - users.state["control"]
        ends = users.train(correction=correction)
        moves = (users.model - ends).nan_to_num_(0)  # a buffer may be an infinite mask
        users.state["control"] = moves.div_(users.steps * users.lr).sub_(correction)
        return ends
