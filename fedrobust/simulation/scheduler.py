"""Carries out a list of runs, keeping their checkpoints, and lets none take the others down."""

import copy
import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

import numpy as np
from rich.progress import MofNCompleteColumn, TaskID
from torch import nn

from fedrobust._util.arrays import Arrays, joined, section
from fedrobust._util.errors import wrap_user_errors
from fedrobust._util.terminal import notices, progress_bar
from fedrobust.aggregators.base import Aggregator
from fedrobust.aggregators.running_rule import restore_state
from fedrobust.data.federation import Federation
from fedrobust.errors import DivergedError, FedrobustError, InputError, WriteError
from fedrobust.flower.nodes import Nodes
from fedrobust.results.checkpoint import as_array, as_facts
from fedrobust.results.folder import LOGS, RunFiles, RunFolder
from fedrobust.results.predictor import ModelSignature
from fedrobust.results.result import Failure, Outcome, Result
from fedrobust.results.rows import by_strategy, no_better_than_constant
from fedrobust.results.tensorboard import log_rounds
from fedrobust.runtime.workers import Handler, Workers
from fedrobust.simulation.assessment import Assessment
from fedrobust.simulation.plan import Run, with_trimming
from fedrobust.simulation.run import Callback, Experiment, RoundReport
from fedrobust.simulation.strategies import method_of

SECONDS_BETWEEN_CHECKPOINTS = 1.0
# A worker sets its run up afresh for each stretch, so these are longer.
SECONDS_PER_SEGMENT = 4.0
TRAINING_PER_CHECKPOINT_COST = 100

# Gives the nodes among which a cohort is cut into this many shards.
NodesFor = Callable[[int], Nodes]


@dataclass(eq=False)
class Task:
    """A run and how far it has got. All state is here, so any worker can take it further."""

    run: Run
    module: nn.Module
    shards: int
    checkpoint: Arrays = field(default_factory=dict)
    seconds: float = field(default_factory=lambda: SECONDS_BETWEEN_CHECKPOINTS)
    seconds_to_save: float = 0.0

    @property
    def name(self) -> str:
        return f"{self.run.label}, seed {self.run.settings.seed}"

    @property
    def rounds_done(self) -> int:
        return len(self.checkpoint.get("history/round", ()))

    @property
    def stretch(self) -> float:
        """How long to train before the next checkpoint."""
        return max(self.seconds, TRAINING_PER_CHECKPOINT_COST * self.seconds_to_save)


def stretch_handler(nodes_for: NodesFor) -> Handler:
    """Return the handler with which a worker takes a task one stretch further."""

    def advance(task: Task) -> tuple[Arrays, str] | FedrobustError:
        try:
            experiment = Experiment(nodes_for(task.shards), task.module, task.run, task.checkpoint)
            checkpoint = experiment.advance(task.stretch)
        except FedrobustError as error:
            return error
        return checkpoint, experiment.participants.training_path

    return advance


