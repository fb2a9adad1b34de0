"""A personal model for each user, tied to the shared one."""

from dataclasses import dataclass

from torch import Tensor

from fedrobust._util.errors import require_between
from fedrobust.algorithms.base import LocalAlgorithm, State, Users


@dataclass
class Ditto(LocalAlgorithm):
    """Beside the usual update, train a model v on `loss(v) + pull / 2 * |v - model|^2`.

    Users are scored with v. With no pull, that is training alone.
    """

    pull: float = 1.0

    def __post_init__(self) -> None:
        require_between("pull", self.pull, 0)

    def init(self, model: Tensor) -> State:
        return {"personal": model}

    def update(self, users: Users) -> Tensor:
        users.state["personal"] = users.train(users.state["personal"], pull=self.pull)
        return users.train()

    def personalize(self, model: Tensor, state: State) -> Tensor:
        return state["personal"]
