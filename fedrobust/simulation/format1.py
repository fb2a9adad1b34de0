"""The defaults that runs in a folder of format 1 were begun with, and so go on with."""

from dataclasses import replace

from fedrobust.data.federation import Federation
from fedrobust.results.resume import Config
from fedrobust.simulation.plan import Run


def is_format_1(begun: Config | None) -> bool:
    return begun is not None and begun.get("format") == 1


def with_old_defaults(run: Run) -> Run:
    settings = run.settings
    split = "users" if settings.split == "auto" else settings.split
    return run._replace(settings=replace(settings, split=split, buffers="mean"))


def as_it_was_read(data: Federation, begun: Config) -> Federation:
    """Undo what reading does differently now, such as leaving identifiers out."""
    if data.fingerprint == begun["shared"]["data_fingerprint"]:
        return data
    if data.schema:
        from fedrobust.data.tables.format1 import as_in_format_1
    else:
        from fedrobust.data.format1 import as_in_format_1
    return as_in_format_1(data)
