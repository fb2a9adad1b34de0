"""One run's users as the server sees them: their split, and what can be asked of them."""

import math
from collections.abc import Sequence
from enum import Enum, auto
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from flwr.app import ConfigRecord
from numpy.typing import NDArray

from fedrobust._util.arrays import ModelState
from fedrobust._util.devices import is_on_device, to_host
from fedrobust._util.randomness import Purpose, round_keys, uniform, user_keys
from fedrobust.aggregators.base import Vector
from fedrobust.aggregators.sampling import draw_cohort
from fedrobust.data.federation import Indices
from fedrobust.data.scaling import NONE, Scaling, Totals, amounts, fit_scaling
from fedrobust.data.split import TRAIN, Split, split_users
from fedrobust.errors import FedrobustError, InputError
from fedrobust.flower.nodes import Nodes, Request
from fedrobust.flower.protocol import Reply
from fedrobust.flower.references import refer_to
from fedrobust.metrics.base import Metric
from fedrobust.metrics.catalog import built_in_text, resolve_metrics
from fedrobust.objectives.catalog import parse_objective
from fedrobust.objectives.renyi import Renyi
from fedrobust.settings import SHARED_SETTINGS, Settings
from fedrobust.training.local_step import LocalStep
from fedrobust.training.requests import CohortUpdate, LocalWork, Plan, Scores

MAX_BYTES_OF_UPDATES = 2 << 30

# Runs that are compared share their split, and so their scaling.
_scalings: WeakKeyDictionary[Nodes, dict[tuple[Any, ...], Scaling]] = WeakKeyDictionary()


class Cohorts(Enum):
    """Who trains together: a round's users, one user, or a cohort's worth of all users' rows."""

    DRAWN = auto()
    SINGLE_USERS = auto()
    POOLED = auto()


