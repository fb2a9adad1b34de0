"""Strategies as text: `name`, `flower.Name` or `file.py:Name`, then `:key=value,key=value`."""

import inspect
import re
import sys
from collections.abc import Callable
from dataclasses import fields
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from fedrobust.aggregators.afl import AFL
from fedrobust.aggregators.base import Aggregator
from fedrobust.aggregators.chi_square import ChiSquareBall, ChiSquarePenalty
from fedrobust.aggregators.coordinatewise import Median, TrimmedMean
from fedrobust.aggregators.fedavg import FedAvg
from fedrobust.aggregators.minmax import MinMax
from fedrobust.aggregators.qfedavg import QFedAvg
from fedrobust.aggregators.spectral import ExponentialSpectral, Extremile
from fedrobust.aggregators.superquantile import Superquantile
from fedrobust.aggregators.tilted import Tilted
from fedrobust.assignments import parse_assignments, require_keywords
from fedrobust.errors import InputError, blaming
from fedrobust.presets import TUNED_RULES
from fedrobust.settings import Settings
from fedrobust.user_code import IN_FILE, load_definition

if TYPE_CHECKING:
    from flwr.serverapp.strategy import Strategy

Rule: TypeAlias = "Aggregator | Strategy"


class Recipe(NamedTuple):
    """A rule, and the settings that it changes for its own runs."""

    rule: Rule
    settings: dict[str, Any]


def fedprox(mu: float = 0.01, weighting: str = "size") -> Recipe:
    """FedAvg, with local steps pulled towards the round's model. Short for `proximal_mu=`."""
    return Recipe(FedAvg(weighting), {"proximal_mu": mu})


BUILT_IN: dict[str, Callable[..., Aggregator | Recipe]] = {
    "fedavg": FedAvg,
    "fedprox": fedprox,
    "superquantile": Superquantile,
    "minmax": MinMax,
    "afl": AFL,
    "qfedavg": QFedAvg,
    "tilted": Tilted,
    "chi2-ball": ChiSquareBall,
    "chi2-penalty": ChiSquarePenalty,
    "extremile": Extremile,
    "exponential": ExponentialSpectral,
    "median": Median,
    "trimmed-mean": TrimmedMean,
}
# Runs are only comparable if they share these.
SHARED_SETTINGS = ("seed", "split", "test_fraction", "validation_fraction")
OWN_SETTINGS = tuple(field.name for field in fields(Settings) if field.name not in SHARED_SETTINGS)


class Spec:
    """A strategy's text, taken apart. Keys that the rule does not have may name settings."""

    def __init__(self, text: str, preset: str = "") -> None:
        self.text = text
        self._defaults: dict[str, Any] = {}
        if in_file := IN_FILE.fullmatch(text):
            self._build, arguments = load_definition(text), in_file["arguments"]
        else:
            name, _, arguments = text.partition(":")
            self._build = _named(name.strip())
            self._defaults = TUNED_RULES.get((preset, name.strip().lower()), {})
        self._signature = inspect.signature(self._build)
        self.values = parse_assignments(arguments)

    def is_open(self, key: str) -> bool:
        """Whether the strategy takes this key, and the text gives it no value."""
        return key not in self.values and (key in self._signature.parameters or key in OWN_SETTINGS)

    def build(self, **more: Any) -> Recipe:
        """Return a fresh rule."""
        own, values = self._signature.parameters, self._defaults | self.values | more
        settings = {k: v for k, v in values.items() if k in OWN_SETTINGS and k not in own}
        keywords = {key: value for key, value in values.items() if key not in settings}
        require_keywords(self._build, keywords, f"strategy {self.text!r}")
        if inspect.isabstract(self._build):
            missing = ", ".join(sorted(self._build.__abstractmethods__))
            raise InputError(f"strategy {self.text!r} has no method {missing}")
        with blaming(f"strategy {self.text!r}"):
            built = self._build(**keywords)
        rule, changes = built if isinstance(built, Recipe) else (built, {})
        return Recipe(checked_rule(rule), changes | settings)


def checked_rule(rule: object) -> Rule:
    # Whoever has a Flower strategy has imported this.
    flower = sys.modules.get("flwr.serverapp.strategy")
    if isinstance(rule, Aggregator) or (flower and isinstance(rule, flower.Strategy)):
        return rule
    raise InputError(
        "a strategy must be an instance of fedrobust.Aggregator or of a class in "
        f"flwr.serverapp.strategy, or a name; got {rule!r}"
    )


def describe(rule: Rule) -> str:
    """Return a rule's name, and those of its constructor's plain values that it still has."""
    names: dict[object, str] = {built: name for name, built in BUILT_IN.items()}
    own = "" if isinstance(rule, Aggregator) else "flower."
    values = {key: getattr(rule, key, None) for key in inspect.signature(type(rule)).parameters}
    plain = (f"{k}={v}" for k, v in values.items() if isinstance(v, int | float | str))
    return f"{names.get(type(rule), own + type(rule).__name__)}:{','.join(plain)}".rstrip(":")


def print_strategies() -> None:
    """The `fedrobust strategies` command."""
    for name, build in BUILT_IN.items():
        parameters = inspect.signature(build).parameters.values()
        print(f"{name}:" + ",".join(f"{item.name}={item.default}" for item in parameters))
        print("    " + str(inspect.getdoc(build)).partition("\n")[0])
    print(
        "flower.NAME\n    A class in flwr.serverapp.strategy, such as flower.Krum.\n"
        "FILE.py:NAME\n    Your own aggregator or Flower strategy, or a function returning one.\n"
        "\nAny of them also takes training settings, for its own runs:\n"
        "    superquantile:theta=0.3,proximal_mu=0.01,server_optimizer=adam"
    )


def _named(name: str) -> Callable[..., Any]:
    if stock := re.fullmatch(r"flower\.(\w+)", name, re.IGNORECASE):
        from fedrobust.flower.stock import stock_class

        return stock_class(stock[1])
    if (key := name.lower().replace("_", "-")) not in BUILT_IN:
        raise InputError(
            f"unknown strategy {name!r}; choose from {', '.join(BUILT_IN)}, "
            "or give flower.ClassName or path/to/file.py:ClassName"
        )
    return BUILT_IN[key]
