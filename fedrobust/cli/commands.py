"""`fedrobust run`: every strategy with every seed, into one run folder and one table."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedrobust._util.specs import parse_key, parse_value, split_commas
from fedrobust._util.terminal import notices
from fedrobust.cli.default_folder import named_or_new_folder
from fedrobust.data.default import femnist_or_stand_in
from fedrobust.data.sources import load
from fedrobust.errors import FedrobustError, InputError
from fedrobust.settings import MODELS, Settings
from fedrobust.simulation.plan import Run, plan_runs
from fedrobust.simulation.presets import preset_settings
from fedrobust.simulation.strategies import Spec

if TYPE_CHECKING:
    from fedrobust.results.folder import RunFolder
    from fedrobust.results.result import Failure

DEFAULT_STRATEGIES = ("fedavg", "fedavg:weighting=equal", "superquantile:theta=0.5", "minmax")


def compare(
    *,
    data: str | None,
    strategy: list[str] | None,
    vary: list[str] | None,
    seed: list[int] | None,
    model: str | None,
    preset: str,
    out: Path | None,
    resume: bool,
    **flags: Any,
) -> None:
    """Take the flags of `fedrobust run`, by their names."""
    if resume and not out:
        raise InputError("name the run folder with --out, so that the command finds it again")
    given = {name: value for name, value in flags.items() if value is not None}
    overrides = {item.name: given.pop(item.name) for item in fields(Settings) if item.name in given}
    specs = [Spec(text, preset) for text in strategy or DEFAULT_STRATEGIES]
    values = _values_to_vary(vary or [])

    def plan(defaults: dict[str, Any]) -> list[Run]:
        open_cohort = {"users_per_round": None}  # the preset's is cut down to fit the data
        return plan_runs(specs, seed or [0], defaults | open_cohort | overrides, values)

    # PyTorch takes a second or two to import, so mistakes in the flags are reported first.
    plan(preset_settings(preset, ""))
    from fedrobust.cli.tables import print_outcome
    from fedrobust.models.building import default_model
    from fedrobust.results.folder import RunFolder
    from fedrobust.runtime.placement import cluster_address, resolve_device
    from fedrobust.simulation.launch import Options, launch

    options, reading = Options.separate(given)
    if not cluster_address(options.ray_address):
        resolve_device(options.device)
    with (
        named_or_new_folder(out) as path,
        RunFolder(path, resume) as folder,
        _saying_how_to_resume(folder),
    ):
        federation = femnist_or_stand_in(reading) if data is None else load(data, **reading)
        model = model or default_model(federation.example_shape)
        tuned = model.lower() in MODELS and federation.features.dtype == "uint8"
        defaults = preset_settings(preset, model.lower(), tuned)
        options = options._replace(cohort=defaults["users_per_round"])
        outcome = launch(federation, model, plan(defaults), options, folder)
    if outcome.results:
        print_outcome(outcome, folder.path)
    if outcome.failures:
        raise FedrobustError(_listed(outcome.failures))


def _values_to_vary(texts: list[str]) -> dict[str, list[Any]]:
    values: dict[str, list[Any]] = {}
    for key, _, listed in (text.partition("=") for text in texts):
        if not listed:
            raise InputError(f"--vary takes KEY=VALUE,VALUE; got {key!r}")
        values.setdefault(parse_key(key), []).extend(map(parse_value, split_commas(listed)))
    return values


@contextmanager
def _saying_how_to_resume(folder: "RunFolder") -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        if folder.has_checkpoints:
            notices.print(f"To carry on, run the same command with --out {folder.path} --resume")
        raise


def _listed(failures: list["Failure"]) -> str:
    """Give each error once, however many runs it ended."""
    runs: dict[str, list[str]] = {}
    for strategy, seed, error in failures:
        runs.setdefault(error, []).append(f"{strategy}, seed {seed}")
    lines = (f"{'; '.join(names)}: {error}" for error, names in runs.items())
    count = "1 run" if len(failures) == 1 else f"{len(failures)} runs"
    return "\n".join([f"{count} failed", *lines])
