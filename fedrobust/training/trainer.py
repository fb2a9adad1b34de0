"""One node's training of the users that it holds."""

import copy
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray

from fedrobust._util.arrays import ModelState
from fedrobust._util.devices import to_host
from fedrobust._util.indices import Indices
from fedrobust._util.randomness import Keys, Purpose, generator, round_keys, uniform
from fedrobust._util.specs import parse_spec
from fedrobust.algorithms.base import Layout, LocalAlgorithm
from fedrobust.algorithms.catalog import ALGORITHMS
from fedrobust.data.federation import Federation
from fedrobust.data.scaling import Scaling
from fedrobust.data.split import ExampleRange
from fedrobust.metrics.base import Metric
from fedrobust.models.constants import constants, move_constants
from fedrobust.models.copying import Hooks, add_hooks, copied_with, hooks_of
from fedrobust.models.matching import Match
from fedrobust.objectives.catalog import parse_objective
from fedrobust.training.augmentation import Augmenter, Transform
from fedrobust.training.corrupted import Corruptor
from fedrobust.training.cudnn import repeatable_cudnn
from fedrobust.training.examples import Examples, torch_device
from fedrobust.training.hosted import HostedUsers
from fedrobust.training.local_step import LocalStep
from fedrobust.training.paths.base import TrainingPath, Workload
from fedrobust.training.paths.loop import LoopPath
from fedrobust.training.paths.select import choose_path
from fedrobust.training.requests import CohortUpdate, LocalWork, Plan, Weights
from fedrobust.training.schedule import Personal, Schedule, shuffled_epochs

MAX_PLANS_KEPT = 4
# Stands for a user's id in the draws of pooled training.
POOL_KEY = np.zeros(1, np.uint64)


@dataclass(frozen=True)
class TrainerSetup:
    """What a node must know before its first message. Only the module's frozen values are used."""

    model: Match
    device: str = "cpu"
    precision: str = "auto"
    metrics: Sequence[Metric] = ()
    transform: Transform | None = None
    algorithms: Mapping[str, LocalAlgorithm] = field(default_factory=dict)
    # The federation's arrays, by name, in which some run corrupts examples.
    corrupted: frozenset[str] = frozenset()

    def __getstate__(self) -> tuple[dict[str, Any], list[Hooks]]:
        """Pickling would drop the hooks on gradients, on their way to a Ray worker."""
        return vars(self), [hooks_of(parameter) for parameter in self.model.module.parameters()]

    def __setstate__(self, state: tuple[dict[str, Any], list[Hooks]]) -> None:
        vars(self).update(state[0])
        for parameter, hooks in zip(self.model.module.parameters(), state[1], strict=True):
            add_hooks(parameter, hooks)


class Prepared(NamedTuple):
    plan: Plan
    description: str
    scoring: TrainingPath
    training: TrainingPath
    augmenter: Augmenter | None
    with_objective: LoopPath | None


class _Ahead(NamedTuple):
    purpose: tuple[Plan, ExampleRange, LocalWork]
    users: Indices
    schedule: Schedule


class _Pool(NamedTuple):
    example_range: ExampleRange
    users: Indices
    rows: Indices


