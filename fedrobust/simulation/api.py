"""The Python interface: one run, or many."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from os import PathLike
from pathlib import Path
from typing import Any

from fedrobust.data.federation import Federation
from fedrobust.errors import InputError
from fedrobust.models.building import Model
from fedrobust.results.folder import RunFolder
from fedrobust.results.result import Outcome, Result
from fedrobust.simulation.launch import Options, launch
from fedrobust.simulation.plan import Run, as_list, plan_runs
from fedrobust.simulation.run import Callback
from fedrobust.simulation.strategies import Rule

Folder = str | PathLike[str] | None


def simulate(
    data: Federation,
    model: Model | None = None,
    aggregator: "Rule | str" = "fedavg",
    *,
    seed: int = 0,
    callbacks: Sequence[Callback] = (),
    out: Folder = None,
    resume: bool = False,
    **options: Any,
) -> Result:
    """Train on some users with one aggregator, and score the result on all of them.

    Args:
        data: The users and their examples.
        model: A module, which is left as it is; a function that builds one; `"convnet"`,
            `"linear"` or `"mlp"`; or `"file.py:factory"`. By default the ConvNet for images,
            and else the MLP.
        aggregator: A rule, a Flower strategy, or text such as `"superquantile:theta=0.3"`.
        seed: Decides the split, the initial model and every draw.
        callbacks: Called with a `RoundReport` after each round. Returning True ends the run.
        out: A run folder to write, with checkpoints.
        resume: Whether to carry on with the run in `out`, if there is one.
        **options: `loss`, `attacks`, `workers`, `device`, `precision`, `ray_address`,
            `tensorboard` and `progress`; and `rounds`, `users_per_round`, `lr`, `objective` and
            the other fields of `fedrobust.settings.Settings`.

    Raises:
        InputError: Something given is not usable. Raised before any worker starts.
        FedrobustError: Training diverged, or your model, rule or callback raised an exception.
    """
    given, settings = Options.separate(options)
    runs = plan_runs([aggregator], [seed], settings)
    return _launch(
        data, model, runs, given._replace(callbacks=as_list(callbacks)), out, resume
    ).results[0]


def sweep(
    data: Federation,
    model: Model | None = None,
    strategies: Sequence["Rule | str"] = ("fedavg", "superquantile"),
    *,
    seeds: Sequence[int] = (0,),
    vary: Mapping[str, Sequence[Any]] | None = None,
    out: Folder = None,
    **options: Any,
) -> Outcome:
    """Run every strategy with every seed and every value in `vary`, side by side.

    A key of `vary` is a setting, or a parameter of strategies that are given as text. Called again
    with the same `out`, it does only what is missing. The options are those of `simulate`.
    """
    given, settings = Options.separate(options)
    if "seed" in settings:
        raise InputError("a sweep takes seeds=, a sequence")
    runs = plan_runs(strategies, seeds, settings, vary)
    return _launch(data, model, runs, given, out, resume=out is not None)


def _launch(
    data: Federation,
    model: Model | None,
    runs: list[Run],
    options: Options,
    out: Folder,
    resume: bool,
) -> Outcome:
    if out is None and (resume or options.tensorboard):
        raise InputError("resume and tensorboard need a run folder: pass out=")
    with nullcontext() if out is None else RunFolder(Path(out), resume) as folder:
        return launch(data, model, runs, options, folder)
