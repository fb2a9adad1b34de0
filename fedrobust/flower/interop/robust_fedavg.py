"""Any aggregator inside an ordinary Flower app, whose clients know nothing of this package."""

import inspect
import logging
import math
from collections.abc import Collection, Iterable
from typing import Any, NoReturn

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, Result

from fedrobust._util.arrays import ModelState
from fedrobust._util.specs import parse_spec
from fedrobust.aggregators.base import Aggregator, Cohort, Population
from fedrobust.aggregators.registry import AGGREGATORS
from fedrobust.aggregators.running_rule import RunningRule
from fedrobust.aggregators.server_optimizers import ServerOptimizer
from fedrobust.aggregators.server_step import MAX_FAILED_ROUNDS, combine, step
from fedrobust.errors import DivergedError, FedrobustError, InputError
from fedrobust.flower.interop.replies import Baseline, NamedArrays, TrainReply, metric, read_reply
from fedrobust.flower.protocol import encode

RUNNING_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
NEEDS_MESSAGE_API = (
    "RobustFedAvg replaces flwr.serverapp.strategy.FedAvg and needs Flower's Message API: call "
    "its start(grid, arrays) in the ServerApp's @app.main(), not from a server_fn"
)
_log = logging.getLogger("flwr")


class RobustFedAvg(FedAvg):
    """Flower's `FedAvg`, with the replies weighed by an aggregator.

    A node's loss is the number under `loss_key` in the metrics of its *training* reply. Every
    sampled node trains, since the weights are only known afterwards.

    Args:
        aggregator: A rule, or its text, such as `"superquantile:theta=0.3"`.
        loss_key: The metric that holds the loss.
        lr_key: The entry of `train_config` that holds the clients' rate, for q-FedAvg.
        server_optimizer: `"sgd"`, `"momentum"`, `"adam"` or `"yogi"`.
        buffers: Names of the arrays that are kept from `combine` and the server optimiser.
            By default, BatchNorm's. Arrays that are not floats always are.
        **options: Those of `FedAvg`, such as `fraction_train`.
    """

    def __init__(
        self,
        aggregator: Aggregator | str = "superquantile",
        *,
        loss_key: str = "train_loss",
        lr_key: str = "lr",
        server_optimizer: str = "sgd",
        server_lr: float | None = None,
        server_momentum: float = 0.9,
        buffers: Collection[str] | None = None,
        **options: Any,
    ) -> None:
        if unknown := options.keys() - inspect.signature(FedAvg).parameters:
            raise InputError(f"there is no option {min(unknown)!r}. {NEEDS_MESSAGE_API}")
        super().__init__(**options)
        rule = aggregator
        if isinstance(aggregator, str):
            rule = parse_spec("aggregator", aggregator, AGGREGATORS, files=True).build()
        if not isinstance(rule, Aggregator):
            raise InputError(
                f"{aggregator!r} must be a fedrobust.Aggregator that leaves training to the clients"
            )
        self.aggregator, self.loss_key, self.lr_key, self.buffers = rule, loss_key, lr_key, buffers
        self._optimizer = ServerOptimizer(server_optimizer, server_lr, server_momentum)
        self._reset()

    def _reset(self) -> None:
        self._rule: RunningRule | None = None
        self._sent: NamedArrays = {}
        self._lr: object = None
        self._stepped_shapes: list[tuple[str, tuple[int, ...]]] = []
        self._failures: list[FedrobustError] = []
        self._has_trained = self._has_warned = False

    def start(self, *args: Any, **options: Any) -> Result:
        self._reset()
        result = super().start(*args, **options)
        if self._failures and not self._has_trained:
            raise self._failures[-1]
        return result

    def initialize_parameters(self, client_manager: object) -> NoReturn:
        """Refuse the first call that Flower's older server makes to a strategy."""
        raise InputError(NEEDS_MESSAGE_API)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        messages = list(super().configure_train(server_round, arrays, config, grid))
        if server_round == 1:
            self._reset()
        self._rule = self._rule or self._start_rule(grid.get_node_ids())
        self._sent = {name: array.numpy() for name, array in arrays.items()}
        self._lr = config.get(self.lr_key)
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        received = sorted(replies, key=lambda reply: reply.metadata.src_node_id)
        if not received:
            return None, None
        answered = [reply for reply in received if not reply.has_error()]
        loss_key = self.loss_key if self.aggregator.needs_losses else None
        read = [
            read_reply(reply, self.weighted_by_key, loss_key)
            for reply in answered
            if not self._is_empty(reply)
        ]
        model, finite = None, []
        if read:
            baseline = Baseline(self._sent, read)
            finite = [reply for reply in read if baseline.is_finite(reply)]
            model = self._next_model(baseline, finite, server_round) if finite else None
        if model is None:
            self._skip(server_round, received)
            return None, None
        self._failures, self._has_trained = [], True
        if left_out := len(received) - len(finite):
            _log.warning("Left out %d failed, empty, NaN or infinite replies", left_out)
        contents = [reply.message.content for reply in finite]
        metrics = self.train_metrics_aggr_fn(contents, self.weighted_by_key)
        if metrics is not None:  # a user's function may only log them
            metrics["users_failed"] = left_out
        return encode(**model), metrics

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        received = list(replies)
        # The mean loss of no examples is often NaN, which a weight of zero does not remove.
        counted = [reply for reply in received if reply.has_error() or not self._is_empty(reply)]
        if empty := len(received) - len(counted):
            _log.warning("Left out %d evaluation replies that report 0 examples", empty)
        return super().aggregate_evaluate(server_round, counted)

    def summary(self) -> None:
        _log.info("\t├──> Aggregator: %r, on the metric %r", self.aggregator, self.loss_key)
        super().summary()

    def _start_rule(self, node_ids: Iterable[int]) -> RunningRule:
        nodes = np.array(sorted(node_ids), np.uint64)
        # Sizes are not known until nodes reply.
        return RunningRule(self.aggregator, Population(nodes, np.ones(len(nodes), np.int64)))

    def _is_empty(self, reply: Message) -> bool:
        return metric(reply, self.weighted_by_key) <= 0

    def _skip(self, round: int, received: list[Message]) -> None:
        """Go on after a round without a usable reply, unless the run looks hopeless."""
        answered = [reply for reply in received if not reply.has_error()]
        if not answered:
            reason = received[0].error.reason
            failure = FedrobustError(f"every node failed in round {round}:\n{reason}")
        elif all(map(self._is_empty, answered)):
            failure = InputError(
                f"every node that replied in round {round} reported 0 examples under "
                f"{self.weighted_by_key!r}; check how the clients load and count their data"
            )
        else:
            failure = DivergedError(f"no usable reply by round {round}; lower the learning rate")
        self._failures.append(failure)
        if len(self._failures) >= MAX_FAILED_ROUNDS or not (answered or self._has_trained):
            raise failure
        _log.warning("Skipped a round: %s", failure)

    def _next_model(
        self, baseline: Baseline, replies: list[TrainReply], round: int
    ) -> NamedArrays | None:
        nodes = np.array([reply.node for reply in replies], np.uint64)
        rule = self._rule = self._rule or self._start_rule(nodes)
        sizes = np.array([reply.size for reply in replies])
        losses = np.array([reply.loss for reply in replies] if rule.needs_losses else [])
        lr = self._lr if isinstance(self._lr, int | float) else math.nan
        cohort = Cohort(nodes, sizes, losses, round, lr)
        weights = rule.weights(cohort)
        chosen = np.flatnonzero(weights)
        kept = [replies[index] for index in chosen]

        trainable = self._parameter_names(baseline, rule)
        others = [name for name in baseline.shapes if name not in trainable]
        parameters, buffers = baseline.flat(trainable), baseline.flat(others).astype(np.float64)
        updates = np.stack([baseline.flat(trainable, it.arrays) - parameters for it in kept])
        drifts = np.stack([baseline.flat(others, it.arrays) - buffers for it in kept])
        change = combine(rule, ModelState(updates, drifts), weights[chosen], cohort.select(chosen))
        caveat = None if self._has_warned else rule.caveat()
        if caveat:
            _log.warning("%s", caveat)
            self._has_warned = True
        if math.isnan(lr) and np.isnan(change.parameters).any():
            raise InputError(f"this rule needs the clients' rate as train_config[{self.lr_key!r}]")

        shapes = [(name, baseline.shapes[name]) for name in trainable]
        if shapes != self._stepped_shapes:  # its moments belong to other arrays
            self._optimizer.state, self._stepped_shapes = {}, shapes
        moved = step(self._optimizer, ModelState(parameters, buffers), change)
        if moved is None:
            return None
        model = baseline.named(trainable, moved.parameters, kept)
        model |= baseline.named(others, moved.buffers, kept)
        return {name: model[name] for name in baseline.shapes}

    def _parameter_names(self, baseline: Baseline, rule: RunningRule) -> list[str]:
        # In the model's order, whichever order a node replies in.
        floats = [name for name in self._sent if name in baseline.steppable]
        if self.buffers is not None:
            unknown = set(self.buffers) - set(baseline.shapes) - set(self._sent)
            if unknown and not self._has_trained:
                raise InputError(f"buffers names {min(unknown)!r}, which the model does not have")
            return [name for name in floats if name not in self.buffers]
        has_counters = any(array.dtype.kind in "biu" for array in self._sent.values())
        nameless = has_counters and all(map(str.isdigit, self._sent))
        if nameless and (rule.needs_updates or not self._optimizer.is_plain):
            raise InputError(
                "the arrays are numbered, not named, and seem to include BatchNorm's statistics; "
                "list those in buffers=, to keep them out of the server's step"
            )
        return [name for name in floats if not name.endswith(RUNNING_STATISTICS)]
