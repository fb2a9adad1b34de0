"""One run's users as the server sees them: their split, and what can be asked of them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from flwr.app import ConfigRecord
from numpy.typing import NDArray

from fedrobust._util.arrays import ModelState
from fedrobust._util.devices import is_on_device
from fedrobust._util.randomness import Purpose, round_keys, uniform, user_keys
from fedrobust.aggregators.base import Vector
from fedrobust.aggregators.sampling import draw_cohort
from fedrobust.algorithms.base import has_own, is_personal
from fedrobust.data.corruption import LOSSES, UPDATES, Corruption, parse_corruption
from fedrobust.data.split import TRAIN, Split, split_users
from fedrobust.errors import InputError
from fedrobust.flower.answers import read_changes, read_scores
from fedrobust.flower.instructions import Cohorts, local_step, local_work, plan_for
from fedrobust.flower.nodes import Nodes, Request
from fedrobust.flower.references import refer_to
from fedrobust.flower.scaling import agreed_scaling
from fedrobust.flower.user_states import UserStates
from fedrobust.metrics.base import Metric
from fedrobust.metrics.catalog import built_in_text, resolve_metrics
from fedrobust.objectives.catalog import parse_objective
from fedrobust.objectives.renyi import Renyi
from fedrobust.settings import Settings
from fedrobust.training.requests import CohortUpdate, LocalWork, Scores

MAX_BYTES_OF_UPDATES = 2 << 30
BYTES_OF_STATES_TO_SCORE = 256 << 20


class Participants:
    """Splits the users, and agrees on the scaling and the training path with their nodes.

    Attributes:
        splits: The training, validation and test users.
        scaling: Fitted on the training split.
        training_path: How the nodes train the model, and why.
        metrics: The run's, of which the first leads and one is the error.
        states: What the local algorithm keeps, if there is one.
        is_corrupt: For every user, whether the run makes them faulty in training.
    """

    def __init__(
        self,
        nodes: Nodes,
        settings: Settings,
        metrics: Sequence[Metric] = (),
        cohorts: Cohorts = Cohorts.DRAWN,
        states: UserStates | None = None,
    ) -> None:
        self.nodes, self.settings = nodes, settings
        self.metrics = list(metrics) or resolve_metrics(["error"], nodes.task, nodes.classes)
        self.error = next(metric for metric in self.metrics if metric.name == "error")
        self.splits = split_users(nodes.sizes, settings, nodes.given)
        self.training = self.splits[TRAIN]
        self.scaling = agreed_scaling(nodes, settings, self.training)
        self.states, self._algorithm = states, states.algorithm if states else None
        plan = self._plan = plan_for(settings, cohorts, self.training, nodes.sizes, bool(states))
        self._objective = parse_objective(plan.objective)
        self._common: dict[str, Any] = {
            "plan": ConfigRecord(plan._asdict()),
            "scaling": refer_to(**self.scaling._asdict()),
        }
        self._corruption = parse_corruption(settings.corrupt)
        self.is_corrupt = np.zeros(len(nodes.users), bool)
        if self._corruption:
            self._corrupt(self._corruption)
        replies = nodes.ask_all("query.path", **self._common)
        paths = (str(reply.content["node"]["path"]) for reply in replies)
        self.training_path = " / ".join(dict.fromkeys(paths))

    @property
    def has_personal_models(self) -> bool:
        return bool(self.settings.finetune_epochs) or is_personal(self._algorithm)

    def losses(self, model: ModelState, split: Split, round: int) -> Vector:
        """Return what these users would minimise. Fairness is the cohort's, and is left out."""
        if has_own(self._algorithm, "start"):
            scores, _ = self.score_alone(model, {TRAIN: split}, [], (), round, at_start=True)
            return self.as_reported(scores[TRAIN].losses, split)
        records = self._records(model)
        if self._objective and not isinstance(self._objective, Renyi):
            records["work"] = ConfigRecord(LocalWork(self.settings.seed, round)._asdict())
        losses = self._ask_for_scores("evaluate", split, (), round, records).losses
        return self.as_reported(losses, split)

    def as_reported(self, losses: Vector, split: Split) -> Vector:
        factors = self._corrupt_factors(LOSSES, split)
        return losses if factors is None else losses * factors

    def score_as_served(
        self, model: ModelState, splits: dict[str, Split], metrics: Sequence[Metric], round: int = 0
    ) -> dict[str, Scores]:
        """Score users with their personal models, if the run has any, and else with this one."""
        if self.has_personal_models:
            rates = self.settings.finetuning_rates
            return self.score_alone(model, splits, rates, metrics, round, epochs=1)[0]
        return {name: self.score(model, split, round, metrics) for name, split in splits.items()}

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
        wants_norms: bool = False,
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
        work, step = local_work(settings, self._plan, round), local_step(settings, round)
        records = self._records(model)
        records["work"] = ConfigRecord(work._asdict())
        step = step._replace(proximal_mu=step.proximal_mu + proximal_mu)
        records["step"] = ConfigRecord(step._asdict())
        clip = settings.dp_clip if settings.is_private else settings.clip_updates
        if clip or wants_norms:
            records["updates"] = ConfigRecord({"clip": clip or 0.0, "wants_norms": wants_norms})
        if isinstance(self._objective, Renyi) and len(split.users):
            gradient = self._penalty_gradient(model, cohort, round)
            records["shared"] = refer_to(penalty_gradient=gradient)
        # Then there is one node, with a GPU to keep busy, and the next cohort is known.
        is_foreseeable = settings.sampler == "uniform" and not self._plan.pooled
        if is_on_device(model.parameters) and is_foreseeable:
            upcoming = self.training.users[
                draw_cohort(len(self.training.users), settings, round + 1)
            ]
            records["next"] = refer_to(positions=self.nodes.position_on_node[upcoming])
        request = self._request("train", split, weights, round, records)
        scales = None if self._plan.pooled else self._corrupt_factors(UPDATES, split)
        for members, message in zip(request.members, request.messages, strict=True):
            if scales is not None:
                message.content.array_records["users"].update(refer_to(scales=scales[members]))
        replies = self.nodes.exchange(request)
        update = read_changes(request, replies, model, weights is not None, wants_norms)
        if self.states:
            self.states.keep(request, replies, split, update.failed)
        return update

    def score_alone(
        self,
        model: ModelState,
        splits: dict[str, Split],
        rates: Sequence[float],
        metrics: Sequence[Metric],
        round: int = 0,
        epochs: int = 0,
        at_start: bool = False,
    ) -> tuple[dict[str, Scores], int]:
        """Score training users' own models, after a round by themselves at each rate.

        Also return how many failed in those. The models are the algorithm's personal ones, or
        `at_start` those with which they would begin a round.
        """
        wanted = np.concatenate([split.users for split in splits.values()])
        owners = self.training.select(np.isin(self.training.users, wanted))
        # Without the round, so that a model scores the same whenever it is asked.
        work = local_work(self.settings, self._plan, 0)._replace(stragglers=0.0, epochs=epochs)
        records = self._records(model) | _metrics_record(metrics)
        records["work"] = ConfigRecord(work._asdict())
        records["step"] = ConfigRecord(
            local_step(self.settings, 1)._replace(proximal_mu=0.0)._asdict()
        )
        records["rounds"] = refer_to(lr=np.array(rates, np.float64))
        records["alone"] = ConfigRecord({"at-start": at_start})
        for name, split in splits.items():
            records[f"range-{name}"] = ConfigRecord(split.example_range._asdict())
        # Their states travel with the messages, and all of them at once may not fit in memory.
        turns = np.zeros(len(owners.users), int)
        if self.states:
            row_bytes = 4 * sum(map(len, model))
            turns = np.arange(len(owners.users)) * row_bytes // BYTES_OF_STATES_TO_SCORE
        parts: dict[str, list[Scores]] = {name: [] for name in splits}
        failed = 0
        for turn in np.unique(turns):
            scores, its_failed = self._score_owners(
                owners.select(turns == turn), splits, metrics, round, records
            )
            failed += its_failed
            for name, part in scores.items():
                parts[name].append(part)
        return {name: Scores.joined(it) for name, it in parts.items()}, failed

    def _score_owners(
        self,
        owners: Split,
        splits: dict[str, Split],
        metrics: Sequence[Metric],
        round: int,
        records: dict[str, Any],
    ) -> tuple[dict[str, Scores], int]:
        request = self._request("evaluate.alone", owners, None, round, records)
        are_scored = {name: np.isin(owners.users, it.users) for name, it in splits.items()}
        for members, message in zip(request.members, request.messages, strict=True):
            masks = {name: mask[members] for name, mask in are_scored.items()}
            message.content["scored"] = refer_to(**masks)
        replies, scores, failed = self.nodes.exchange(request), {}, 0
        for name, mask in are_scored.items():
            ranks = mask.cumsum() - 1
            places = [ranks[members[mask[members]]] for members in request.members]
            scores[name] = read_scores(replies, places, name, metrics, bool(self.nodes.classes))
        for members, reply in zip(request.members, replies, strict=True):
            failed += int(reply.array("outcome", "failed", members.shape, "b").sum())
        return scores, failed

    def _request(
        self, kind: str, split: Split, weights: Vector | None, round: int, records: dict[str, Any]
    ) -> Request:
        """Write to the nodes with what the local algorithm needs."""
        needs_one_node = self._plan.pooled or (self.states and self.states.are_on_nodes)
        request = self.nodes.request(kind, split, weights, round, not needs_one_node, **records)
        if self.states:
            self.states.attach(request, split)
        return request

    def _corrupt(self, corruption: Corruption) -> None:
        training = self.training
        victims = training.users[corruption.victims(len(training.users), self.settings.seed)]
        self.is_corrupt[victims] = True
        if corruption.kind not in (UPDATES, LOSSES) and len(victims):
            self._common["corruption"] = ConfigRecord(corruption._asdict())
            self._common["victims"] = refer_to(positions=self.nodes.position_on_node[victims])
            self._common["range-corrupted"] = ConfigRecord(training.example_range._asdict())

    def _corrupt_factors(self, kind: str, split: Split) -> Vector | None:
        if not (self._corruption and self._corruption.kind == kind):
            return None
        return np.where(self.is_corrupt[split.users], self._corruption.strength, 1.0)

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
        replies = self.nodes.exchange(request)
        return read_scores(replies, request.members, "scores", metrics, bool(self.nodes.classes))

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


def _metrics_record(metrics: Sequence[Metric]) -> dict[str, Any]:
    """A node builds a built-in metric from its text, and knows a user's own by name."""
    texts = [built_in_text(metric) or metric.name for metric in metrics]
    return {"metrics": ConfigRecord({"texts": texts})}
