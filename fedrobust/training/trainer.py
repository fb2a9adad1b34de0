"""One node's training and scoring of the users that it holds."""

import operator
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from fedrobust._util.arrays import ModelState
from fedrobust._util.randomness import Purpose, round_keys, uniform, user_keys
from fedrobust.data.federation import Federation, Indices
from fedrobust.data.scaling import Scaling, Totals, take_totals
from fedrobust.data.split import ExampleRange
from fedrobust.errors import InputError
from fedrobust.models.copying import Hooks, add_hooks, hooks_of
from fedrobust.models.matching import Match
from fedrobust.objectives.catalog import parse_objective
from fedrobust.objectives.renyi import Renyi, joint_counts
from fedrobust.training.augmentation import Augmenter
from fedrobust.training.examples import Examples, torch_device
from fedrobust.training.local_step import LocalStep
from fedrobust.training.paths.base import TrainingPath, Workload
from fedrobust.training.paths.loop import LoopPath
from fedrobust.training.paths.select import choose_path
from fedrobust.training.requests import CohortUpdate, LocalWork, Plan, Scores, Weights
from fedrobust.training.schedule import Schedule, shuffled_epochs

ROWS_PER_PIECE = 1 << 19
MAX_PLANS_KEPT = 4


@dataclass(frozen=True)
class TrainerSetup:
    """What a node must know before its first message. Only the module's frozen values are used."""

    model: Match
    device: str = "cpu"
    precision: str = "auto"

    def __getstate__(self) -> tuple[dict[str, Any], list[Hooks]]:
        """Pickling would drop the hooks on gradients, on their way to a Ray worker."""
        return vars(self), [hooks_of(parameter) for parameter in self.model.module.parameters()]

    def __setstate__(self, state: tuple[dict[str, Any], list[Hooks]]) -> None:
        vars(self).update(state[0])
        for parameter, hooks in zip(self.model.module.parameters(), state[1], strict=True):
            add_hooks(parameter, hooks)


class _Prepared(NamedTuple):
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


