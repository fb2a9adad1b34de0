"""The defaults that runs in a folder of format 1 were begun with, and so go on with."""

import copy
from dataclasses import replace

from fedrobust.aggregators.coordinatewise import TrimmedMean
from fedrobust.aggregators.running_rule import start_from
from fedrobust.data.federation import Federation
from fedrobust.results.folder import RunFolder
from fedrobust.results.resume import Config
from fedrobust.simulation.plan import RunSpec


def shared_config(folder: RunFolder | None) -> Config | None:
    """Return what a folder's runs share, if they were begun in format 1."""
    begun = folder.begun if folder else None
    return begun["shared"] if begun and begun.get("format") == 1 else None


def with_old_defaults(run: RunSpec) -> RunSpec:
    strategy, settings = run.strategy, run.settings
    if isinstance(strategy, TrimmedMean) and strategy.trim:
        strategy = copy.copy(strategy)
        start_from(strategy, {"fewest_trimmed": 0})
    split = "users" if settings.split == "auto" else settings.split
    stop_on = "p90_error" if settings.stop_on == "tail" else settings.stop_on
    settings = replace(settings, split=split, buffers="mean", stop_on=stop_on)
    return run._replace(strategy=strategy, settings=settings)


def as_it_was_read(data: Federation, shared: Config) -> Federation:
    """Undo what reading does differently now, such as leaving identifiers out."""
    if data.fingerprint == shared["data_fingerprint"]:
        return data
    if data.schema:
        from fedrobust.data.tables.format1 import as_in_format_1
    else:
        from fedrobust.data.format1 import as_in_format_1
    return as_in_format_1(data)
