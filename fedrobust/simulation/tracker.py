"""Keeps each run's state, result or failure, in memory and in the run folder if there is one."""

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import nn

from fedrobust._util.code_fingerprints import code_fingerprint
from fedrobust._util.terminal import notices
from fedrobust.errors import DivergedError, FedrobustError, InputError, WriteError
from fedrobust.metrics.base import Metric
from fedrobust.results.checkpoint import Failure, RunState
from fedrobust.results.folder import LOGS, RunFiles, RunFolder
from fedrobust.results.result import Outcome, Result, Shared
from fedrobust.results.tensorboard import log_rounds
from fedrobust.simulation.assessment import Assessment
from fedrobust.simulation.naming import method_of
from fedrobust.simulation.plan import RunSpec


@dataclass(eq=False)
class Job:
    """A run and how far it has got. All state is here, so any worker can take it further.

    Attributes:
        module: The initial model.
        shards: The parts into which each cohort is cut, which fixes the order of its sum.
        seconds: How long to train before the next checkpoint.
        states_file: Where a local algorithm's states are saved. Only the driver runs such a job.
    """

    spec: RunSpec
    module: nn.Module
    shards: int
    metrics: Sequence[Metric] = ()
    state: RunState = field(default_factory=RunState)
    seconds: float = 0.0
    states_file: Path | None = None


class Tracker:
    """A lone run's error is raised. Among several, it is recorded and the others go on."""

    def __init__(
        self, jobs: list[Job], shared: Shared, assess: Assessment, tensorboard: bool
    ) -> None:
        self._jobs, self._shared = jobs, shared
        self._assess, self._tensorboard = assess, tensorboard
        self.folder: RunFolder | None = None
        self._files: dict[Job, RunFiles] = {}
        self._results: dict[Job, Result] = {}
        self._failures: dict[Job, Failure] = {}

    @property
    def pending(self) -> list[Job]:
        settled = self._results.keys() | self._failures.keys()
        return [job for job in self._jobs if job not in settled]

    @property
    def outcome(self) -> Outcome:
        return Outcome(
            [self._results[job] for job in self._jobs if job in self._results],
            [self._failures[job] for job in self._jobs if job in self._failures],
        )

    def use_folder(self, folder: RunFolder, shared: dict[str, Any]) -> None:
        """Take up the runs that it holds, if they agree with these."""
        self.folder = folder
        configs = [_config(job) for job in self._jobs]
        names = folder.saved_names(configs)
        for job, config in zip(self._jobs, configs, strict=True):
            saved = names.get(job.spec.label)
            # With `vary` added or dropped, a label may differ in the values that follow it.
            if saved and job.spec.given_label in (None, saved, re.split("[:,]", saved)[0]):
                config["strategy"], job.spec = saved, job.spec._replace(label=saved)
        self._files = dict(zip(self._jobs, folder.adopt(shared, configs), strict=True))
        for job, files in self._files.items():
            job.shards, job.state, job.states_file = files.shards, files.load(), files.states
            if job.state.ending:
                self._assess.include(job.state.ending.attacks)
        for job in self._jobs:
            self._pick_up(job)
        folder.commit()

    def keep(self, job: Job, state: RunState) -> None:
        """Take the state that a segment of training ended in."""
        first_round = job.state.rounds_done + 1
        job.state = replace(state, earlier=None if state.ending else job.state.earlier)
        if self.folder:
            if self._tensorboard:
                logs = self.folder.path / LOGS / self._files[job].path.name
                log_rounds(logs, state.history, first_round)
            self._files[job].save(job.state)
        if state.ending:
            self._finish(job)

    def fail(self, job: Job, error: FedrobustError) -> None:
        if len(self._jobs) == 1 or isinstance(error, WriteError):
            raise error
        self._failures[job] = Failure(job.spec.label, job.spec.settings.seed, str(error))
        # It would diverge again. Any other error may be mended, so that run is tried again.
        if self.folder and isinstance(error, DivergedError):
            rounds = job.spec.settings.rounds
            self._files[job].save(
                replace(job.state, failure=self._failures[job], failed_rounds=rounds)
            )

    def is_finished(self, job: Job) -> bool:
        return job in self._results

    def summarize(self, provenance: dict[str, Any]) -> None:
        """Write the files that cover all runs. One that is being extended counts as it was."""
        if not self.folder:
            return
        if any(self._files[job].was_finished and not job.state.earlier for job in self.pending):
            return  # until it is trained again, the summary has that run's only record
        if not (self._results or (self._failures and self.folder.has_checkpoints)):
            return
        results = {}
        for job, files in self._files.items():
            if job in self._results:
                results[files.name] = self._results[job]
            elif job.state.earlier:
                results[files.name] = self._result(job, job.state.earlier)
        self.folder.summarize(results, self.outcome.failures, provenance)

    def _pick_up(self, job: Job) -> None:
        state, rounds = job.state, job.spec.settings.rounds
        if state.failure and rounds < state.failed_rounds:  # it may now end before it diverges
            state = job.state = state.earlier or replace(state, failure=None)
        if state.failure:
            self._failures[job] = state.failure
        elif not state.ending:
            if not state.model and self._files[job].was_finished:
                notices.print(f"{job.spec.name} has lost its checkpoint, so it is trained again")
        elif state.ending.summary["settings"]["rounds"] == rounds:
            self._finish(job)
        elif state.server or not job.spec.has_shared_model:
            job.state = replace(state, ending=None, earlier=state)
        else:
            raise InputError(f"cannot extend {job.spec.name}: its strategy's state was not saved")

    def _result(self, job: Job, state: RunState) -> Result:
        assert state.ending
        result = Result.of(state.ending, state.history, job.module, self._shared)
        state.ending.attacks = self._assess(result, state.ending.model, state.ending.attacks)
        return result

    def _finish(self, job: Job) -> None:
        assert job.state.ending
        known_attacks = len(job.state.ending.attacks)
        result = self._result(job, job.state)
        if self.folder:
            if len(job.state.ending.attacks) > known_attacks:  # so that none is made twice
                self._files[job].save(job.state)
            self._files[job].publish(result)
        self._results[job] = result
        job.state = RunState()  # a sweep may have thousands


def _config(job: Job) -> dict[str, Any]:
    plugged_in = code_fingerprint([job.spec.sampler, job.spec.algorithm])
    return {
        "strategy": job.spec.label,
        "seed": job.spec.settings.seed,
        "rule": method_of(job.spec.strategy) | {"the sampler's or algorithm's code": plugged_in},
        "settings": asdict(job.spec.settings),
        "shards": job.shards,
    }
