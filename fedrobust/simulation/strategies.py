"""Strategies as text: `name`, `flower.Name` or `file.py:Name`, then `:key=value,key=value`."""

import inspect
import re
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeGuard

import numpy as np

from fedrobust._util.code_fingerprints import code_fingerprint
from fedrobust._util.errors import wrap_user_errors
from fedrobust._util.fingerprints import fingerprint, hashed
from fedrobust._util.specs import parse_assignments, require_keywords
from fedrobust._util.user_code import IN_FILE, load_definition
from fedrobust.aggregators.afl import AFL
from fedrobust.aggregators.base import Aggregator
from fedrobust.aggregators.chi_square import ChiSquareBall, ChiSquarePenalty
from fedrobust.aggregators.coordinatewise import Median, TrimmedMean
from fedrobust.aggregators.fedavg import FedAvg
from fedrobust.aggregators.minmax import MinMax
from fedrobust.aggregators.qfedavg import QFedAvg
from fedrobust.aggregators.running_rule import parameters_of
from fedrobust.aggregators.spectral import ExponentialSpectral, Extremile
from fedrobust.aggregators.superquantile import Superquantile
from fedrobust.aggregators.tilted import Tilted
from fedrobust.errors import InputError
from fedrobust.settings import OWN_SETTINGS
from fedrobust.simulation.presets import TUNED_RULES

if TYPE_CHECKING:
    from flwr.serverapp.strategy import Strategy

Rule: TypeAlias = "Aggregator | Strategy"
LONGEST_VALUE = 30
DIGEST_LENGTH = 6
_PLAIN = int | float | str | np.generic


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
        with wrap_user_errors(f"strategy {self.text!r}"):
            built = self._build(**keywords)
        rule, changes = built if isinstance(built, Recipe) else (built, {})
        return Recipe(checked_rule(rule), changes | settings)


def is_rule(value: object) -> TypeGuard[Rule]:
    # Whoever has a Flower strategy has imported this.
    flower = sys.modules.get("flwr.serverapp.strategy")
    return isinstance(value, Aggregator) or bool(flower and isinstance(value, flower.Strategy))


def checked_rule(rule: object) -> Rule:
    if is_rule(rule):
        return rule
    raise InputError(
        "a strategy must be an instance of fedrobust.Aggregator or of a class in "
        f"flwr.serverapp.strategy, or a name; got {rule!r}"
    )


def describe(rule: Rule) -> str:
    """Return a rule's name and its parameters, with a digest of those too long to show.

    >>> describe(Tilted(2))
    'tilted:tilt=2,weighting=size'
    """
    names: dict[object, str] = {built: name for name, built in BUILT_IN.items()}
    prefix = "" if isinstance(rule, Aggregator) else "flower."
    name = names.get(type(rule), prefix + type(rule).__name__)
    parameters = ",".join(f"{key}={text}" for key, text in _parameters(rule).items())
    return f"{name}:{parameters}" if parameters else name


def method_of(rule: Rule) -> dict[str, str | None]:
    """Return all that makes two rules of one name the same method."""
    code = code_fingerprint(rule, with_values=False)
    return {"the rule": type(rule).__name__, "the code": code} | parameters_of(rule)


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
        from fedrobust.flower.interop.stock import stock_class

        return stock_class(stock[1])
    if (key := name.lower().replace("_", "-")) not in BUILT_IN:
        raise InputError(
            f"unknown strategy {name!r}; choose from {', '.join(BUILT_IN)}, "
            "or give flower.ClassName or path/to/file.py:ClassName"
        )
    return BUILT_IN[key]


def _parameters(rule: Rule) -> dict[str, str]:
    signature = inspect.signature(type(rule)).parameters
    unshown, shown, all_are_kept = parameters_of(rule), {}, True
    for key, parameter in signature.items():
        attribute = next((it for it in (key, f"_{key}") if hasattr(rule, it)), None)
        if attribute is None:
            all_are_kept = False
            continue
        unshown.pop(attribute, None)
        value = getattr(rule, attribute)
        # Flower puts its own functions in the place of None. Metrics have no part in training.
        is_flowers = inspect.isfunction(value) and str(value.__module__).startswith("flwr.")
        if (is_flowers and parameter.default is None) or key.endswith("metrics_aggr_fn"):
            continue
        if isinstance(value, _PLAIN) or value is not parameter.default:
            shown[key] = _text(value)
    if unshown and not all_are_kept:
        shown["rest"] = _digest(fingerprint(unshown))
    return shown


def _text(value: Any) -> str:
    if value is None or isinstance(value, _PLAIN):
        return str(value)
    if is_rule(value):
        return f"({describe(value)})"
    if isinstance(value, list | tuple) and all(isinstance(it, _PLAIN) for it in value):
        listed = f"[{','.join(map(str, value))}]"
        if len(listed) <= LONGEST_VALUE:
            return listed
    return _digest(f"{fingerprint(value)} {code_fingerprint(value)}")


def _digest(text: str) -> str:
    return hashed(text.encode())[:DIGEST_LENGTH]
