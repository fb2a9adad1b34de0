"""From strategies, parameters and seeds to the list of runs."""

import copy
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from fedrobust._util.errors import require_choice
from fedrobust._util.indices import Indices
from fedrobust._util.specs import parse_spec
from fedrobust.aggregators.baselines import Constant, Local
from fedrobust.aggregators.registry import parse_robust_mean
from fedrobust.aggregators.sampling import SAMPLERS, Sampler, Uniform
from fedrobust.data.corruption import parse_corruption
from fedrobust.data.split import TRAIN, split_users
from fedrobust.errors import InputError
from fedrobust.settings import ADAM_LR, DEFAULT_COHORT, Settings, make_settings
from fedrobust.simulation.naming import is_ours, method_of, name_with_digest
from fedrobust.simulation.presets import PRESETS, preset_settings
from fedrobust.simulation.strategies import Strategy, StrategySpec, Variant

if TYPE_CHECKING:
    from fedrobust.algorithms.base import LocalAlgorithm

MAX_RUNS = 10_000
# Settings whose value may be an object. It gets a name, since settings are saved as text.
PLUGGED_IN = ("sampler", "algorithm")


class RunSpec(NamedTuple):
    """One run. Reports have a row for each `label`, and folders resume by it.

    `given_label` is the part of it that the user chose, if any. `sampler` and `algorithm` are
    what the settings of those names stand for.
    """

    label: str
    strategy: Strategy
    settings: Settings
    given_label: str | None = None
    sampler: Sampler = Uniform()
    algorithm: "LocalAlgorithm | None" = None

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
        self._objects: dict[str, Any] = {}
        settings = {key: self._as_text(key, value) for key, value in settings.items()}
        self._settings, self._preset = settings, preset
        self._usual_cohort = DEFAULT_COHORT
        if not isinstance(vary, Mapping | None):
            raise InputError(f"vary must map keys to values, as {{'lr': [0.1, 0.2]}}; got {vary!r}")
        values = {
            key: [self._as_text(key, it) for it in as_list(given)]
            for key, given in (vary or {}).items()
        }
        count = len(specs) * len(self._seeds) * math.prod(map(len, values.values()))
        if not count:
            raise InputError("there is nothing to run: give at least one strategy, seed and value")
        if count > MAX_RUNS:
            raise InputError(f"a sweep may have at most {MAX_RUNS:,} runs")
        self._variants = _variants(specs, values)
        checked = [
            make_settings({**settings, **variant.settings, "seed": seed})
            for seed, variant in itertools.product(self._seeds, self._variants)
        ]
        for run in checked:
            parse_corruption(run.corrupt)
            parse_robust_mean(run.combine)
        _require_privacy_if_asked(settings, checked)

    def runs(self, model: str, has_pixels: bool) -> list[RunSpec]:
        """The split and the cohort's size stay open, for `fit_to_users`."""
        from fedrobust.algorithms.base import LocalAlgorithm
        from fedrobust.algorithms.catalog import ALGORITHMS

        defaults = preset_settings(self._preset, model, has_pixels)
        self._usual_cohort = defaults.get("users_per_round", DEFAULT_COHORT)
        defaults = defaults | {"users_per_round": None}
        # Each run gets a rule of its own. A lone run gets the caller's, who may want to look at it.
        are_several = len(self._variants) * len(self._seeds) > 1
        runs = []
        for seed, variant in itertools.product(self._seeds, self._variants):
            given = {**self._settings, **variant.settings, "seed": seed}
            settings = _settings_from(defaults, given)
            strategy = _copy_of(variant) if are_several else variant.strategy
            sampler = self._object("sampler", settings.sampler, SAMPLERS, Sampler)
            algorithm = self._object("algorithm", settings.algorithm, ALGORITHMS, LocalAlgorithm)
            runs.append(
                RunSpec(variant.label, strategy, settings, variant.given_label, sampler, algorithm)
            )
        return runs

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
            settings = replace(settings, users_per_round=min(self._usual_cohort, training_users))
        return run._replace(settings=settings)

    def _as_text(self, key: str, value: Any) -> Any:
        if key not in PLUGGED_IN or isinstance(value, str | None):
            return value
        value = value() if isinstance(value, type) else value
        text = name_with_digest(value)
        self._objects[text] = value
        return text

    def _object(self, key: str, text: str | None, built_in: Mapping[str, Any], kind: Any) -> Any:
        if text is None:
            return None
        found = self._objects.get(text) or parse_spec(key, text, built_in, files=True).build()
        if not isinstance(found, kind):
            raise InputError(f"{key} must be a name or a fedrobust.{kind.__name__}; got {found!r}")
        return found


def as_list(values: Any) -> list[Any]:
    """Let one value stand for a list of one."""
    return (
        list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    )


def _require_privacy_if_asked(common: Mapping[str, Any], runs: list[Settings]) -> None:
    if any(run.is_private for run in runs):
        return
    if common.get("dp_epsilon") or common.get("dp_noise"):
        raise InputError("no run would be private: local, central and constant add no noise")
    if any(run.dp_delta or run.dp_clip != Settings.dp_clip for run in runs):
        raise InputError(
            "no run would be private: dp_clip and dp_delta need dp_epsilon or dp_noise"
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