class Runner:
    """A lone run's error is raised. Among several, it is recorded and the others go on."""

    def __init__(
        self,
        tasks: list[Task],
        interface: ModelSignature,
        folder: RunFolder | None,
        shared: dict[str, Any],
        progress: bool = True,
        tensorboard: bool = False,
        assess: Assessment | None = None,
    ) -> None:
        self._tasks, self._interface, self._folder = tasks, interface, folder
        self._tensorboard, self._assess = tensorboard, assess
        self._files: dict[Task, RunFiles] = {}
        self._results: dict[Task, Result] = {}
        # The last checkpoint of a finished run that is being extended, until it is finished again.
        self._earlier: dict[Task, Arrays] = {}
        self._failures: dict[Task, Failure] = {}
        self._bar = progress_bar(MofNCompleteColumn(), visible=progress)
        self._lines: dict[Task, TaskID] = {}
        self._path_is_known = not progress
        self._warned: set[str] = set()
        is_format_1 = bool(folder and folder.begun and folder.begun.get("format") == 1)
        for task in tasks:
            task.run = with_trimming(task.run, is_format_1)
        if folder:
            configs = [_config(task) for task in tasks]
            names = folder.saved_names(configs)
            for task, config in zip(tasks, configs, strict=True):
                config["strategy"] = names.get(task.run.label, task.run.label)
                task.run = task.run._replace(label=config["strategy"])
            self._files = dict(zip(tasks, folder.adopt(shared, configs), strict=True))
            for task, files in self._files.items():
                task.shards, task.checkpoint = files.shards, files.load()
                if assess:
                    assess.include(section(task.checkpoint, "attacks"))
            for task in tasks:
                self._pick_up(task)
            folder.commit()

    @property
    def pending(self) -> list[Task]:
        settled = self._results.keys() | self._failures.keys()
        return [task for task in self._tasks if task not in settled]

    @property
    def outcome(self) -> Outcome:
        results = [self._results[task] for task in self._tasks if task in self._results]
        return Outcome(results, [self._failures[t] for t in self._tasks if t in self._failures])

    def one_after_another(self, nodes_for: NodesFor, callbacks: Sequence[Callback] = ()) -> None:
        for task in self.pending:
            with self._isolating(task), self._bar:
                experiment = Experiment(
                    nodes_for(task.shards), task.module, task.run, task.checkpoint
                )
                self._announce(experiment.participants.training_path)
                self._show(task, task.rounds_done)
                watchers: list[Callback] = [*callbacks, partial(self._show_round, task)]
                while task not in self._results:
                    seconds = task.stretch if self._folder else math.inf
                    self._keep(task, experiment.advance(seconds, watchers), experiment.paused_at)
            self._bar = progress_bar(MofNCompleteColumn(), visible=not self._bar.disable)

    def side_by_side(self, workers: Workers) -> None:
        queue = deque(self.pending)
        for task in queue:
            task.seconds = SECONDS_PER_SEGMENT
        with self._bar:
            for task, answer in workers.work_through(queue):
                with self._isolating(task):
                    if isinstance(answer, FedrobustError):
                        raise answer
                    self._announce(answer[1])
                    self._keep(task, answer[0], time.perf_counter())
                    self._show(task, task.rounds_done)
                    if task not in self._results:
                        # The last few take turns, so that no worker is left idle at the end.
                        (queue.append if len(queue) < len(workers) else queue.appendleft)(task)

    def summarize(self, provenance: dict[str, Any]) -> None:
        runs = by_strategy(result.summary for result in self.outcome.results)
        for line in no_better_than_constant(runs):
            notices.print(line, style="yellow")
        if self._folder and any(
            self._files[task].was_finished and task not in self._earlier for task in self.pending
        ):
            return  # until it is trained again, the summary has that run's only record
        if self._folder and (self._results or (self._failures and self._folder.has_checkpoints)):
            results = {
                self._files[task].name: self._results.get(task)
                or self._result(task, self._earlier[task])
                for task in self._tasks
                if task in self._results or task in self._earlier
            }
            self._folder.summarize(results, self.outcome.failures, provenance)

    def report(self, data: Federation | None = None) -> None:
        if self._folder and self._results:
            from fedrobust.report.page import write_report
            from fedrobust.report.samples import save_worst_images
            from fedrobust.report.study import read_study

            save_worst_images(data, self._results.values(), self._folder.path)
            write_report(read_study([self._folder.path]), self._folder.path)

    def _pick_up(self, task: Task) -> None:
        rounds = task.run.settings.rounds
        if earlier := section(task.checkpoint, "earlier"):
            self._earlier[task] = earlier
        if not task.checkpoint and self._files[task].was_finished:
            notices.print(f"{task.name} has lost its checkpoint, so it is trained again")
        if "failure" in task.checkpoint:
            self._failures[task] = Failure(**as_facts(task.checkpoint["failure"]))
        elif "summary" in task.checkpoint:
            if as_facts(task.checkpoint["summary"])["settings"]["rounds"] == rounds:
                self._finish(task)
            elif not section(task.checkpoint, "strategy"):
                raise InputError(f"cannot extend {task.name}: its strategy's state was not saved")
            else:
                self._earlier[task] = task.checkpoint

    def _keep(self, task: Task, checkpoint: Arrays, since: float) -> None:
        first_round, task.checkpoint = task.rounds_done + 1, checkpoint
        if caveat := _caveat(task.run, checkpoint):
            self._warn_once(task, caveat)
            if "summary" in checkpoint:
                checkpoint["summary"] = as_array(
                    as_facts(checkpoint["summary"]) | {"caveat": caveat}
                )
        if self._folder:
            if self._tensorboard:
                logs = self._folder.path / LOGS / self._files[task].path.name
                log_rounds(logs, section(checkpoint, "history"), first_round)
            earlier = {} if "summary" in checkpoint else self._earlier.get(task, {})
            self._files[task].save(checkpoint | joined(earlier=earlier))
        task.seconds_to_save = time.perf_counter() - since
        if "summary" in checkpoint:
            if failures := int(np.sum(checkpoint["history/users_failed"])):
                message = f"{task.name}: left out {failures:,} NaN or infinite losses or updates"
                notices.print(message, style="yellow")
            if idle := int(np.sum(checkpoint["history/users_trained"] == 0)):
                notices.print(f"{task.name}: {idle:,} rounds changed nothing", style="yellow")
            self._finish(task)

    def _result(self, task: Task, checkpoint: Arrays) -> Result:
        result = Result.from_checkpoint(checkpoint, task.module, self._interface)
        if self._assess:
            checkpoint |= joined(attacks=self._assess(result, section(checkpoint, "attacks")))
        return result

    def _finish(self, task: Task) -> None:
        saved = len(task.checkpoint)
        result = self._result(task, task.checkpoint)
        if self._folder:
            if len(task.checkpoint) > saved:  # so that no attack is made twice
                self._files[task].save(task.checkpoint)
            self._files[task].publish(result)
        self._results[task] = result
        task.checkpoint = {"history/round": result.history["round"]}

    @contextmanager
    def _isolating(self, task: Task) -> Iterator[None]:
        try:
            yield
        except FedrobustError as error:
            if len(self._tasks) == 1 or isinstance(error, WriteError):
                raise
            failure = Failure(task.run.label, task.run.settings.seed, str(error))
            self._failures[task] = failure
            # It would diverge again. Any other error may be mended, so that run is tried again.
            if self._folder and isinstance(error, DivergedError):
                kept = task.checkpoint | joined(earlier=self._earlier.get(task, {}))
                self._files[task].save(kept | {"failure": as_array(failure._asdict())})

    def _warn_once(self, task: Task, caveat: str) -> None:
        if task.run.label not in self._warned:
            notices.print(f"{task.run.label}: {caveat}", style="yellow")
        self._warned.add(task.run.label)

    def _announce(self, path: str) -> None:
        if not self._path_is_known:
            notices.print(f"Training path: {path}")
        self._path_is_known = True

    def _show_round(self, task: Task, report: RoundReport) -> None:
        self._show(task, report.round)

    def _show(self, task: Task, rounds: int) -> None:
        if task not in self._lines:
            total = task.run.settings.rounds
            self._lines[task] = self._bar.add_task(task.name, total=total, completed=rounds)
        self._bar.update(self._lines[task], completed=rounds)


def _caveat(run: Run, checkpoint: Arrays) -> str | None:
    if not isinstance(run.rule, Aggregator):
        return None
    rule = copy.copy(run.rule)
    if saved := section(section(checkpoint, "strategy"), "rule"):  # a worker may have trained it
        restore_state(rule, saved)
    with wrap_user_errors(f"{type(rule).__name__}.caveat"):
        return rule.caveat()


def _config(task: Task) -> dict[str, Any]:
    label, rule, settings = task.run
    return {
        "strategy": label,
        "seed": settings.seed,
        "rule": method_of(rule),
        "settings": asdict(settings),
        "shards": task.shards,
    }
