"""Takes a plan through to its outcome: load, check, place, train, report."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch

from fedrobust._util.fingerprints import fingerprint
from fedrobust._util.terminal import notices
from fedrobust.algorithms.base import has_own
from fedrobust.data.corruption import corrupted_array
from fedrobust.data.federation import Federation
from fedrobust.data.split import RowLayout, given_sizes
from fedrobust.errors import InputError
from fedrobust.flower.deployment import Deployment
from fedrobust.flower.nodes import Nodes
from fedrobust.metrics.catalog import built_in_text, resolve_metrics
from fedrobust.models.building import Model, name_of
from fedrobust.models.loss import load_loss
from fedrobust.models.tasks import is_own
from fedrobust.results.environment import hardware, versions
from fedrobust.results.folder import RunFolder
from fedrobust.results.identity import identity, own_code
from fedrobust.results.notes import no_better_than_constant
from fedrobust.results.result import Outcome, Shared
from fedrobust.results.rows import by_strategy
from fedrobust.results.tensorboard import require_tensorboard
from fedrobust.runtime.placement import JobSize, require_device
from fedrobust.runtime.start import placed
from fedrobust.simulation import format1
from fedrobust.simulation.assessment import Assessment
from fedrobust.simulation.compatibility import Setting, check_compatibility, needs_own_rows
from fedrobust.simulation.options import RunOptions
from fedrobust.simulation.plan import Plan, RunSpec
from fedrobust.simulation.prepare import Prepared, prepare
from fedrobust.simulation.progress import Progress
from fedrobust.simulation.run import Callback
from fedrobust.simulation.scheduler import Scheduler
from fedrobust.simulation.suitability import check_suitability, check_transform
from fedrobust.simulation.tracker import Job, Tracker
from fedrobust.training.augmentation import Transform
from fedrobust.training.trainer import TrainerSetup


@contextmanager
def _torch_defaults() -> Iterator[None]:
    """Set aside the caller's modes, which a Ray worker would not have either."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))  # which also turns gradients on
        for device in ("cpu", "cuda"):
            stack.enter_context(torch.autocast(device, enabled=False))
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        if torch.get_default_device().type != "cpu":  # this mode slows every call
            stack.enter_context(torch.device("cpu"))
        yield


@_torch_defaults()
def launch(
    source: Any,
    model: Model | None,
    plan: Plan,
    options: RunOptions,
    callbacks: Sequence[Callback],
    folder: RunFolder | None,
) -> Outcome:
    require_device(options.device, options.ray_address)
    if options.tensorboard:
        require_tensorboard()
    with folder or nullcontext():
        data, nodes = _load(source, options)
        prepared, runs, setup, shared = _check(data, nodes, model, plan, options, folder)
        size = JobSize.of(prepared.data.sizes, prepared.module, [run.settings for run in runs])
        size = size.on(prepared.data.features, prepared.module, prepared.match.tokens)
        # Callbacks and users' states stay in this process, so no worker can have a run to itself.
        if callbacks or any(has_own(run.algorithm, "init") for run in runs):
            size = size._replace(runs=1)
        workers = 0 if nodes else options.workers

        with placed(options.device, workers, size, options.ray_address) as placement:
            setup = replace(setup, device=placement.device)
            initial_model = cache(prepared.initial_model)
            jobs = [
                Job(run, initial_model(run.settings.seed), placement.shards, setup.metrics)
                for run in runs
            ]
            assess = Assessment(prepared.data, setup, options.attacks)
            layout = None if nodes else RowLayout(prepared.data)
            in_common = Shared(prepared.signature, prepared.task, layout)
            tracker = Tracker(jobs, in_common, assess, options.tensorboard)
            if folder:
                tracker.use_folder(folder, shared)

            progress, inputs = Progress(options.progress), prepared.described_inputs()
            provenance: dict[str, Any] = {"inputs": inputs, "versions": versions()}
            if not nodes:
                to_do = f"; {len(tracker.pending)} of {len(runs)} runs to do" if runs[1:] else ""
                if options.progress:
                    notices.print(f"{data!r}; {placement}{to_do}")
                provenance |= {"device": placement.device, "workers": placement.workers}
                provenance["hardware"] = hardware(placement.device)
            progress.say_once("Inputs", "; ".join(inputs))

            scheduler = Scheduler(tracker, progress, callbacks)
            try:
                if nodes:
                    scheduler.one_after_another(lambda _: nodes)
                elif tracker.pending:
                    scheduler.simulate(placement, setup, prepared.data)
            finally:
                tracker.summarize(provenance)

        outcome = tracker.outcome
        for line in no_better_than_constant(by_strategy(it.summary for it in outcome.results)):
            notices.print(line, style="yellow")
        if folder and outcome.results:
            may_show = data.public or options.save_examples
            _report(outcome, prepared.data if may_show else None, folder.path)
    return outcome


