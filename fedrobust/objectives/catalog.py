"""Objectives and attacks as text: `name:key=value,...` or `name(key=value,...)`."""

import re
from collections.abc import Callable, Mapping
from typing import TypeVar

from fedrobust._util.specs import parse_assignments, require_keywords
from fedrobust.errors import InputError
from fedrobust.objectives.adversarial import FiniteMax, PgdTraining, Trades
from fedrobust.objectives.attacks import Fgsm, Pgd
from fedrobust.objectives.base import Objective
from fedrobust.objectives.renyi import Renyi
from fedrobust.objectives.wasserstein import Wasserstein

_Built = TypeVar("_Built")
OBJECTIVES: dict[str, Callable[..., Objective]] = {
    "finite-max": FiniteMax,
    "pgd": PgdTraining,
    "trades": Trades,
    "wasserstein": Wasserstein,
    "renyi": Renyi,
}
ATTACKS: dict[str, Callable[..., Pgd]] = {"fgsm": Fgsm, "pgd": Pgd}


def parse_objective(text: str | None) -> Objective | None:
    return _parse("objective", text, OBJECTIVES) if text else None


def parse_attack(text: str) -> Pgd:
    return _parse("attack", text, ATTACKS)


def _parse(kind: str, text: str, known: Mapping[str, Callable[..., _Built]]) -> _Built:
    if not isinstance(text, str):
        raise InputError(f"an {kind} must be text, such as 'pgd:epsilon=0.1'; got {text!r}")
    name, *arguments = re.split(r"[:(]", text.removesuffix(")"), maxsplit=1)
    if not (build := known.get(name.strip().lower().replace("_", "-"))):
        raise InputError(f"unknown {kind} {name!r}; choose from {', '.join(known)}")
    keywords = parse_assignments("".join(arguments))
    require_keywords(build, keywords, f"{kind} {text!r}")
    return build(**keywords)