class Trainer:
    """Users are addressed by their position in the node's federation.

    Attributes:
        now: The paths of the plan that `prepare` was last given.
    """

    def __init__(self, federation: Federation, setup: TrainerSetup) -> None:
        self.federation, self.setup = federation, setup
        self.hosted = HostedUsers(federation)
        model, device = setup.model, torch_device(setup.device == "cuda")
        copies: Any = {name: getattr(federation, name).copy() for name in setup.corrupted}
        held = replace(federation, **copies)
        self.examples = Examples(held, device, model.tokens, model.scaling.inputs)
        self.device, self.corruptor = device, Corruptor(federation, self.examples, model.loss)
        self._algorithms: dict[str, LocalAlgorithm] = {}
        self.module, self.loss = model.module, model.loss
        if device.type != "cpu" and constants(model.module):
            self.module, self.loss = copied_with(model.module, model.loss)
            move_constants(self.module, device)
        self._plans: dict[Plan, Prepared] = {}
        self._scaling: Scaling | None = None
        self._ahead: _Ahead | None = None
        self._pool: _Pool | None = None

    def prepare(self, plan: Plan, scaling: Scaling) -> str:
        """Adopt a run's plan and scaling, and say which path trains the model and why."""
        # In one process, every message of a run refers to the same arrays.
        if self._scaling is None or any(map(operator.is_not, scaling, self._scaling)):
            self.examples.rescale(scaling)
            self._scaling = scaling
        if plan not in self._plans:
            if len(self._plans) == MAX_PLANS_KEPT:
                del self._plans[next(iter(self._plans))]
            with repeatable_cudnn():
                self._plans[plan] = self._build(plan)
        self.now = self._plans[plan]
        return self.now.description

    def algorithm(self, text: str) -> LocalAlgorithm:
        """Return the set-up's of this name, or else a built-in one. No file is ever loaded."""
        if text not in self._algorithms:
            given = self.setup.algorithms.get(text)
            algorithm = copy.deepcopy(given) or parse_spec("algorithm", text, ALGORITHMS).build()
            algorithm.setup(Layout(self.module))
            self._algorithms[text] = algorithm
        return self._algorithms[text]

    def handed_over(self, values: torch.Tensor) -> Any:
        return self.now.training.handed_over(values)

    def schedule(self, users: Indices, example_range: ExampleRange, work: LocalWork) -> Schedule:
        rows, sizes = self.hosted.rows(users, example_range)
        return self._schedule_of(rows, sizes, self.hosted.keys[users], work)

    def train(
        self,
        state: ModelState,
        users: Indices,
        example_range: ExampleRange,
        weights: Weights,
        work: LocalWork,
        step: LocalStep,
        shared: NDArray[Any] | None = None,
        personal: Personal | None = None,
    ) -> CohortUpdate:
        now, ahead = self.now, self._ahead
        if now.plan.pooled:
            schedule = replace(self._pooled(users, example_range, work), step=step, shared=shared)
            update = self._follow(schedule, state, POOL_KEY, np.ones(1), work)
            return update._replace(failed=to_host(update.failed).repeat(len(users)))
        if (
            ahead
            and ahead.purpose == (now.plan, example_range, work)
            and np.isin(users, ahead.users).all()
        ):
            schedule = ahead.schedule.select(np.searchsorted(ahead.users, users))
        else:
            schedule = self.schedule(users, example_range, work)
        schedule = replace(schedule, step=step, shared=shared, personal=personal or Personal())
        return self._follow(schedule, state, self.hosted.keys[users], weights, work)

    def look_ahead(self, cohort: Indices, example_range: ExampleRange, work: LocalWork) -> None:
        """Build the next round's schedule, while a GPU is still busy with this one."""
        work, users = work._replace(round=work.round + 1), np.sort(cohort)
        schedule = self.schedule(users, example_range, work)
        self._ahead = _Ahead((self.now.plan, example_range, work), users, schedule)

    def _build(self, plan: Plan) -> Prepared:
        setup, largest = self.setup, plan.pooled or int(self.federation.sizes.max())
        workload = Workload(
            self.module,
            self.examples,
            min(plan.batch_size, largest),
            plan.largest_cohort,
            setup.precision,
            self.loss,
            behaviour=setup.model.behaviour,
            format_1=setup.model.format_1,
            optimizer=plan.optimizer,
            user_steps=plan.user_steps,
            is_personal=plan.is_personal,
        )
        objective, loop, augmenter = parse_objective(plan.objective), None, None
        if plan.augment or plan.crop or plan.flip or setup.transform:
            augmenter = Augmenter(self.examples, largest * plan.epochs, setup.transform)
        # A path that only scores is not worth compiling.
        only_scores = objective or augmenter
        scoring, reasons = choose_path(replace(workload, user_steps=0) if only_scores else workload)
        training, workload = scoring, replace(workload, objective=objective)
        if only_scores:
            examples = augmenter.staged if augmenter else self.examples
            training, reasons = choose_path(replace(workload, examples=examples))
        if objective:
            is_loop = isinstance(training, LoopPath) and not augmenter
            loop = cast(LoopPath, training) if is_loop else LoopPath(workload)
        description = "; ".join([f"{training.name}, {training.precision}", *reasons])
        return Prepared(plan, description, scoring, training, augmenter, loop)

    def _follow(
        self, schedule: Schedule, state: ModelState, keys: Keys, weights: Weights, work: LocalWork
    ) -> CohortUpdate:
        now = self.now
        with repeatable_cudnn(now.training.precision):
            if not now.augmenter:
                return now.training.train(state, schedule, weights)
            keys = round_keys(keys, work.seed, work.round, Purpose.AUGMENTATION)
            parts = [
                now.training.train(state, part, None if weights is None else weights[members])
                for members, part in now.augmenter.stage(schedule, keys, now.plan)
            ]
        return CohortUpdate.joined(parts, summed=weights is not None)

    def _pooled(self, users: Indices, example_range: ExampleRange, work: LocalWork) -> Schedule:
        pool = self._pool
        if not (pool and pool.example_range == example_range and np.array_equal(pool.users, users)):
            rows = np.concatenate([rows for rows, _ in self.hosted.pieces(users, example_range)])
            pool = self._pool = _Pool(example_range, users, rows)
        random = generator(work.seed, Purpose.COHORT, work.round)
        drawn = random.choice(pool.rows, self.now.plan.pooled, replace=False)
        return self._schedule_of(drawn, np.array([len(drawn)]), POOL_KEY, work)

    def _schedule_of(self, rows: Indices, sizes: Indices, keys: Keys, work: LocalWork) -> Schedule:
        schedule = shuffled_epochs(
            sizes.cumsum() - sizes,
            sizes,
            round_keys(keys, work.seed, work.round),
            epochs=work.epochs or self.now.plan.epochs,
            batch_size=self.now.training.batch_size,
            step=LocalStep(0.0),
        )
        steps = schedule.steps.clip(max=work.max_steps) if work.max_steps else schedule.steps
        if work.stragglers:
            draw = uniform(round_keys(keys, work.seed, work.round, Purpose.STRAGGLERS))
            # A straggler's draw is uniform below the chance, so it also picks how far they get.
            reached = 1 + (draw / work.stragglers * (steps - 1)).astype(np.int64)
            steps = np.where(draw < work.stragglers, reached, steps)
        if steps is not schedule.steps:
            schedule = schedule.cut_short(steps)
        return replace(schedule, rows=rows[schedule.rows])
