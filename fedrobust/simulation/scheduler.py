"""Carries runs out in segments: one after another on shared workers, or a run to each worker."""

import copy
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

from fedrobust.data.federation import Federation
from fedrobust.errors import FedrobustError
from fedrobust.flower.client import client_app
from fedrobust.flower.grid import WorkerGrid, serve
from fedrobust.flower.nodes import Nodes
from fedrobust.results.checkpoint import RunState
from fedrobust.runtime.placement import Placement
from fedrobust.runtime.start import start_workers
from fedrobust.runtime.workers import Handler, InProcessWorker, Workers
from fedrobust.simulation.baselines import BaselineRun
from fedrobust.simulation.progress import Progress
from fedrobust.simulation.run import Callback, RoundReport, Run
from fedrobust.simulation.tracker import Job, Tracker
from fedrobust.training.trainer import Trainer, TrainerSetup

SECONDS_BETWEEN_CHECKPOINTS = 1.0
# A worker sets its run up afresh for each segment, so these are longer.
SECONDS_PER_WORKER_SEGMENT = 4.0
TRAINING_PER_CHECKPOINT_COST = 100

# Gives the nodes among which a cohort is cut into this many shards.
NodesFor = Callable[[int], Nodes]


class Segment(NamedTuple):
    """The state that some training ended in, and what there is to say about it."""

    state: RunState
    training_path: str
    caveat: str | None

    @classmethod
    def of(
        cls, run: Run | BaselineRun, seconds: float, callbacks: Sequence[Callback] = ()
    ) -> "Segment":
        state = run.advance(seconds, callbacks)
        return cls(state, run.participants.training_path, run.caveat())


class Scheduler:
    def __init__(self, tracker: Tracker, progress: Progress, callbacks: Sequence[Callback]) -> None:
        self._tracker, self._progress, self._callbacks = tracker, progress, callbacks

    def simulate(self, placement: Placement, setup: TrainerSetup, data: Federation) -> None:
        """Start workers that hold the data, and do what is pending on them."""
        host = _host_of_runs if placement.whole_runs else simulated_node
        with start_workers(placement, partial(host, setup), data) as workers:
            if placement.whole_runs:
                self._side_by_side(workers)
            else:
                self.one_after_another(nodes_on(workers))

    def one_after_another(self, nodes_for: NodesFor) -> None:
        for job in self._tracker.pending:
            try:
                with self._progress.bars:
                    self._carry_out(job, nodes_for(job.shards))
            except FedrobustError as error:
                self._tracker.fail(job, error)
            self._progress.start_afresh()

    def _carry_out(self, job: Job, nodes: Nodes) -> None:
        def show(report: RoundReport) -> None:
            self._progress.show(job.spec, report.round)

        run = _run_of(job, nodes)
        self._progress.say_once("Training path", run.participants.training_path)
        self._progress.show(job.spec, job.state.rounds_done)
        while not self._tracker.is_finished(job):
            seconds = max(job.seconds, SECONDS_BETWEEN_CHECKPOINTS)
            segment = Segment.of(
                run, seconds if self._tracker.folder else math.inf, [*self._callbacks, show]
            )
            self._keep(job, segment, run.paused_at)

    def _side_by_side(self, workers: Workers) -> None:
        queue = deque(self._tracker.pending)
        for job in queue:
            job.seconds = SECONDS_PER_WORKER_SEGMENT
        with self._progress.bars:
            for job, segment in workers.work_through(queue):
                try:
                    if isinstance(segment, FedrobustError):
                        raise segment
                    self._progress.say_once("Training path", segment.training_path)
                    self._progress.show(job.spec, segment.state.rounds_done)
                    # A copy, since Ray hands arrays over read-only.
                    self._keep(job, copy.deepcopy(segment), time.perf_counter())
                except FedrobustError as error:
                    self._tracker.fail(job, error)
                    continue
                if self._tracker.is_finished(job):
                    continue
                job.seconds = max(job.seconds, SECONDS_PER_WORKER_SEGMENT)
                # The last few take turns, so that no worker is left idle at the end.
                if len(queue) < len(workers):
                    queue.append(job)
                else:
                    queue.appendleft(job)

    def _keep(self, job: Job, segment: Segment, paused_at: float) -> None:
        if segment.caveat:
            self._progress.say_once(job.spec.label, segment.caveat, is_warning=True)
        if segment.state.ending:
            if not job.spec.has_shared_model:
                self._progress.show(job.spec, job.spec.settings.rounds)
            self._progress.finish(job.spec, segment.state)
        self._tracker.keep(job, segment.state)
        job.seconds = TRAINING_PER_CHECKPOINT_COST * (time.perf_counter() - paused_at)


def simulated_node(setup: TrainerSetup, data: Federation) -> Handler:
    """Act as a Flower node with every user."""
    trainer = Trainer(data, setup)
    return serve(client_app(lambda _: trainer))


def nodes_on(workers: Workers) -> NodesFor:
    return cache(lambda shards: Nodes(WorkerGrid(workers, shards)))


def _run_of(job: Job, nodes: Nodes) -> Run | BaselineRun:
    if job.spec.has_shared_model:
        return Run(nodes, job.module, job.spec, job.state, job.metrics, job.states_file)
    return BaselineRun(nodes, job.module, job.spec, job.metrics)


def _host_of_runs(setup: TrainerSetup, data: Federation) -> Handler:
    """Act as both the server and the nodes, and take each job one segment further."""
    nodes_for = nodes_on(InProcessWorker(simulated_node(setup, data)))

    def advance(job: Job) -> Segment | FedrobustError:
        try:
            run = _run_of(job, nodes_for(job.shards))
            return Segment.of(run, job.seconds)
        except FedrobustError as error:
            return error

    return advance
