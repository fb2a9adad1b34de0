"""One node's training and scoring of the users that it holds."""

import copy
import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray

from fedrobust._util.arrays import ModelState
from fedrobust._util.devices import to_host
from fedrobust._util.randomness import Keys, Purpose, generator, round_keys, uniform, user_keys
from fedrobust._util.specs import parse_spec
from fedrobust.algorithms.base import Layout, LocalAlgorithm
from fedrobust.algorithms.catalog import ALGORITHMS
from fedrobust.data.federation import Federation, Indices
from fedrobust.data.labels import CLASSIFICATION, MULTILABEL, REGRESSION, SEQUENCE
from fedrobust.data.scaling import Scaling, Totals, take_totals
from fedrobust.data.split import ExampleRange
from fedrobust.errors import InputError
from fedrobust.metrics.base import Metric
from fedrobust.metrics.catalog import built_in
from fedrobust.models.constants import constants, move_constants
from fedrobust.models.copying import Hooks, add_hooks, copied_with, hooks_of
from fedrobust.models.loss import Loss
from fedrobust.models.matching import Match
from fedrobust.models.tasks import TASKS
from fedrobust.objectives.catalog import parse_objective
from fedrobust.objectives.renyi import Renyi, joint_counts
from fedrobust.training.augmentation import Augmenter, Transform
from fedrobust.training.corrupted import Corruptor
from fedrobust.training.examples import Examples, torch_device
from fedrobust.training.local_step import LocalStep
from fedrobust.training.paths.base import TrainingPath, Workload
from fedrobust.training.paths.loop import LoopPath
from fedrobust.training.paths.select import choose_path
from fedrobust.training.requests import CohortUpdate, LocalWork, Plan, Scores, Weights
from fedrobust.training.schedule import Personal, Schedule, shuffled_epochs
from fedrobust.training.scoring import score_outputs, with_slices

ROWS_PER_PIECE = 1 << 19
OUTPUTS_PER_PASS = 1 << 20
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


class _Pool(NamedTuple):
    example_range: ExampleRange
    users: Indices
    rows: Indices


