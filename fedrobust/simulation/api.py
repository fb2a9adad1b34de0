"""The one way in: the command, Python and the deployed server all call `sweep`."""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, Unpack

from fedrobust.errors import DivergedError, InputError
from fedrobust.report import report as report
from fedrobust.simulation.options import Options, separate
from fedrobust.simulation.plan import Plan, as_list

if TYPE_CHECKING:
    from fedrobust.data.federation import Federation
    from fedrobust.flower.deployment import Deployment
    from fedrobust.models.building import Model
    from fedrobust.results.result import Outcome, Result
    from fedrobust.simulation.run import Callback
    from fedrobust.simulation.strategies import Strategy

Data: TypeAlias = "Federation | Callable[[], Federation] | Deployment"


def simulate(
    data: Data,
    model: "Model | None" = None,
    aggregator: "Strategy | str" = "fedavg",
    *,
    seed: int = 0,
    preset: str | None = None,
    label: str | None = None,
    callbacks: "Sequence[Callback]" = (),
    out: str | PathLike[str] | None = None,
    resume: bool = False,
    **options: Unpack[Options],
) -> "Result":
    """Train with one aggregator, and score the model on every user.

    Args:
        data: The users and their examples; a function that loads them, which is called once all
            else has been checked; or in a ServerApp, a `Deployment`.
        model: A module, which is left as it is; a function that builds one; a built-in model's
            name; or `"file.py:factory"`. By default the ConvNet for images, the GRU for text, and
            else the MLP.
        aggregator: A rule, a Flower strategy, text such as `"superquantile:theta=0.3"`, or one of
            the baselines `"local"`, `"central"` and `"constant"`.
        seed: Decides the split, the initial model and every draw.
        preset: `"quick"`, which is the command's default, `"paper"`, `"tenth"` or `"best"`. The
            options override it.
        label: The run's name in tables, figures and files. By default, the aggregator's text.
        callbacks: Called with a `RoundReport` after each round. Returning True ends the run.
        out: A run folder to write, with checkpoints and a report.
        resume: Whether to carry on with the run in `out`, if there is one.
        **options: The fields of `RunOptions`, such as `loss` and `workers`, and of `Settings`,
            such as `rounds` and `lr`.

    Raises:
        InputError: Something given is not usable. Raised before any worker starts.
        FedrobustError: Training diverged, or your model, rule or callback raised an exception.
    """
    outcome = sweep(
        data,
        model,
        [aggregator] if label is None else {label: aggregator},
        seeds=[seed],
        preset=preset,
        callbacks=callbacks,
        out=out,
        resume=resume,
        **options,
    )
    if outcome.failures:  # it diverged in an earlier call
        raise DivergedError(outcome.failures[0].error)
    return outcome.results[0]


def sweep(
    data: Data,
    model: "Model | None" = None,
    strategies: "Sequence[Strategy | str] | Mapping[str, Strategy | str]" = (
        "fedavg",
        "superquantile",
    ),
    *,
    seeds: Sequence[int] = (0,),
    vary: Mapping[str, Sequence[Any]] | None = None,
    preset: str | None = None,
    callbacks: "Sequence[Callback]" = (),
    out: str | PathLike[str] | None = None,
    resume: bool | None = None,
    **options: Unpack[Options],
) -> "Outcome":
    """Run every strategy with every seed and every value in `vary`.

    The other arguments are those of `simulate`. Among several runs, one that diverges or raises
    an exception is listed in the outcome's `failures`, and the rest go on.

    Args:
        strategies: In a sequence, or by the labels that they are to have.
        seeds: Runs with the same seed share the split, the initial model and the cohorts.
        vary: Values for settings, or for parameters of the strategies that are given as text.
        callbacks: They run in this process, so the runs then take turns and share the workers.
        resume: By default a sweep does only what `out` is missing. False refuses a used folder.
    """
    run_options, settings = separate(options)
    if "seed" in settings:
        raise InputError("a sweep takes seeds=, a sequence")
    if out is None and (resume or run_options.tensorboard):
        raise InputError("resume and tensorboard need a run folder: pass out=")
    if not isinstance(out, str | PathLike | None):
        raise InputError(f"out must be the path of a folder; got {out!r}")
    callbacks = as_list(callbacks or ())
    if not all(map(callable, callbacks)):
        raise InputError(f"callbacks must be functions that take a RoundReport; got {callbacks!r}")
    plan = Plan(strategies, seeds, settings, vary, preset)

    # PyTorch takes a second or two to import, so mistakes in the arguments are reported first.
    from fedrobust.results.folder import RunFolder
    from fedrobust.simulation.launch import launch

    folder = None if out is None else RunFolder(Path(out), resume or resume is None)
    return launch(data, model, plan, run_options, callbacks, folder)
