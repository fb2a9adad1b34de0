"""What each command does with its flags, which it takes by their names."""

import inspect
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import fedrobust as fr
from fedrobust._util.specs import parse_key, parse_value, split_commas
from fedrobust._util.terminal import notices
from fedrobust.cli.default_folder import named_or_new_folder
from fedrobust.errors import FedrobustError, InputError

if TYPE_CHECKING:
    from fedrobust.results.checkpoint import Failure

DEFAULT_STRATEGIES = ("fedavg", "fedavg:weighting=equal", "superquantile:theta=0.5", "minmax")


def run(
    *,
    data: str | None,
    strategy: list[str] | None,
    vary: list[str] | None,
    seed: list[int] | None,
    out: Path | None,
    resume: bool,
    **flags: Any,
) -> None:
    """`fedrobust run` and `fedrobust sweep`."""
    from fedrobust.data.default import femnist_or_stand_in

    if resume and not out:
        raise InputError("name the run folder with --out, so that the command finds it again")
    options = _given(flags)
    keywords = inspect.signature(fr.load).parameters
    reading = {name: options.pop(name) for name in keywords if name in options}
    if ".py:" in reading.get("task", ""):
        from fedrobust.models.tasks import load_task

        options["task"] = load_task(reading["task"])
        reading["task"] = options["task"].kind
    load = (
        partial(femnist_or_stand_in, reading) if data is None else partial(fr.load, data, **reading)
    )
    with named_or_new_folder(out) as folder:
        try:
            outcome = fr.sweep(
                load,
                strategies=strategy or DEFAULT_STRATEGIES,
                seeds=seed or [0],
                vary=_values_to_vary(vary or []),
                out=folder,
                resume=resume,
                **options,
            )
        except KeyboardInterrupt:
            if any(folder.expanduser().glob("runs/*/checkpoint.npz")):
                notices.print(f"To carry on, run the same command with --out {folder} --resume")
            raise
    if outcome.results:
        from fedrobust.cli.tables import print_outcome

        print_outcome(outcome, folder)
    if outcome.failures:
        raise FedrobustError(_listed(outcome.failures))


def report(folders: list[Path], out: Path | None) -> None:
    page = fr.report(folders, out=out)
    print(f"Wrote {page.parent}: report.html, tables.md, tables.tex and figures/")


def data(data: str | None, out: Path | None, **flags: Any) -> None:
    from fedrobust.cli.overview import show

    if data is None and len(flags["target"] or ()) < 2:
        raise InputError("name the data's SOURCE")
    data = flags["target"].pop() if data is None else data  # `--target` takes all that follows it
    if out and out.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"--out must be a png, svg or pdf file; got {out}")
    show(fr.load(data, **_given(flags)), out)


def strategies() -> None:
    from fedrobust.aggregators.registry import STRATEGIES

    for name, build in STRATEGIES.items():
        parameters = inspect.signature(build).parameters.values()
        defaults = ",".join(f"{item.name}={item.default}" for item in parameters)
        print(f"{name}:{defaults}" if defaults else name)
        print("    " + str(inspect.getdoc(build)).partition("\n")[0])
    print(
        "flower.NAME\n    A class in flwr.serverapp.strategy, such as flower.Krum.\n"
        "FILE.py:NAME\n    Your own aggregator or Flower strategy, or a function returning one.\n"
        "\nAny of them also takes a label, and training settings for its own runs:\n"
        "    superquantile:theta=0.3,label=tail,proximal_mu=0.01,server_optimizer=adam"
    )


def _given(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None}


def _values_to_vary(texts: list[str]) -> dict[str, list[Any]]:
    values: dict[str, list[Any]] = {}
    for key, _, listed in (text.partition("=") for text in texts):
        if not listed:
            raise InputError(f"--vary takes KEY=VALUE,VALUE; got {key!r}")
        values.setdefault(parse_key(key), []).extend(map(parse_value, split_commas(listed)))
    return values


def _listed(failures: list["Failure"]) -> str:
    """Give each error once, however many runs it ended."""
    runs: dict[str, list[str]] = {}
    for strategy, seed, error in failures:
        runs.setdefault(error, []).append(f"{strategy}, seed {seed}")
    lines = (f"{'; '.join(names)}: {error}" for error, names in runs.items())
    count = "1 run" if len(failures) == 1 else f"{len(failures)} runs"
    return "\n".join([f"{count} failed", *lines])
