"""Names for strategies that are given as objects. Different methods never share one."""

import inspect
import sys
from typing import Any

import numpy as np

from fedrobust._util.code_fingerprints import code_fingerprint
from fedrobust._util.fingerprints import fingerprint, hashed
from fedrobust.aggregators.base import Aggregator
from fedrobust.aggregators.baselines import Baseline
from fedrobust.aggregators.registry import STRATEGIES
from fedrobust.aggregators.running_rule import parameters_of

LONGEST_VALUE = 30
DIGEST_LENGTH = 6
_PLAIN = int | float | str | np.generic


def is_ours(strategy: object) -> bool:
    return isinstance(strategy, Aggregator | Baseline)


def is_strategy(value: object) -> bool:
    # Whoever has a Flower strategy has imported this.
    flower = sys.modules.get("flwr.serverapp.strategy")
    return is_ours(value) or bool(flower and isinstance(value, flower.Strategy))


def describe(rule: object) -> str:
    """Return a rule's name and its parameters, with a digest of those too long to show.

    >>> describe(STRATEGIES["tilted"](2))
    'tilted:tilt=2,weighting=size'
    """
    names: dict[object, str] = {built: name for name, built in STRATEGIES.items()}
    prefix = "" if is_ours(rule) else "flower."
    name = names.get(type(rule), prefix + type(rule).__name__)
    parameters = ",".join(f"{key}={text}" for key, text in _parameters(rule).items())
    return f"{name}:{parameters}" if parameters else name


def name_with_digest(value: object) -> str:
    return f"{type(value).__name__}-{_digest(f'{fingerprint(value)} {code_fingerprint(value)}')}"


def method_of(rule: object) -> dict[str, str | None]:
    """Return all that makes two rules of one name the same method."""
    code = code_fingerprint(rule, with_values=False)
    return {"the rule": type(rule).__name__, "the code": code} | parameters_of(rule)


def _parameters(rule: object) -> dict[str, str]:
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
    if is_strategy(value):
        return f"({describe(value)})"
    if isinstance(value, list | tuple) and all(isinstance(it, _PLAIN) for it in value):
        listed = f"[{','.join(map(str, value))}]"
        if len(listed) <= LONGEST_VALUE:
            return listed
    return _digest(f"{fingerprint(value)} {code_fingerprint(value)}")


def _digest(text: str) -> str:
    return hashed(text.encode())[:DIGEST_LENGTH]