class Participants:
    """Splits the users, and agrees on the scaling and the training path with their nodes.

    Attributes:
        splits: The training, validation and test users.
        scaling: Fitted on the training split.
        training_path: How the nodes train the model, and why.
        metrics: The run's, of which the first leads and one is the error.
    """

    def __init__(
        self,
        nodes: Nodes,
        settings: Settings,
        metrics: Sequence[Metric] = (),
        cohorts: Cohorts = Cohorts.DRAWN,
    ) -> None:
        self.nodes, self.settings = nodes, settings
        self.metrics = list(metrics) or resolve_metrics(["error"], nodes.task, nodes.classes)
        self.error = next(metric for metric in self.metrics if metric.name == "error")
        self.splits = split_users(nodes.sizes, settings, nodes.given)
        self.training = self.splits[TRAIN]
        known = _scalings.setdefault(nodes, {})
        key = tuple(getattr(settings, name) for name in SHARED_SETTINGS)
        if key not in known:
            known[key] = self._fit_scaling()
        self.scaling = known[key]
        plan = self._plan = self._plan_for(cohorts)
        self._objective = parse_objective(plan.objective)
        self._common: dict[str, Any] = {
            "plan": ConfigRecord(plan._asdict()),
            "scaling": refer_to(**self.scaling._asdict()),
        }
        replies = nodes.ask_all("query.path", **self._common)
        paths = (str(reply.content["node"]["path"]) for reply in replies)
        self.training_path = " / ".join(dict.fromkeys(paths))

    def losses(self, model: ModelState, split: Split, round: int) -> Vector:
        """Return what these users would minimise. Fairness is the cohort's, and is left out."""
        records = self._records(model)
        if self._objective and not isinstance(self._objective, Renyi):
            records["work"] = ConfigRecord(LocalWork(self.settings.seed, round)._asdict())
        return self._ask_for_scores("evaluate", split, (), round, records).losses

    def score(
        self, model: ModelState, split: Split, round: int = 0, metrics: Sequence[Metric] = ()
    ) -> Scores:
        """Return these users' losses, and their errors or else these metrics."""
        metrics = metrics or [self.error]
        return self._ask_for_scores("evaluate", split, metrics, round, self._records(model))

    def score_constant(self, answer: Vector, split: Split) -> Scores:
        records = self._common | {"constant": refer_to(answer=answer)}
        return self._ask_for_scores("query.constant", split, self.metrics, 0, records)

    def dropped(self, split: Split, round: int) -> NDArray[np.bool_]:
        """Say who drops out of this round, and so never sends an update."""
        if not self.settings.user_dropout:
            return np.zeros(len(split.users), bool)
        keys = user_keys(self.nodes.users[split.users])
        draw = uniform(round_keys(keys, self.settings.seed, round, Purpose.DROPOUT))
        return draw < self.settings.user_dropout

    def train(
        self,
        model: ModelState,
        split: Split,
        weights: Vector | None,
        round: int,
        cohort: Split,
        proximal_mu: float = 0.0,
    ) -> CohortUpdate:
        """Have some of a cohort train, and say who failed.

        Of the others, return the weighted sum of their changes, or without weights a row for each.
        """
        settings = self.settings
        size = 4 * len(split.users) * len(model.parameters)
        if weights is None and size > MAX_BYTES_OF_UPDATES:
            raise InputError(
                f"this strategy needs each user's update, {size / 2**30:.1f} GiB a round; the "
                f"limit is {MAX_BYTES_OF_UPDATES >> 30} GiB, so take fewer users per round"
            )
        work, step = self._local_work(round), self._local_step(round)
        records = self._records(model)
        records["work"] = ConfigRecord(work._asdict())
        step = step._replace(proximal_mu=step.proximal_mu + proximal_mu)
        records["step"] = ConfigRecord(step._asdict())
        if isinstance(self._objective, Renyi):
            gradient = self._penalty_gradient(model, cohort, round)
            records["shared"] = refer_to(penalty_gradient=gradient)
        # Then there is one node, with a GPU to keep busy.
        if is_on_device(model.parameters) and not self._plan.pooled:
            upcoming = self.training.users[
                draw_cohort(len(self.training.users), settings, round + 1)
            ]
            records["next"] = refer_to(positions=self.nodes.position_on_node[upcoming])
        request = self.nodes.request(
            "train", split, weights, round, not self._plan.pooled, **records
        )
        return _read_changes(request, self.nodes.exchange(request), model, weights is not None)

    def train_alone(
        self, model: ModelState, rates: Vector
    ) -> tuple[dict[str, Scores], NDArray[np.bool_]]:
        """Have each training user take a round at each rate by themselves, and be scored so."""
        training, places = self.training, self.nodes.position_on_node
        records = self._records(model) | _metrics_record(self.metrics)
        records["work"] = ConfigRecord(self._local_work(0)._asdict())
        records["step"] = ConfigRecord(self._local_step(1)._asdict())
        records["rounds"] = refer_to(lr=rates)
        for name, split in self.splits.items():
            records[f"range-{name}"] = ConfigRecord(split.example_range._asdict())
        request = self.nodes.request("train.alone", training, **records)
        are_scored = {name: np.isin(training.users, it.users) for name, it in self.splits.items()}
        for members, message in zip(request.members, request.messages, strict=True):
            users = training.users[members]
            message.content["scored"] = refer_to(
                **{name: places[users[mask[members]]] for name, mask in are_scored.items()}
            )
        replies, scores = self.nodes.exchange(request), {}
        for name, mask in are_scored.items():
            ranks = mask.cumsum() - 1
            members_of_split = [ranks[members[mask[members]]] for members in request.members]
            if mask.any():
                scores[name] = self._read_scores(replies, members_of_split, name, self.metrics)
        failed = np.zeros(len(training.users), bool)
        for members, reply in zip(request.members, replies, strict=True):
            failed[members] = reply.array("outcome", "failed", members.shape, "b")
        return scores, failed

    def _plan_for(self, cohorts: Cohorts) -> Plan:
        settings, training, pooled = self.settings, self.training, cohorts is Cohorts.POOLED
        cohort = settings.users_per_round or len(training.users)
        batches = np.ceil(self.nodes.sizes / settings.batch_size).mean() * settings.local_epochs
        batches = min(batches, settings.max_local_steps or math.inf)
        return Plan(
            settings.batch_size,
            cohort if cohorts is Cohorts.DRAWN else 1,
            settings.local_epochs,
            settings.augment,
            settings.objective or "",
            settings.crop,
            settings.flip,
            settings.local_optimizer,
            user_steps=int(settings.rounds * cohort * batches),
            pooled=int(training.sizes.sum()) * cohort // len(training.users) if pooled else 0,
        )

    def _local_work(self, round: int) -> LocalWork:
        settings = self.settings
        users = settings.users_per_round or 1 if self._plan.pooled else 1
        most_steps = users * (settings.max_local_steps or 0)
        return LocalWork(settings.seed, round, most_steps, settings.stragglers)

    def _local_step(self, round: int) -> LocalStep:
        settings = self.settings
        return LocalStep(
            settings.lr_at(round),
            settings.momentum,
            settings.weight_decay,
            settings.proximal_mu,
            settings.clip_norm or 0.0,
            settings.local_optimizer,
        )

    def _ask_for_scores(
        self,
        kind: str,
        split: Split,
        metrics: Sequence[Metric],
        round: int,
        records: dict[str, Any],
    ) -> Scores:
        request = self.nodes.request(
            kind, split, round=round, **records, **_metrics_record(metrics)
        )
        return self._read_scores(self.nodes.exchange(request), request.members, "scores", metrics)

    def _read_scores(
        self, replies: list[Reply], members: list[Indices], record: str, metrics: Sequence[Metric]
    ) -> Scores:
        names = ["loss", *(metric.name for metric in metrics)]
        columns = {name: np.empty(sum(map(len, members))) for name in names}
        for users, reply in zip(members, replies, strict=True):
            if not len(users):
                continue
            for name, column in columns.items():
                column[users] = reply.array(record, name, users.shape)
            errors = columns["error"][users] if "error" in columns else np.zeros(0)
            if (errors < 0).any() or (self.nodes.classes and not (errors <= 1).all()):
                raise reply.fault("has an impossible error")
        return Scores(columns.pop("loss"), columns)

    def _records(self, model: ModelState) -> dict[str, Any]:
        """Return what every message that runs the model carries."""
        return self._common | {"model": refer_to(**model._asdict())}

    def _penalty_gradient(self, model: ModelState, cohort: Split, round: int) -> NDArray[Any]:
        request = self.nodes.request("query.counts", cohort, round=round, **self._records(model))
        replies = self.nodes.exchange(request)
        first = replies[0].array("counts", "joint", None)
        counts = np.sum([reply.array("counts", "joint", first.shape) for reply in replies], axis=0)
        # A model that has diverged gives NaN, and then so do the users' updates.
        counts = np.nan_to_num(counts, nan=1).reshape(-1, self.nodes.groups)
        return Renyi.penalty_gradient(torch.from_numpy(counts)).float().numpy()

    def _fit_scaling(self) -> Scaling:
        nodes, parts = self.nodes, []
        kind, shape = nodes.scaling_kind, nodes.example_shape
        if kind.inputs == NONE:
            return fit_scaling(kind, shape, [])
        shapes = [(math.prod(shape) + amounts(nodes.task, nodes.target_shape),)] * 4 + [(2,)]
        for reply in nodes.exchange(nodes.request("query.totals", self.training)):
            arrays = zip(Totals._fields, shapes, strict=True)
            parts.append(Totals._make(reply.array("totals", *array) for array in arrays))
            if not np.isfinite(np.concatenate(parts[-1])).all():
                raise reply.fault("has NaN or infinite totals")
        if not any(part.counts.any() for part in parts):
            raise FedrobustError("no node has enough training examples to disclose their mean")
        return fit_scaling(kind, shape, parts)


