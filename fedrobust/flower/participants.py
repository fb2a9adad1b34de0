"""One run's users as the server sees them: their split, and what can be asked of them."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message
from numpy.typing import NDArray

from fedrobust._util.randomness import Purpose, round_keys, uniform, user_keys
from fedrobust.aggregators.base import Vector
from fedrobust.data.scaling import NONE, Scaling, Totals, fit_scaling
from fedrobust.data.split import TRAIN, Split, split_users
from fedrobust.errors import FedrobustError, InputError
from fedrobust.flower.nodes import Nodes, Request
from fedrobust.flower.protocol import encode
from fedrobust.models.state import ModelState
from fedrobust.objectives.catalog import parse_objective
from fedrobust.objectives.renyi import Renyi
from fedrobust.settings import SHARED_SETTINGS, Settings
from fedrobust.training.local_step import LocalStep
from fedrobust.training.requests import CohortUpdate, LocalWork, Plan, Scores

MAX_BYTES_OF_UPDATES = 2 << 30

# Runs that are compared share their split, and so their scaling.
_scalings: WeakKeyDictionary[Nodes, dict[tuple[Any, ...], Scaling]] = WeakKeyDictionary()


class Training(NamedTuple):
    """A request to train, and the shapes that its replies must have."""

    request: Request
    users: int
    summed: bool
    lengths: tuple[int, ...]

    def read(self, received: Iterable[Message]) -> CohortUpdate:
        """Add up the nodes' sums in their fixed order, or gather their rows."""
        failed = np.zeros(self.users, bool)
        leading = () if self.summed else (self.users,)
        total = ModelState._make(
            np.zeros((*leading, length), dtype)
            for length, dtype in zip(self.lengths, (np.float32, np.float64), strict=True)
        )
        for members, reply in zip(
            self.request.members, self.request.replies(received), strict=True
        ):
            rows = () if self.summed else (len(members),)
            parts = [
                reply.array("change", name, (*rows, length))
                for name, length in zip(ModelState._fields, self.lengths, strict=True)
            ]
            finite = np.isfinite(parts[0]).all(axis=-1) & np.isfinite(parts[1]).all(axis=-1)
            failed[members] = reply.array("outcome", "failed", members.shape, "b") | ~finite
            for into, part in zip(total, parts, strict=True):
                if not self.summed:
                    into[members] = part
                elif not failed[members].all():
                    into += part
        return CohortUpdate(total, failed)


class Participants:
    """Splits the users, and agrees on the scaling and the training path with their nodes.

    Attributes:
        sides: The training, validation and test users.
        scaling: Fitted on the training side.
        training_path: How the nodes train the model, and why.
    """

    def __init__(self, nodes: Nodes, settings: Settings) -> None:
        self.nodes, self.settings = nodes, settings
        self.sides = split_users(nodes.sizes, settings, nodes.given)
        self.training = self.sides[TRAIN]
        known = _scalings.setdefault(nodes, {})
        if (key := tuple(getattr(settings, name) for name in SHARED_SETTINGS)) not in known:
            known[key] = self._fit_scaling()
        self.scaling = known[key]
        cohort = settings.users_per_round or len(self.training.users)
        plan = Plan(
            settings.batch_size,
            cohort,
            settings.local_epochs,
            settings.augment,
            settings.objective or "",
        )
        self._objective = parse_objective(settings.objective)
        self._common: dict[str, Any] = {
            "plan": ConfigRecord(plan._asdict()),
            "scaling": encode(**self.scaling._asdict()),
        }
        replies = nodes.ask_all("query.path", **self._common)
        paths = (str(reply.content["node"]["path"]) for reply in replies)
        self.training_path = " / ".join(dict.fromkeys(paths))

    def losses(self, model: ArrayRecord, side: Split, round: int) -> Vector:
        """Return what these users would minimise. Fairness is the cohort's, and is left out."""
        if self._objective is None or isinstance(self._objective, Renyi):
            return self.score(model, side, round).losses
        work = ConfigRecord(LocalWork(self.settings.seed, round)._asdict())
        return self.score(model, side, round, work=work).losses

    def score(self, model: ArrayRecord, side: Split, round: int = 0, **more: Any) -> Scores:
        records = self._common | more
        request = self.nodes.request("evaluate", side, round=round, model=model, **records)
        scores = np.empty((2, len(side.users)))
        for members, reply in zip(request.members, self.nodes.exchange(request), strict=True):
            losses, errors = (reply.array("scores", key, members.shape) for key in Scores._fields)
            if (errors < 0).any() or (self.nodes.classes and not (errors <= 1).all()):
                raise reply.fault("has an impossible error")
            scores[:, members] = losses, errors
        return Scores(*scores)

    def dropped(self, side: Split, round: int) -> NDArray[np.bool_]:
        """Say who drops out of this round, and so never sends an update."""
        if not self.settings.user_dropout:
            return np.zeros(len(side.users), bool)
        keys = user_keys(self.nodes.users[side.users])
        draw = uniform(round_keys(keys, self.settings.seed, round, Purpose.DROPOUT))
        return draw < self.settings.user_dropout

    def ask_to_train(
        self,
        model: ArrayRecord,
        side: Split,
        weights: Vector | None,
        round: int,
        cohort: Split,
        proximal_mu: float = 0.0,
    ) -> Training:
        """Ask some of a cohort for a weighted sum of changes, or without weights for their own."""
        given = self.settings
        lengths = tuple(model[name].shape[0] for name in ModelState._fields)
        if weights is None and (size := 4 * len(side.users) * lengths[0]) > MAX_BYTES_OF_UPDATES:
            raise InputError(
                f"this strategy needs each user's update, {size / 2**30:.1f} GiB a round; the "
                f"limit is {MAX_BYTES_OF_UPDATES >> 30} GiB, so take fewer users per round"
            )
        work = LocalWork(given.seed, round, given.max_local_steps or 0, given.stragglers)
        step = LocalStep(
            given.lr_at(round),
            given.momentum,
            given.weight_decay,
            given.proximal_mu + proximal_mu,
            given.clip_norm or 0.0,
        )
        records: dict[str, Any] = {
            "work": ConfigRecord(work._asdict()),
            "step": ConfigRecord(step._asdict()),
        }
        if isinstance(self._objective, Renyi):
            records["shared"] = encode(
                penalty_gradient=self._penalty_gradient(model, cohort, round)
            )
        request = self.nodes.request(
            "train", side, weights, round, model=model, **records, **self._common
        )
        return Training(request, len(side.users), weights is not None, lengths)

    def _penalty_gradient(self, model: ArrayRecord, cohort: Split, round: int) -> NDArray[Any]:
        request = self.nodes.request(
            "query.counts", cohort, round=round, model=model, **self._common
        )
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