class Trainer:
    """Users are addressed by their position in the node's federation."""

    def __init__(self, federation: Federation, setup: TrainerSetup) -> None:
        self.federation, self.setup = federation, setup
        self._keys = user_keys(federation.users)
        model, device = setup.model, torch_device(setup.device == "cuda")
        copies: Any = {name: getattr(federation, name).copy() for name in setup.corrupted}
        held = replace(federation, **copies)
        self._examples = Examples(held, device, model.tokens, model.scaling.inputs)
        self.device, self.corruptor = device, Corruptor(federation, self._examples, model.loss)
        self._algorithms: dict[str, LocalAlgorithm] = {}
        self._module, self._loss = model.module, model.loss
        if device.type != "cpu" and constants(model.module):
            self._module, self._loss = copied_with(model.module, model.loss)
            move_constants(self._module, device)
        self._metrics = {metric.name: metric for metric in setup.metrics}
        self._plans: dict[Plan, _Prepared] = {}
        self._scaling: Scaling | None = None
        self._ahead: _Ahead | None = None
        self._pool: _Pool | None = None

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

    def algorithm(self, text: str) -> LocalAlgorithm:
        """Return the set-up's of this name, or else a built-in one. No file is ever loaded."""
        if text not in self._algorithms:
            given = self.setup.algorithms.get(text)
            algorithm = copy.deepcopy(given) or parse_spec("algorithm", text, ALGORITHMS).build()
            algorithm.setup(Layout(self._module))
            self._algorithms[text] = algorithm
        return self._algorithms[text]

    def handed_over(self, values: torch.Tensor) -> Any:
        return self._now.training.handed_over(values)

    def steps(self, users: Indices, example_range: ExampleRange, work: LocalWork) -> Indices:
        return self._schedule(users, example_range, work).steps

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
        now, ahead = self._now, self._ahead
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
            schedule = self._schedule(users, example_range, work)
        schedule = replace(schedule, step=step, shared=shared, personal=personal or Personal())
        return self._follow(schedule, state, self._keys[users], weights, work)

    def look_ahead(self, cohort: Indices, example_range: ExampleRange, work: LocalWork) -> None:
        """Build the next round's schedule, while a GPU is still busy with this one."""
        work, users = work._replace(round=work.round + 1), np.sort(cohort)
        schedule = self._schedule(users, example_range, work)
        self._ahead = _Ahead((self._now.plan, example_range, work), users, schedule)

    def score(
        self,
        state: ModelState,
        users: Indices,
        example_range: ExampleRange,
        metrics: Sequence[str] = (),
    ) -> Scores:
        """`metrics` are the names of the set-up's, or the texts of built-in ones."""
        examples, path, parts = self._examples, self._now.scoring, []
        model, wanted = replace(self.setup.model, loss=path.loss), self._metrics_for(metrics)
        for positions, sizes in self._pieces(users, example_range):
            rows = torch.from_numpy(positions).to(examples.device)
            with repeatable_cudnn(path.precision):
                chunks = path.logits(state, rows)
                if path.loss.is_default or not (isinstance(path, LoopPath) and path.is_irregular):
                    parts.append(score_outputs(chunks, rows, sizes, examples, model, wanted))
                    continue
                # This loss may read what the model's pass over a user has left.
                plain = replace(model, loss=replace(path.loss, function=_no_loss))
                scores = score_outputs(chunks, rows, sizes, examples, plain, wanted)
                losses = path.user_losses(state, rows.split(sizes.tolist()))
                parts.append(scores._replace(losses=losses.double().cpu().numpy()))
        return Scores.joined(parts)

    def objective_values(
        self, state: ModelState, users: Indices, example_range: ExampleRange, work: LocalWork
    ) -> NDArray[np.float64]:
        """Return each user's mean of the local objective, such as their loss under attack."""
        loop = self._now.with_objective
        assert loop
        schedule = self._schedule(users, example_range, work._replace(epochs=1))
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
            for chunk, outputs in with_slices(self._now.scoring.logits(state, rows)):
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
        """Return the classes with their counts; or the medians or shares, with the count of all."""
        labels, task = self.federation.labels, self.federation.task
        targets = np.concatenate([labels[rows] for rows, _ in self._pieces(users, example_range)])
        if task not in (REGRESSION, MULTILABEL):
            return np.unique(targets[self._loss.counts(targets)], return_counts=True)
        if not len(targets):
            return np.zeros(labels[0].size), np.zeros(1, np.int64)
        typical = np.median(targets, axis=0) if task == REGRESSION else targets.mean(axis=0)
        return np.atleast_1d(typical), np.array([len(targets)])

    def score_constant(
        self,
        answer: NDArray[np.float64],
        users: Indices,
        example_range: ExampleRange,
        metrics: Sequence[str],
    ) -> Scores:
        """Score these logits or amounts for every example, as the built-in task would."""
        examples, task, parts = self._examples, self.federation.task, []
        outputs, its_shape = (
            torch.tensor(answer, device=examples.device),
            self.setup.model.output_shape,
        )
        if task == REGRESSION:
            outputs = (outputs - examples.origin) / examples.unit
        elif task == CLASSIFICATION and its_shape in ((), (1,)):  # for a user's metric
            outputs = outputs[:2].diff().view(its_shape).float()
        else:
            outputs = outputs.float()
        length = examples.labels.shape[1:] if task == SEQUENCE else ()
        outputs = outputs.expand(1, *length, *outputs.shape)
        model = Match(self._module, Loss(ignored=self._loss.ignored, task=TASKS[task]()))
        for positions, sizes in self._pieces(users, example_range):
            rows = torch.from_numpy(positions).to(examples.device)
            passes = rows.split(1 + OUTPUTS_PER_PASS // outputs.numel())
            chunks = (outputs.expand(len(it), *outputs.shape[1:]).contiguous() for it in passes)
            wanted = self._metrics_for(metrics)
            parts.append(score_outputs(chunks, rows, sizes, examples, model, wanted))
        return Scores.joined(parts)

    def _metrics_for(self, texts: Sequence[str]) -> list[Metric]:
        return [self._metrics.get(text) or built_in(text) for text in texts]

    def _pieces(
        self, users: Indices, example_range: ExampleRange
    ) -> Iterator[tuple[Indices, Indices]]:
        """Yield rows and sizes a few users at a time, so that memory does not grow with them."""
        turns = self.federation.sizes[users].cumsum() // ROWS_PER_PIECE
        for group in np.split(users, np.flatnonzero(np.diff(turns)) + 1):
            yield example_range.rows(self.federation, group, self._keys[group])

    def _build(self, plan: Plan) -> _Prepared:
        setup, largest = self.setup, plan.pooled or int(self.federation.sizes.max())
        workload = Workload(
            self._module,
            self._examples,
            min(plan.batch_size, largest),
            plan.largest_cohort,
            setup.precision,
            self._loss,
            behaviour=setup.model.behaviour,
            format_1=setup.model.format_1,
            optimizer=plan.optimizer,
            user_steps=plan.user_steps,
            is_personal=plan.is_personal,
        )
        objective, loop, augmenter = parse_objective(plan.objective), None, None
        if plan.augment or plan.crop or plan.flip or setup.transform:
            augmenter = Augmenter(self._examples, largest * plan.epochs, setup.transform)
        # A path that only scores is not worth compiling.
        only_scores = objective or augmenter
        scoring, reasons = choose_path(replace(workload, user_steps=0) if only_scores else workload)
        training, workload = scoring, replace(workload, objective=objective)
        if only_scores:
            examples = augmenter.staged if augmenter else self._examples
            training, reasons = choose_path(replace(workload, examples=examples))
        if objective:
            is_loop = isinstance(training, LoopPath) and not augmenter
            loop = cast(LoopPath, training) if is_loop else LoopPath(workload)
        description = "; ".join([f"{training.name}, {training.precision}", *reasons])
        return _Prepared(plan, description, scoring, training, augmenter, loop)

    def _follow(
        self, schedule: Schedule, state: ModelState, keys: Keys, weights: Weights, work: LocalWork
    ) -> CohortUpdate:
        now = self._now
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
            rows = np.concatenate([rows for rows, _ in self._pieces(users, example_range)])
            pool = self._pool = _Pool(example_range, users, rows)
        random = generator(work.seed, Purpose.COHORT, work.round)
        drawn = random.choice(pool.rows, self._now.plan.pooled, replace=False)
        return self._schedule_of(drawn, np.array([len(drawn)]), POOL_KEY, work)

    def _schedule(self, users: Indices, example_range: ExampleRange, work: LocalWork) -> Schedule:
        rows, sizes = example_range.rows(self.federation, users, self._keys[users])
        return self._schedule_of(rows, sizes, self._keys[users], work)

    def _schedule_of(self, rows: Indices, sizes: Indices, keys: Keys, work: LocalWork) -> Schedule:
        schedule = shuffled_epochs(
            sizes.cumsum() - sizes,
            sizes,
            round_keys(keys, work.seed, work.round),
            epochs=work.epochs or self._now.plan.epochs,
            batch_size=self._now.training.batch_size,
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


def _no_loss(outputs: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
    return outputs.new_zeros(())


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
