"""From strategies, parameters and seeds to the list of runs."""

import copy
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from fedrobust.aggregators.base import Aggregator
from fedrobust.aggregators.coordinatewise import MIN_USERS_TO_TRIM, TrimmedMean
from fedrobust.aggregators.running_rule import start_from
from fedrobust.errors import InputError
from fedrobust.settings import DEFAULT_COHORT, OWN_SETTINGS, Settings, make_settings
from fedrobust.simulation.strategies import Rule, Spec, checked_rule, describe, method_of

MAX_RUNS = 10_000


class Run(NamedTuple):
    label: str
    rule: Rule
    settings: Settings


def plan_runs(
    strategies: Sequence["str | Spec | Rule"],
    seeds: Sequence[int],
    settings: Mapping[str, Any],
    vary: Mapping[str, Sequence[Any]] | None = None,
) -> list[Run]:
    """Cross each strategy with the values of those keys of `vary` that it takes, and the seeds."""
    strategies, seeds = as_list(strategies), as_list(seeds)
    vary = {key: as_list(values) for key, values in (vary or {}).items()}
    if not (strategies and len(seeds) and all(map(len, vary.values()))):
        raise InputError("there is nothing to run: give at least one strategy, seed and value")
    if len(strategies) * len(seeds) * math.prod(map(len, vary.values())) > MAX_RUNS:
        raise InputError(f"a sweep may have at most {MAX_RUNS:,} runs")
    variants: dict[str, tuple[Rule, dict[str, Any]]] = {}
    unused = set(vary)
    for strategy in strategies:
        given = Spec(strategy) if isinstance(strategy, str) else strategy
        spec = given if isinstance(given, Spec) else None
        keys = [key for key in vary if (spec.is_open(key) if spec else key in OWN_SETTINGS)]
        unused -= set(keys)
        for values in itertools.product(*(vary[key] for key in keys)):
            changes = dict(zip(keys, values, strict=True))
            variant = spec.build(**changes) if spec else (checked_rule(strategy), changes)
            variants[_label(spec, variant[0], changes, variants)] = variant
    if unused:
        raise InputError(f"no strategy has a parameter {min(unused)!r} left open to vary")

    several = len(variants) > 1 or len(set(seeds)) > 1
    return [
        Run(
            label,
            copy.deepcopy(rule) if several else rule,
            make_settings({**settings, **changes, "seed": seed}),
        )
        for seed in dict.fromkeys(seeds)
        for label, (rule, changes) in variants.items()
    ]


def as_list(values: Any) -> list[Any]:
    """Let one value stand for a list of one."""
    return (
        list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    )


def with_cohort(run: Run, default: int | None, training_users: int) -> Run:
    """Fill in the cohort's size. Flower's strategies sample for themselves unless given one."""
    if not (isinstance(run.rule, Aggregator) or run.settings.server_is_plain):
        raise InputError(f"{run.label} makes its own server step, so it takes no server settings")
    if run.settings.users_per_round or not (default or isinstance(run.rule, Aggregator)):
        return run
    size = min(default or DEFAULT_COHORT, training_users)
    return run._replace(settings=replace(run.settings, users_per_round=size))


def with_trimming(run: Run, is_format_1: bool) -> Run:
    """Refuse a trimmed mean that can trim nobody, except in a folder whose runs were made so."""
    if not (isinstance(run.rule, TrimmedMean) and run.rule.trim):
        return run
    if is_format_1:
        rule = copy.copy(run.rule)
        start_from(rule, {"fewest_trimmed": 0})
        return run._replace(rule=rule)
    users = run.settings.users_per_round
    if users and users < MIN_USERS_TO_TRIM:
        raise InputError(
            f"{run.label} can trim nobody in a cohort of {users}; "
            f"use at least {MIN_USERS_TO_TRIM} users a round, or fedavg"
        )
    return run


def _label(
    spec: Spec | None,
    rule: Rule,
    changes: Mapping[str, Any],
    taken: Mapping[str, tuple[Rule, dict[str, Any]]],
) -> str:
    """Name a variant. Reports have a row for each name, and folders resume by it."""
    label = spec.text if spec else describe(rule)
    if changes:
        label += "," if "=" in label else ":"
        label += ",".join(f"{key}={value}" for key, value in changes.items())
    if label not in taken or (spec and method_of(rule) == method_of(taken[label][0])):
        return label
    return f"{label} #{len(taken) + 1}"