def _load(source: Any, options: RunOptions) -> tuple[Federation, Nodes | None]:
    """For a deployment, return its nodes and a stand-in for their data."""
    if isinstance(source, Deployment):
        has_own_metrics = any(
            not isinstance(it, str) or ".py:" in it for it in options.metrics or ()
        )
        rest = replace(options, progress=True, tensorboard=False, metrics=None)
        if has_own_metrics or rest != RunOptions():
            raise InputError(
                "a deployment takes only training settings and built-in metrics: its nodes choose "
                "the rest, such as the loss, the scaling and the device"
            )
        return source.stand_in(), source.connected
    data = source() if callable(source) else source
    if not isinstance(data, Federation):
        raise InputError("data must be a Federation, from fedrobust.load or Federation.from_arrays")
    return data, None


def _check(
    data: Federation,
    nodes: Nodes | None,
    model: Model | None,
    plan: Plan,
    options: RunOptions,
    folder: RunFolder | None,
) -> tuple[Prepared, list[RunSpec], TrainerSetup, dict[str, Any]]:
    """Also return what a later call must match to resume these runs."""
    old = format1.shared_config(folder)
    if old:
        data = data if nodes else format1.as_it_was_read(data, old)
        model = old["model"] if model is None else model
    loss = load_loss(options.loss) if isinstance(options.loss, str) else options.loss
    transform = None if options.transform is None else Transform(options.transform, data.fields)
    prepared = prepare(data, model, loss, options.scaling, task=options.task, format_1=bool(old))
    if transform:
        check_transform(prepared, transform)
    asked = ["error"] if old and options.metrics is None else options.metrics
    metrics = resolve_metrics(
        asked, data.task, data.outputs, data.labels, prepared.match.output_shape
    )

    shape = prepared.data.example_shape
    is_colour = len(shape) == 3 and shape[0] > 1 and not old  # on which the tuned rates diverge
    runs = plan.runs(name_of(prepared.model), data.features.dtype == "uint8" and not is_colour)
    if old:
        runs = [format1.with_old_defaults(run) for run in runs]
    sizes, given = (nodes.sizes, nodes.given) if nodes else (data.sizes, given_sizes(data))
    if given is None and any(map(needs_own_rows, runs)):
        runs = [_within_users(run) for run in runs]
    runs = [plan.fit_to_users(run, sizes, given) for run in runs]
    check_suitability(prepared, runs, options.attacks)
    for run in runs:
        check_compatibility(run, Setting(prepared, sizes, given, nodes, options))

    # Before the workers start, so that they inherit the data's fingerprint.
    shared = identity(data, prepared.model, prepared.module, loss)
    shared |= {"precision": options.precision, "scaling": options.scaling}
    shared["metrics"] = [built_in_text(it) or own_code(it) for it in metrics]
    shared["task"] = own_code(prepared.task) if is_own(prepared.task) else None
    shared["transform"] = own_code(transform and transform.function)
    if nodes:
        shared["data_fingerprint"] = nodes.fingerprint
    if runs[0].settings.split == "given":
        shared["given_split"] = fingerprint(given if nodes else data.splits)
    groups = nodes.user_groups if nodes else data.user_groups
    shared["user_groups"] = None if groups is None else fingerprint(groups)
    algorithms = {str(run.settings.algorithm): run.algorithm for run in runs if run.algorithm}
    corrupted = frozenset(filter(None, (corrupted_array(run.settings.corrupt) for run in runs)))
    setup = TrainerSetup(
        prepared.match, "cpu", options.precision, metrics, transform, algorithms, corrupted
    )
    return prepared, runs, setup, shared


def _within_users(run: RunSpec) -> RunSpec:
    is_open = run.settings.split == "auto"
    return run._replace(settings=replace(run.settings, split="within")) if is_open else run


def _report(outcome: Outcome, data: Federation | None, path: Path) -> None:
    # Matplotlib is slow to import, and a run without a folder does not need it.
    from fedrobust.report.page import write_report
    from fedrobust.report.samples import save_worst_images
    from fedrobust.report.study import read_study

    save_worst_images(data, outcome.results, path)
    write_report(read_study([path]), path)