class Trainer:
    """Users are addressed by their position in the node's federation."""

    def __init__(self, federation: Federation, setup: TrainerSetup) -> None:
        self.federation, self.setup = federation, setup
        self._keys = user_keys(federation.users)
        model, device = setup.model, torch_device(setup.device == "cuda")
        self._examples = Examples(federation, device, model.tokens, model.scaling.inputs)
        self._plans: dict[Plan, _Prepared] = {}
        self._scaling: Scaling | None = None
        self._ahead: _Ahead | None = None

    def prepare(self, plan: Plan, scaling: Scaling) -> str:
        """Adopt a run's plan and scaling, and say which path trains the model and why."""
        # In one process, every message of a run refers to the same arrays.
        if self._scaling is None or any(map(operator.is_not, scaling, self._scaling)):
            self._examples.rescale(scaling)
            self._scaling = scaling
        if plan not in self._plans:
            if len(self._plans) == MAX_PLANS_KEPT:
                del self._plans[next(iter(self._plans))]
            with repeatable_cudnn():
                self._plans[plan] = self._build(plan)
        self._now = self._plans[plan]
        return self._now.description

    def train(
        self,
        state: ModelState,
        users: Indices,
        example_range: ExampleRange,
        weights: Weights,
        work: LocalWork,
        step: LocalStep,
        shared: NDArray[Any] | None = None,
    ) -> CohortUpdate:
        now, ahead = self._now, self._ahead
        if (
            ahead
            and ahead.purpose == (now.plan, example_range, work)
            and np.isin(users, ahead.users).all()
        ):
            schedule = ahead.schedule.select(np.searchsorted(ahead.users, users))
        else:
            schedule = self._schedule(users, example_range, work)
        schedule = replace(schedule, step=step, shared=shared)
        with repeatable_cudnn(now.training.precision):
            if not now.augmenter:
                return now.training.train(state, schedule, weights)
            keys = round_keys(self._keys[users], work.seed, work.round, Purpose.AUGMENTATION)
            parts = [
                now.training.train(state, part, None if weights is None else weights[members])
                for members, part in now.augmenter.stage(schedule, keys, now.plan.augment)
            ]
        return CohortUpdate.joined(parts, summed=weights is not None)

    def look_ahead(self, cohort: Indices, example_range: ExampleRange, work: LocalWork) -> None:
        """Build the next round's schedule, while a GPU is still busy with this one."""
        work, users = work._replace(round=work.round + 1), np.sort(cohort)
        schedule = self._schedule(users, example_range, work)
        self._ahead = _Ahead((self._now.plan, example_range, work), users, schedule)

    def score(self, state: ModelState, users: Indices, example_range: ExampleRange) -> Scores:
        with repeatable_cudnn(self._now.scoring.precision):
            parts = [self._score(state, *piece) for piece in self._pieces(users, example_range)]
        return Scores(*np.hstack(parts))

    def objective_values(
        self, state: ModelState, users: Indices, example_range: ExampleRange, work: LocalWork
    ) -> NDArray[np.float64]:
        """Return each user's mean of the local objective, such as their loss under attack."""
        loop = self._now.with_objective
        assert loop
        schedule = self._schedule(users, example_range, work, epochs=1)
        with repeatable_cudnn():
            return loop.objective_values(state, schedule)

    def joint_counts(
        self, state: ModelState, users: Indices, example_range: ExampleRange
    ) -> NDArray[Any]:
        """Sum these users' predicted probabilities by class and sensitive group."""
        loop, groups = self._now.with_objective, self._examples.groups
        if not (loop and isinstance(loop.objective, Renyi)) or groups is None:
            raise InputError("counts need the Rényi objective, and a sensitive attribute")
        total: Any = 0
        for positions, _ in self._pieces(users, example_range):
            rows = torch.from_numpy(positions).to(groups.device)
            for chunk, outputs in _with_slices(self._now.scoring.logits(state, rows)):
                theirs = groups[rows[chunk]]
                probabilities = loop.objective.probabilities(outputs).double()
                total += joint_counts(probabilities, theirs, self.federation.group_count)
        return total.cpu().numpy()

    def totals(self, users: Indices, example_range: ExampleRange) -> Totals:
        pieces = self._pieces(users, example_range)
        return take_totals(self.federation, (rows for rows, _ in pieces))

    def count(self, users: Indices, example_range: ExampleRange) -> int:
        return sum(len(rows) for rows, _ in self._pieces(users, example_range))

    def typical_targets(
        self, users: Indices, example_range: ExampleRange
    ) -> tuple[NDArray[Any], Indices]:
        """Return the classes with their counts, or the median target with the count of all."""
        labels = self.federation.labels
        targets = np.concatenate([labels[rows] for rows, _ in self._pieces(users, example_range)])
        if self.federation.classes or not len(targets):
            return np.unique(targets[self.setup.model.loss.counts(targets)], return_counts=True)
        return np.array([np.median(targets)]), np.array([len(targets)])

    def constant_errors(
        self, prediction: float, users: Indices, example_range: ExampleRange
    ) -> NDArray[np.float64]:
        errors = []
        for rows, sizes in self._pieces(users, example_range):
            targets = self.federation.labels[rows]
            misses = np.abs(targets.astype(np.float64) - prediction)
            misses = misses.clip(max=1) if self.federation.classes else misses
            errors.append(user_means(misses, sizes, self.setup.model.loss.counts(targets)))
        return np.concatenate(errors)

    def _pieces(
        self, users: Indices, example_range: ExampleRange
    ) -> Iterator[tuple[Indices, Indices]]:
        """Yield rows and sizes a few users at a time, so that memory does not grow with them."""
        turns = self.federation.sizes[users].cumsum() // ROWS_PER_PIECE
        for group in np.split(users, np.flatnonzero(np.diff(turns)) + 1):
            yield example_range.rows(self.federation, group, self._keys[group])

    def _build(self, plan: Plan) -> _Prepared:
        setup, largest = self.setup, int(self.federation.sizes.max())
        shapes = min(plan.batch_size, largest), plan.largest_cohort
        module, loss, behaviour = setup.model.module, setup.model.loss, setup.model.behaviour
        workload = Workload(module, self._examples, *shapes, setup.precision, loss, None, behaviour)
        workload = replace(workload, format_1=setup.model.format_1)
        scoring, reasons = choose_path(workload)
        training, loop, augmenter = scoring, None, None
        if plan.objective:
            workload = replace(workload, objective=parse_objective(plan.objective))
            training, reasons = choose_path(workload)
            loop = training if isinstance(training, LoopPath) else LoopPath(workload)
        if plan.augment:
            augmenter = Augmenter(self._examples, largest * plan.epochs)
            training = type(training)(replace(workload, examples=augmenter.staged))
        description = "; ".join([f"{training.name}, {training.precision}", *reasons])
        return _Prepared(plan, description, scoring, training, augmenter, loop)

    def _schedule(
        self, users: Indices, example_range: ExampleRange, work: LocalWork, epochs: int = 0
    ) -> Schedule:
        rows, sizes = example_range.rows(self.federation, users, self._keys[users])
        schedule = shuffled_epochs(
            sizes.cumsum() - sizes,
            sizes,
            round_keys(self._keys[users], work.seed, work.round),
            epochs=epochs or self._now.plan.epochs,
            batch_size=self._now.training.batch_size,
            step=LocalStep(0.0),
        )
        steps = schedule.steps.clip(max=work.max_steps) if work.max_steps else schedule.steps
        if work.stragglers:
            draw = uniform(round_keys(self._keys[users], work.seed, work.round, Purpose.STRAGGLERS))
            # A straggler's draw is uniform below the chance, so it also picks how far they get.
            reached = 1 + (draw / work.stragglers * (steps - 1)).astype(np.int64)
            steps = np.where(draw < work.stragglers, reached, steps)
        if steps is not schedule.steps:
            schedule = schedule.cut_short(steps)
        return replace(schedule, rows=rows[schedule.rows])

    @torch.no_grad()
    def _score(self, state: ModelState, positions: Indices, sizes: Indices) -> NDArray[np.float64]:
        examples, path = self._examples, self._now.scoring
        rows = torch.from_numpy(positions).to(examples.device)
        targets, loss = examples.targets(rows), path.loss
        outcomes = torch.zeros(2, len(rows), device=examples.device)
        kept = []
        for chunk, outputs in _with_slices(path.logits(state, rows)):
            if loss.is_default:
                outcomes[0, chunk] = loss.each(outputs, targets[chunk])
            else:
                kept.append(outputs.clone())
            outcomes[1, chunk] = loss.errors(outputs, targets[chunk]) * examples.unit
        if kept:  # a user's own loss need not be a mean over examples
            counts = sizes.tolist()
            if isinstance(path, LoopPath) and path.is_irregular:
                losses = path.user_losses(state, rows.split(counts))
            else:
                pairs = zip(torch.cat(kept).split(counts), targets.split(counts), strict=True)
                losses = torch.stack([loss.of_batch(*pair) for pair in pairs])
            outcomes[0] = losses.repeat_interleave(torch.from_numpy(sizes).to(examples.device))
        values = outcomes.cpu().numpy().astype(np.float64)
        if not examples.is_regression:
            values[1, np.isnan(values[0])] = 1
        counted = loss.counts(self.federation.labels[positions])
        return np.stack([user_means(values[0], sizes), user_means(values[1], sizes, counted)])


