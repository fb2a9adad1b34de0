"""Algorithms in which some layers stay with their user, and only the rest are averaged."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor, nn

from fedrobust._util.errors import require_count
from fedrobust.algorithms.base import Layout, LocalAlgorithm, State, Users
from fedrobust.errors import InputError

NORMS = nn.modules.batchnorm._NormBase | nn.GroupNorm | nn.LayerNorm | nn.RMSNorm


class KeptLayers(LocalAlgorithm, ABC):
    """The shared model never learns those layers, so it is of no use by itself."""

    @abstractmethod
    def layers(self, module: nn.Module) -> list[nn.Module]:
        """Return those that users keep."""

    def setup(self, layout: Layout) -> None:
        self._kept = layout.positions(self.layers(layout.module))
        if not len(self._kept):
            raise InputError(f"the model has no layer of the kind that {type(self).__name__} keeps")

    def init(self, model: Tensor) -> State:
        return {"kept": model[self._kept]}

    def start(self, model: Tensor, state: State) -> Tensor:
        models = model.repeat(len(state["kept"]), 1)
        models[:, self._kept] = state["kept"]
        return models

    def update(self, users: Users) -> Tensor:
        ends = super().update(users)
        users.state["kept"] = ends[:, self._kept]
        ends[:, self._kept] = users.model[self._kept]
        return ends


@dataclass
class FedBN(KeptLayers):
    """Users keep their normalisation layers, with any running statistics."""

    def layers(self, module: nn.Module) -> list[nn.Module]:
        return [part for part in module.modules() if isinstance(part, NORMS)]


@dataclass
class FedPer(KeptLayers):
    """Users keep the `last` layers that train, in the order in which the model defines them."""

    last: int = 1

    def __post_init__(self) -> None:
        require_count("last", self.last)

    def layers(self, module: nn.Module) -> list[nn.Module]:
        trained = [
            part
            for part in module.modules()
            if any(it.requires_grad for it in part.parameters(recurse=False))
        ]
        if len(trained) <= self.last:
            raise InputError("fedper would keep every layer; that is the baseline local")
        return trained[-self.last :]
