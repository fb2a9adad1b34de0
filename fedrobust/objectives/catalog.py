"""The built-in objectives and attacks by name."""

from collections.abc import Callable

from fedrobust._util.specs import parse_spec
from fedrobust.objectives.adversarial import FiniteMax, PgdTraining, Trades
from fedrobust.objectives.attacks import Fgsm, Pgd
from fedrobust.objectives.base import Objective
from fedrobust.objectives.renyi import Renyi
from fedrobust.objectives.wasserstein import Wasserstein

OBJECTIVES: dict[str, Callable[..., Objective]] = {
    "finite-max": FiniteMax,
    "pgd": PgdTraining,
    "trades": Trades,
    "wasserstein": Wasserstein,
    "renyi": Renyi,
}
ATTACKS: dict[str, Callable[..., Pgd]] = {"fgsm": Fgsm, "pgd": Pgd}


def parse_objective(text: str | None) -> Objective | None:
    return parse_spec("objective", text, OBJECTIVES).build() if text else None


def parse_attack(text: str) -> Pgd:
    return parse_spec("attack", text, ATTACKS).build()