def _with_slices(chunks: Iterator[torch.Tensor]) -> Iterator[tuple[slice, torch.Tensor]]:
    """Yield consecutive chunks, each with its place in the whole."""
    start = 0
    for chunk in chunks:
        yield slice(start, start + len(chunk)), chunk
        start += len(chunk)


def user_means(
    values: NDArray[np.float64], sizes: Indices, counted: NDArray[np.bool_] | None = None
) -> NDArray[np.float64]:
    """Average each user's consecutive values, or only those that are counted."""
    starts = sizes.cumsum() - sizes
    if counted is None or counted.all():
        return np.add.reduceat(values, starts) / sizes
    return np.add.reduceat(values * counted, starts) / np.add.reduceat(counted, starts)


@contextmanager
def repeatable_cudnn(precision: str = "float32") -> Iterator[None]:
    """Keep cuDNN from varying between runs, and from rounding to TF32 unless that is wanted."""
    rounding = "tf32" if precision == "tf32" else "ieee"
    cudnn: Any = torch.backends.cudnn
    wanted = [
        (cudnn, "deterministic", True),
        (cudnn, "benchmark", False),
        (cudnn.conv, "fp32_precision", rounding),
        (cudnn.rnn, "fp32_precision", rounding),
    ]
    with ExitStack() as stack:
        for owner, name, value in wanted:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield
