"""One run's users as the server sees them: their split, and what can be asked of them."""

import math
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
from fedrobust.data.scaling import NONE, Scaling, Totals, fit_scaling
from fedrobust.data.split import TRAIN, Split, split_users
from fedrobust.errors import FedrobustError, InputError
from fedrobust.flower.nodes import Nodes, Request
from fedrobust.flower.protocol import Reply
from fedrobust.flower.references import refer_to
from fedrobust.objectives.catalog import parse_objective
from fedrobust.objectives.renyi import Renyi
from fedrobust.settings import SHARED_SETTINGS, Settings
from fedrobust.training.local_step import LocalStep
from fedrobust.training.requests import CohortUpdate, LocalWork, Plan, Scores

MAX_BYTES_OF_UPDATES = 2 << 30

# Runs that are compared share their split, and so their scaling.
_scalings: WeakKeyDictionary[Nodes, dict[tuple[Any, ...], Scaling]] = WeakKeyDictionary()


class Participants:
    """Splits the users, and agrees on the scaling and the training path with their nodes.

    Attributes:
        splits: The training, validation and test users.
        scaling: Fitted on the training split.
        training_path: How the nodes train the model, and why.
    """

    def __init__(self, nodes: Nodes, settings: Settings) -> None:
        self.nodes, self.settings = nodes, settings
        self.splits = split_users(nodes.sizes, settings, nodes.given)
        self.training = self.splits[TRAIN]
        known = _scalings.setdefault(nodes, {})
        key = tuple(getattr(settings, name) for name in SHARED_SETTINGS)
        if key not in known:
            known[key] = self._fit_scaling()
        self.scaling = known[key]
        cohort = settings.users_per_round or len(self.training.users)
        objective = settings.objective or ""
        plan = Plan(settings.batch_size, cohort, settings.local_epochs, settings.augment, objective)
        self._objective = parse_objective(objective)
        self._common: dict[str, Any] = {
            "plan": ConfigRecord(plan._asdict()),
            "scaling": refer_to(**self.scaling._asdict()),
        }
        replies = nodes.ask_all("query.path", **self._common)
        paths = (str(reply.content["node"]["path"]) for reply in replies)
        self.training_path = " / ".join(dict.fromkeys(paths))

    def losses(self, model: ModelState, split: Split, round: int) -> Vector:
        """Return what these users would minimise. Fairness is the cohort's, and is left out."""
        if self._objective is None or isinstance(self._objective, Renyi):
            return self.score(model, split, round).losses
        work = ConfigRecord(LocalWork(self.settings.seed, round)._asdict())
        return self.score(model, split, round, work=work).losses

    def score(self, model: ModelState, split: Split, round: int = 0, **more: Any) -> Scores:
        request = self.nodes.request("evaluate", split, round=round, **self._records(model), **more)
        scores = np.empty((2, len(split.users)))
        for members, reply in zip(request.members, self.nodes.exchange(request), strict=True):
            losses = reply.array("scores", "losses", members.shape)
            errors = reply.array("scores", "errors", members.shape)
            if (errors < 0).any() or (self.nodes.classes and not (errors <= 1).all()):
                raise reply.fault("has an impossible error")
            scores[:, members] = losses, errors
        return Scores(*scores)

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
        work = LocalWork(settings.seed, round, settings.max_local_steps or 0, settings.stragglers)
        step = LocalStep(
            settings.lr_at(round),
            settings.momentum,
            settings.weight_decay,
            settings.proximal_mu + proximal_mu,
            settings.clip_norm or 0.0,
        )
        records = self._records(model)
        records["work"] = ConfigRecord(work._asdict())
        records["step"] = ConfigRecord(step._asdict())
        if isinstance(self._objective, Renyi):
            gradient = self._penalty_gradient(model, cohort, round)
            records["shared"] = refer_to(penalty_gradient=gradient)
        if is_on_device(model.parameters):  # so there is one node, with a GPU to keep busy
            upcoming = self.training.users[
                draw_cohort(len(self.training.users), settings, round + 1)
            ]
            records["next"] = refer_to(positions=self.nodes.position_on_node[upcoming])
        request = self.nodes.request("train", split, weights, round, **records)
        return _read_changes(request, self.nodes.exchange(request), model, weights is not None)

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
        shapes = [(math.prod(shape) + 1,)] * 4 + [(2,)]
        for reply in nodes.exchange(nodes.request("query.totals", self.training)):
            arrays = zip(Totals._fields, shapes, strict=True)
            parts.append(Totals._make(reply.array("totals", *array) for array in arrays))
            if not np.isfinite(np.concatenate(parts[-1])).all():
                raise reply.fault("has NaN or infinite totals")
        if not any(part.counts.any() for part in parts):
            raise FedrobustError("no node has enough training examples to disclose their mean")
        return fit_scaling(kind, shape, parts)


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