def _metrics_record(metrics: Sequence[Metric]) -> dict[str, Any]:
    """A node builds a built-in metric from its text, and knows a user's own by name."""
    texts = [built_in_text(metric) or metric.name for metric in metrics]
    return {"metrics": ConfigRecord({"texts": texts})}


def _read_changes(
    request: Request, replies: list[Reply], model: ModelState, summed: bool
) -> CohortUpdate:
    """Add up the nodes' sums in their fixed order, or gather their rows."""
    failed = np.zeros(sum(map(len, request.members)), bool)
    changes, senders = [], []
    for members, reply in zip(request.members, replies, strict=True):
        rows = () if summed else members.shape
        parameters = reply.array("change", "parameters", (*rows, len(model.parameters)))
        buffers = reply.array("change", "buffers", (*rows, len(model.buffers)))
        # From a GPU, this is the one wait and the one transfer that training takes.
        failed[members] = to_host(reply.array("outcome", "failed", members.shape, "b"))
        if not is_on_device(parameters):  # which only this process's own node can leave there
            failed[members] |= ~(np.isfinite(parameters).all(-1) & np.isfinite(buffers).all(-1))
        if not failed[members].all():
            changes.append(ModelState(parameters, buffers))
            senders.append(members)
    if not changes:
        return CohortUpdate(model, failed)
    total = ModelState.joined(changes, summed)
    if summed:
        return CohortUpdate(total, failed)
    # The rows come node by node. Keep those of the survivors, in the order of the users.
    owners = np.concatenate(senders)
    order = owners.argsort()
    kept = order[~failed[owners[order]]]
    if not np.array_equal(kept, np.arange(len(owners))):
        total = ModelState._make(part[kept] for part in total)
    return CohortUpdate(total, failed)
