"""The built-in metrics by name, and the metrics of a run from what was asked for."""

import copy
import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedrobust._util.specs import Spec, parse_spec
from fedrobust.data.labels import CLASSIFICATION, MULTILABEL, REGRESSION, SEQUENCE
from fedrobust.errors import InputError
from fedrobust.metrics.base import Metric
from fedrobust.metrics.classwise import F1, Auc, BalancedError
from fedrobust.metrics.functions import FunctionMetric, ScikitMetric, attribute, from_function
from fedrobust.metrics.means import Accuracy, Error, Perplexity, Rmse, TopK
from fedrobust.metrics.trial import possible_shapes, try_metric

MetricLike = str | Metric | Callable[..., Any]
METRICS: dict[str, Callable[..., Metric]] = {
    "error": Error,
    "accuracy": Accuracy,
    "balanced_error": BalancedError,
    "auc": Auc,
    "f1": F1,
    "top_k": TopK,
    "perplexity": Perplexity,
    "rmse": Rmse,
}
OTHER_COLUMNS = "strategy", "seed", "user", "split", "examples", "loss", "group"
FEW_CLASSES = 20
_NAME = re.compile(r"\w[\w.@-]{0,63}")


def resolve_metrics(
    given: Iterable[MetricLike] | MetricLike | None,
    task_kind: str,
    outputs: int,
    labels: NDArray[Any] | None = None,
    shape: tuple[int, ...] | None = None,
) -> list[Metric]:
    """Return checked metrics, of which the first leads and one is `error`.

    `outputs` is the number of classes, labels or amounts. `labels` decide the defaults. Give a
    classifier's `shape` of one example's output, and users' metrics must work on just that.
    """
    if given is None:
        given = _defaults(task_kind, labels)
    elif isinstance(given, str) or not isinstance(given, Iterable):
        given = [given]
    shapes = possible_shapes(task_kind, outputs)
    if shape is not None and task_kind == CLASSIFICATION:
        shapes = [shape]
    metrics: list[Metric] = []
    for place, item in enumerate(given, start=1):
        metric = _build(item, task_kind, f"metric_{place}")
        _check_name(metric, [other.name for other in metrics])
        if task_kind not in metric.tasks:
            suited = ", ".join(name for name in METRICS if task_kind in built_in(name).tasks)
            raise InputError(
                f"metric {metric.name} does not suit a {task_kind} task; choose from {suited}"
            )
        if type(metric) not in METRICS.values():
            _try(metric, task_kind, shapes, leads=place == 1)
        metrics.append(metric)
    if all(metric.name != Error.name for metric in metrics):
        metrics.append(_build(Error, task_kind, Error.name))
    return metrics


def built_in(text: str) -> Metric:
    """Build a built-in metric. It never loads a file, so the text may come from anywhere."""
    return _parse(text, files=False).build()


def built_in_text(metric: Metric) -> str | None:
    """Return what `built_in` rebuilds this from, or None for a user's own."""
    if type(metric) not in METRICS.values():
        return None
    text = f"top_k:k={metric.k}" if isinstance(metric, TopK) else type(metric).name
    return text if built_in(text).name == metric.name else None


def _parse(text: str, files: bool) -> Spec:
    if top := re.fullmatch(r"top[-_]?(\d{1,9})", text.strip(), re.IGNORECASE):
        text = f"top_k:k={int(top[1])}"
    return parse_spec("metric", text, METRICS, files=files)


def _build(item: object, task_kind: str, spare_name: str) -> Metric:
    if isinstance(item, str):
        spec = _parse(item, files=True)
        spare_name = item.rpartition(".py:")[2].partition(":")[0]
        if isinstance(spec.factory, type):
            item = spec.build()
        else:
            item = partial(spec.factory, **spec.values) if spec.values else spec.factory
    elif isinstance(item, type):
        item = Spec(item, {}, f"metric {item.__name__}").build()
    if type(item) is Error:
        item = copy.copy(item)
        item.is_share = task_kind != REGRESSION
    if isinstance(item, Metric):
        return item
    if not callable(item):
        raise InputError(
            f"a metric must be a name such as 'auc', a function or a fedrobust.Metric; got {item!r}"
        )
    return from_function(item, spare_name, task_kind)


def _check_name(metric: Metric, taken: list[str]) -> None:
    name = getattr(metric, "name", None)
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise InputError(
            f"a metric's `name` must be up to 64 letters, digits and underscores; got {name!r}"
        )
    if name in taken:
        raise InputError(f"two metrics are named {name}; drop one, or set its `name` attribute")
    if name in OTHER_COLUMNS or (name == Error.name and type(metric) is not Error):
        raise InputError(
            f"a metric cannot be named {name}, which is a column of users.csv already; "
            "rename it, or set its `name` attribute"
        )


def _try(metric: Metric, task_kind: str, shapes: list[tuple[int, ...]], leads: bool) -> None:
    """Fail before training if the user's metric does, and settle which way is better."""
    found = try_metric(metric, task_kind, shapes)
    if isinstance(metric, ScikitMetric):
        metric.is_tried = True
    if isinstance(metric, FunctionMetric):
        stated = attribute(metric.function, "higher_is_better")
        if stated is not None:
            metric.higher_is_better = stated
        elif found is not None or not leads:
            metric.higher_is_better = bool(found)
    if not isinstance(getattr(metric, "higher_is_better", None), bool | np.bool_):
        raise InputError(
            f"cannot tell whether a higher {metric.name} is better; "
            "set its `higher_is_better` attribute to True or False"
        )


def _defaults(task_kind: str, labels: NDArray[Any] | None) -> list[str]:
    if task_kind == SEQUENCE:
        return [Error.name, Perplexity.name]
    if labels is not None and _is_imbalanced(task_kind, labels):
        return [Error.name, BalancedError.name, Auc.name]
    return [Error.name]


def _is_imbalanced(task_kind: str, labels: NDArray[Any]) -> bool:
    if task_kind == MULTILABEL:
        positives = labels.sum(axis=0)
        return bool((3 * np.minimum(positives, len(labels) - positives) < len(labels)).any())
    if task_kind != CLASSIFICATION:
        return False
    counts = np.bincount(labels[labels >= 0])
    counts = counts[counts > 0]
    if not len(counts) or counts.max() < 2 * counts.min():
        return False
    # Among many classes some are always rare, and the error misleads only if one dominates.
    return bool(len(counts) <= FEW_CLASSES or 2 * counts.max() >= counts.sum())
