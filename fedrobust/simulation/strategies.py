"""Strategies as users give them: an aggregator, one of Flower's strategies, or text for either."""

import inspect
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from fedrobust._util.specs import Spec, parse_spec
from fedrobust.aggregators.base import Aggregator
from fedrobust.aggregators.baselines import WITHOUT_FEDERATION, Baseline
from fedrobust.aggregators.registry import STRATEGIES, WithSettings
from fedrobust.errors import InputError
from fedrobust.settings import OWN_SETTINGS, Settings
from fedrobust.simulation.naming import describe, is_strategy
from fedrobust.simulation.presets import TUNED_RULES

if TYPE_CHECKING:
    from fedrobust.flower.interop.stock import FlowerStrategy

Strategy: TypeAlias = "Aggregator | Baseline | FlowerStrategy"


class Variant(NamedTuple):
    """A strategy with all its parameters, and the settings that it changes for its own runs."""

    label: str
    strategy: Strategy
    settings: dict[str, Any]
    given_label: str | None


class StrategySpec:
    """Keys in the text that the strategy does not have may be settings, or its `label`."""

    def __init__(
        self, given: "Strategy | str", preset: str | None = None, label: str | None = None
    ) -> None:
        self.is_text = isinstance(given, str)
        if isinstance(given, str):
            self._spec, self._name = _parsed(given), given
        else:
            self._spec, self._name = Spec(lambda: given, {}, "strategy"), describe(_checked(given))
        self._parameters = inspect.signature(self._spec.factory).parameters
        self._tuned = TUNED_RULES.get((preset, self._spec.name), {})
        in_text = None if "label" in self._parameters else self._spec.values.pop("label", None)
        self._label = in_text if label is None else label
        if self._label is not None and not str(self._label).strip():
            raise InputError(f"the label of {self._name} is empty")

    def is_open(self, key: str) -> bool:
        """Whether the strategy takes this key, and has no value for it yet."""
        factory = self._spec.factory
        if (
            isinstance(factory, type)
            and issubclass(factory, Baseline)
            and key in WITHOUT_FEDERATION
        ):
            return False
        return key not in self._spec.values and (key in self._parameters or key in OWN_SETTINGS)

    def build(self, **varied: Any) -> Variant:
        values = self._tuned | self._spec.values | varied
        keys = [key for key in values if key in OWN_SETTINGS and key not in self._parameters]
        settings = {key: _none_in_any_case(key, values.pop(key)) for key in keys}
        built = self._spec._replace(values=values).build()
        if isinstance(built, WithSettings):
            settings = built.settings | settings
            built = built.aggregator
        if isinstance(built, Baseline):
            if ignored := settings.keys() & WITHOUT_FEDERATION.keys():
                raise InputError(f"{self._spec.name} is not federated, and takes no {min(ignored)}")
            settings |= WITHOUT_FEDERATION
        label = self._name if self._label is None else str(self._label)
        if varied:
            label += "," if "=" in label else ":"
            label += ",".join(f"{key}={value}" for key, value in varied.items())
        return Variant(label, _checked(built), settings, self._label and str(self._label))


def _none_in_any_case(key: str, value: Any) -> Any:
    is_optional = getattr(Settings, key) is None
    return None if is_optional and isinstance(value, str) and value.lower() == "none" else value


def _parsed(text: str) -> Spec:
    if text.strip().lower().startswith("flower."):
        from fedrobust.flower.interop.stock import FLOWER_STRATEGIES

        return parse_spec("strategy", text, FLOWER_STRATEGIES, files=True)
    return parse_spec("strategy", text, STRATEGIES, files=True)


def _checked(strategy: Any) -> Strategy:
    if not is_strategy(strategy):
        raise InputError(
            "a strategy must be an instance of fedrobust.Aggregator or of a class in "
            f"flwr.serverapp.strategy, or a name; got {strategy!r}"
        )
    return strategy
