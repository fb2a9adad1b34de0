"""Any aggregator inside an ordinary Flower app, whose clients know nothing of this package."""

import logging
import math
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg
from numpy.typing import NDArray

from fedrobust.aggregators.base import Aggregator, Cohort, Population
from fedrobust.aggregators.calls import RunningRule
from fedrobust.aggregators.server import ServerOptimizer
from fedrobust.errors import DivergedError, FedrobustError, InputError
from fedrobust.flower.protocol import encode
from fedrobust.strategies import Spec

RUNNING_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
MOST_FAILED_ROUNDS = 5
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
        buffers: Names of the arrays that are averaged outside `combine` and the server optimiser.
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
        super().__init__(**options)
        rule, settings = (
            Spec(aggregator).build() if isinstance(aggregator, str) else (aggregator, {})
        )
        if not isinstance(rule, Aggregator) or settings:
            raise InputError(
                f"{aggregator!r} must be a fedrobust.Aggregator that leaves training to the clients"
            )
        self.aggregator, self.loss_key, self.lr_key, self.buffers = rule, loss_key, lr_key, buffers
        self._optimizer = ServerOptimizer(server_optimizer, server_lr, server_momentum)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        messages = list(super().configure_train(server_round, arrays, config, grid))
        if server_round == 1:
            nodes = np.array(sorted(grid.get_node_ids()), np.uint64)
            # Sizes are not known until nodes reply.
            population = Population(nodes, np.ones(len(nodes), np.int64))
            self._rule, self._failed_rounds = RunningRule(self.aggregator, population), 0
            self._optimizer.state = {}
        self._model = {name: array.numpy() for name, array in arrays.items()}
        self._trainable = self._parameter_names()
        rate: Any = config.get(self.lr_key, math.nan)
        self._lr = float(rate)
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        received = sorted(replies, key=lambda reply: reply.metadata.src_node_id)
        answered = [reply for reply in received if not reply.has_error()]
        if received and not answered:
            reason = received[0].error.reason
            raise FedrobustError(f"every node failed in round {server_round}:\n{reason}")
        read = [(reply, *facts) for reply in answered if (facts := self._read(reply))]
        model = self._step(read, server_round) if read else None
        left_out = len(received) - (len(read) if model else 0)
        if left_out:
            _log.warning("Left out %d failed, empty, NaN or infinite replies", left_out)
        self._failed_rounds = 0 if model or not received else self._failed_rounds + 1
        if self._failed_rounds >= MOST_FAILED_ROUNDS:
            raise DivergedError(f"no usable reply by round {server_round}; lower the learning rate")
        if model is None:
            return None, None
        metrics = self.train_metrics_aggr_fn([row[0].content for row in read], self.weighted_by_key)
        metrics["users_failed"] = left_out
        return encode(**model), metrics

    def summary(self) -> None:
        _log.info("\t├──> Aggregator: %r, on the metric %r", self.aggregator, self.loss_key)
        super().summary()

    def _parameter_names(self) -> list[str]:
        floats = [name for name, array in self._model.items() if array.dtype.kind == "f"]
        if self.buffers is not None:
            if unknown := set(self.buffers) - set(self._model):
                raise InputError(f"buffers names {min(unknown)!r}, which the model does not have")
            return [name for name in floats if name not in self.buffers]
        nameless = len(floats) < len(self._model) and all(map(str.isdigit, self._model))
        if nameless and (self._rule.needs_updates or not self._optimizer.is_plain):
            raise InputError(
                "the arrays are numbered, not named, and seem to include BatchNorm's statistics; "
                "list those in buffers=, to keep them out of the server's step"
            )
        return [name for name in floats if not name.endswith(RUNNING_STATISTICS)]

    def _read(self, reply: Message) -> tuple[float, float, dict[str, NDArray[Any]]] | None:
        """Return a reply's size, loss and change to each array, unless they are unusable."""
        node, content = reply.metadata.src_node_id, reply.content
        metrics = {k: v for record in content.metric_records.values() for k, v in record.items()}

        def number(key: str) -> float:
            if not isinstance(value := metrics.get(key), int | float):
                raise InputError(
                    f"the training reply of node {node} has no number under the metric {key!r}; "
                    f"its metrics are: {', '.join(metrics) or 'none'}"
                )
            return value

        size = number(self.weighted_by_key)
        loss = number(self.loss_key) if self._rule.needs_losses else 0.0
        arrays = {k: v for record in content.array_records.values() for k, v in record.items()}
        change = {}
        for name, before in self._model.items():
            if name not in arrays or (after := arrays[name].numpy()).shape != before.shape:
                raise InputError(f"node {node} sent no array {name!r} of shape {before.shape}")
            kind = np.result_type(before, np.float32)
            with np.errstate(invalid="ignore", over="ignore"):
                change[name] = np.where(after == before, 0, np.subtract(after, before, dtype=kind))
        finite = math.isfinite(size + loss) and all(np.isfinite(it).all() for it in change.values())
        return (size, loss, change) if finite and size > 0 else None

    def _step(self, read: list[Any], round: int) -> dict[str, NDArray[Any]] | None:
        replies, sizes, losses, changes = zip(*read, strict=True)
        nodes = np.array([reply.metadata.src_node_id for reply in replies], np.uint64)
        told = np.array(losses if self._rule.needs_losses else [])
        cohort = Cohort(nodes, np.array(sizes), told, round, self._lr)
        weights = self._rule.weights(cohort)
        kept = np.flatnonzero(weights)
        updates = np.stack([self._flat(changes[index]) for index in kept])
        update = self._rule.combine(updates, weights[kept], cohort.select(kept))
        if math.isnan(self._lr) and np.isnan(update).any():
            raise InputError(f"this rule needs the clients' rate as train_config[{self.lr_key!r}]")
        parameters = self._optimizer.step(self._flat(self._model), update)
        if parameters is None:
            return None
        model, first = {}, 0
        for name, before in self._model.items():
            if name in self._trainable:
                after = parameters[first : (first := first + before.size)].reshape(before.shape)
            else:
                after = before + sum(weights[index] * changes[index][name] for index in kept)
            model[name] = (after if before.dtype.kind == "f" else after.round()).astype(
                before.dtype
            )
        return model

    def _flat(self, arrays: dict[str, NDArray[Any]]) -> NDArray[Any]:
        return np.concatenate([arrays[name].ravel() for name in self._trainable])
