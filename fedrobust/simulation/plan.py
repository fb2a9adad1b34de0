"""From strategies, parameters and seeds to the list of runs."""

import copy
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from fedrobust._util.errors import require_choice
from fedrobust.aggregators.baselines import Constant, Local
from fedrobust.data.federation import Indices
from fedrobust.data.split import TRAIN, split_users
from fedrobust.errors import InputError
from fedrobust.settings import ADAM_LR, DEFAULT_COHORT, Settings, make_settings
from fedrobust.simulation.naming import is_ours, method_of
from fedrobust.simulation.presets import PRESETS, preset_settings
from fedrobust.simulation.strategies import Strategy, StrategySpec, Variant

MAX_RUNS = 10_000


class RunSpec(NamedTuple):
    """One run. Reports have a row for each `label`, and folders resume by it.

    `given_label` is the part of it that the user chose, if any.
    """

    label: str
    strategy: Strategy
    settings: Settings
    given_label: str | None = None

    @property
    def name(self) -> str:
        return f"{self.label}, seed {self.settings.seed}"

    @property
    def has_shared_model(self) -> bool:
        return not isinstance(self.strategy, Local | Constant)


class Plan:
    """Crosses each strategy with the values of those keys of `vary` that it takes, and the seeds.

    All is checked at once, though a preset's settings are only known with the data and the model.
    """

    def __init__(
        self,
        strategies: "Sequence[Strategy | str] | Mapping[str, Strategy | str]",
        seeds: Sequence[int],
        settings: Mapping[str, Any],
        vary: Mapping[str, Sequence[Any]] | None = None,
        preset: str | None = None,
    ) -> None:
        if preset is not None:
            require_choice("preset", preset, tuple(PRESETS))
        if isinstance(strategies, Mapping):
            specs = [StrategySpec(it, preset, label) for label, it in strategies.items()]
        else:
            specs = [StrategySpec(it, preset) for it in as_list(strategies)]
        self._seeds = list(dict.fromkeys(as_list(seeds)))
        self._settings, self._preset = settings, preset
        if not isinstance(vary, Mapping | None):
            raise InputError(f"vary must map keys to values, as {{'lr': [0.1, 0.2]}}; got {vary!r}")
        values = {key: as_list(it) for key, it in (vary or {}).items()}
        count = len(specs) * len(self._seeds) * math.prod(map(len, values.values()))
        if not count:
            raise InputError("there is nothing to run: give at least one strategy, seed and value")
        if count > MAX_RUNS:
            raise InputError(f"a sweep may have at most {MAX_RUNS:,} runs")
        self._variants = _variants(specs, values)
        for seed, variant in itertools.product(self._seeds, self._variants):
            make_settings({**settings, **variant.settings, "seed": seed})

    def runs(self, model: str, has_pixels: bool) -> list[RunSpec]:
        """The split and the cohort's size stay open, for `fit_to_users`."""
        defaults = preset_settings(self._preset, model, has_pixels) | {"users_per_round": None}
        # Each run gets a rule of its own. A lone run gets the caller's, who may want to look at it.
        are_several = len(self._variants) * len(self._seeds) > 1
        return [
            RunSpec(
                variant.label,
                _copy_of(variant) if are_several else variant.strategy,
                _settings_from(defaults, {**self._settings, **variant.settings, "seed": seed}),
                variant.given_label,
            )
            for seed, variant in itertools.product(self._seeds, self._variants)
        ]

    def fit_to_users(self, run: RunSpec, sizes: Indices, given: Indices | None) -> RunSpec:
        """Fill in the split and the cohort's size, which a default or preset may have too large."""
        if not (is_ours(run.strategy) or run.settings.server_is_plain):
            raise InputError(
                f"{run.label} makes its own server step, so it takes no server settings"
            )
        settings = run.settings.with_split(len(sizes), has_own_split=given is not None)
        training_users = len(split_users(sizes, settings, given)[TRAIN].users)
        # Without a preset, Flower's strategies sample for themselves.
        if not settings.users_per_round and (is_ours(run.strategy) or self._preset):
            wanted = preset_settings(self._preset).get("users_per_round", DEFAULT_COHORT)
            settings = replace(settings, users_per_round=min(wanted, training_users))
        return run._replace(settings=settings)


def as_list(values: Any) -> list[Any]:
    """Let one value stand for a list of one."""
    return (
        list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    )


def _settings_from(defaults: dict[str, Any], given: dict[str, Any]) -> Settings:
    """Default rates are SGD's, and far too high for Adam."""
    is_adam = given.get("local_optimizer", "sgd") != "sgd"
    return make_settings(defaults | ({"lr": ADAM_LR} if is_adam else {}) | given)


def _copy_of(variant: Variant) -> Strategy:
    try:
        return copy.deepcopy(variant.strategy)
    except TypeError as error:
        raise InputError(f"each run needs a copy of {variant.label}, but: {error}") from error


def _variants(specs: list[StrategySpec], vary: dict[str, list[Any]]) -> list[Variant]:
    if unused := [key for key in vary if not any(spec.is_open(key) for spec in specs)]:
        raise InputError(f"no strategy has a parameter {min(unused)!r} left open to vary")
    variants: dict[str, Variant] = {}
    for spec in specs:
        keys = [key for key in vary if spec.is_open(key)]
        for values in itertools.product(*(vary[key] for key in keys)):
            variant = spec.build(**dict(zip(keys, values, strict=True)))
            if twin := variants.get(variant.label):
                is_repeat = method_of(variant.strategy) == method_of(twin.strategy)
                if spec.is_text and is_repeat and variant.settings == twin.settings:
                    continue
                if variant.given_label or twin.given_label:
                    raise InputError(f"two strategies have the label {variant.label!r}")
                variant = variant._replace(label=f"{variant.label} #{len(variants) + 1}")
            variants[variant.label] = variant
    return list(variants.values())
