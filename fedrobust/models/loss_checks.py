"""Refuses a user's loss that does not suit the model's outputs, judging by what it computes."""

import math
from contextlib import suppress

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedrobust._util.errors import first_line, wrap_user_errors
from fedrobust.data.labels import MULTILABEL, REGRESSION
from fedrobust.errors import InputError
from fedrobust.models.heads import LOGITS, NON_NEGATIVE, PROBABILITIES
from fedrobust.models.loss import Loss

MAX_CLASSES_PROBED = 256


def require_loss_runs(loss: Loss, outputs: Tensor, targets: Tensor) -> None:
    if targets.ndim == 1 and outputs.shape[1:] == outputs.shape[:1]:  # they would broadcast
        outputs, targets = outputs[1:], targets[1:]
    try:
        value = loss.unreduced(outputs.detach().requires_grad_(), targets)
        if value.numel() not in (1, len(outputs), targets.numel()):
            raise ValueError(
                f"it returns shape {tuple(value.shape)}, not one number or one per example. "
                "A single output's targets have that output's shape"
            )
        if not value.requires_grad:
            raise ValueError("it has no gradient")
    except Exception as error:
        raise InputError(
            f"the loss does not fit outputs of shape {tuple(outputs.shape)}: {first_line(error)}"
        ) from error


def require_own_task_runs(loss: Loss, outputs: Tensor, targets: Tensor, inputs: Tensor) -> None:
    assert loss.task
    name = type(loss.task).__name__
    with wrap_user_errors(f"{name}.predictions"):
        shape = loss.task.predictions(outputs).shape
    if shape != targets.shape:
        raise InputError(
            f"{name}.predictions has shape {tuple(shape)}, and the targets {tuple(targets.shape)}"
        )
    if not loss.is_default:
        return
    with wrap_user_errors(f"{name}.loss"):
        sums, counts = loss.sums(outputs.detach().requires_grad_(), targets, inputs)
    if not (sums.shape == counts.shape == outputs.shape[:1] and sums.requires_grad):
        raise InputError(f"{name}.loss must return each example's sum, with a gradient, and count")


def ignored_labels(loss: Loss, width: int, labels: list[int]) -> tuple[int, ...]:
    """Return the labels whose examples the loss leaves out, as `ignore_index` does."""
    if loss.is_default or width == 1:
        return ()
    ignored = []
    # Such a marker is the lowest or the highest label, if there are too many to try them all.
    for label in dict.fromkeys(labels[:MAX_CLASSES_PROBED] + labels[-2:]):
        outputs = torch.full((3, width), 1 / width, requires_grad=True)
        with suppress(Exception):
            value = loss.of_batch(outputs, torch.tensor([label, 0, 1]))
            (gradient,) = torch.autograd.grad(value, outputs)
            if gradient[1:].any() and not gradient[0].any():
                ignored.append(label)
    return tuple(ignored)


def require_class_loss_fits(loss: Loss, head: str, shape: torch.Size, label: int) -> None:
    """`shape` is that of one example's outputs, and `label` is one that the loss counts."""
    if shape.numel() == 1:
        require_binary_loss_fits(loss, head, shape)
        return
    right = functional.one_hot(torch.tensor(label), shape.numel()).float()

    def at(outputs: Tensor) -> float:
        return _value(loss, outputs, torch.tensor(label))

    if head == PROBABILITIES:
        sure = 0.01 + 0.98 * right
        if isinstance(loss.function, nn.NLLLoss) or loss.function is functional.nll_loss:
            raise InputError("NLLLoss takes log-probabilities: end the model with log_softmax")
        if _is_close(at(sure + 3), at(sure)) and at(5 * right) < at(sure):
            raise _mismatch(PROBABILITIES, LOGITS)
    elif head in (LOGITS, NON_NEGATIVE):
        sure = 4 * right + (2.5 if head == NON_NEGATIVE else -3)
        if not (math.isfinite(at(sure)) and math.isfinite(at(sure - 2))):
            raise _mismatch(head, PROBABILITIES)
        if at(sure + 1000) < min(at(sure), 0) - 1:
            raise _mismatch(head, "log-probabilities")
    else:
        sure = (4 * right).log_softmax(0)
        if not math.isfinite(at(sure)):
            raise _mismatch(head, PROBABILITIES)
    if at(sure) >= at(sure.roll(-1)):
        raise InputError(
            "the class with the highest output is the prediction, but the loss does not favour a "
            f"high output for the right class ({label}); have the model return a score for each "
            "class, such as a negative distance, rather than distances or ordinal thresholds"
        )


def require_binary_loss_fits(loss: Loss, head: str, shape: torch.Size) -> None:
    """For a single output, or one for each label."""

    def at(output: float, label: int) -> float:
        return _value(loss, torch.full(shape, output), torch.tensor(label))

    if head == LOGITS and not (math.isfinite(at(-2.0, 1)) and math.isfinite(at(2.0, 0))):
        raise _mismatch(LOGITS, PROBABILITIES)
    low, high = loss.threshold - 0.3, loss.threshold + 0.3
    if not (at(low, 0) < at(high, 0) and at(high, 1) < at(low, 1)):
        raise InputError(
            "the loss does not tell class 0 from class 1 by the model's one output; "
            "use BCEWithLogitsLoss, or give the model an output for each class"
        )
    if head == PROBABILITIES and loss.threshold == 0:
        raise _mismatch(PROBABILITIES, LOGITS)


def ignores_origin(loss: Loss, shape: torch.Size) -> bool:
    """Whether a regression's loss depends on differences alone, so that targets can be centred."""
    values = [
        _value(loss, torch.full(shape, origin + 0.5), torch.tensor(origin))
        for origin in (-1.0, 0.0, 2.0)
    ]
    return all(_is_close(value, values[0]) for value in values)


def require_regression_loss_fits(loss: Loss, shape: torch.Size, target: float, step: float) -> None:
    """The output is reported as the prediction, so the loss must be least near the target."""

    def at(output: float) -> float:
        return _value(loss, torch.full(shape, output), torch.tensor(target))

    if at(target - step) < at(target) or at(target + step) < at(target):
        raise InputError(
            f"for a target of {target:g} the loss is not least at an output of {target:g}, so the "
            "outputs would not be predictions. If it takes a logarithm or a logit, end the model "
            "with exp or sigmoid and use the plain form, such as PoissonNLLLoss(log_input=False)"
        )


@torch.no_grad()
def _value(loss: Loss, outputs: Tensor, target: Tensor) -> float:
    """Return the loss of a batch of equal examples, or NaN if it does not take them."""
    has_several_targets = loss.kind in (MULTILABEL, REGRESSION) and outputs.numel() > 1
    target = target.expand(outputs.shape) if has_several_targets else target
    try:
        return float(loss.of_batch(torch.stack([outputs] * 2), torch.stack([target] * 2)))
    except Exception:
        return math.nan


def _is_close(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=1e-4, abs_tol=1e-6)


def _mismatch(given: str, wanted: str) -> InputError:
    return InputError(
        f"the model gives {given}, but the loss takes {wanted}; change the model's last "
        "activation, or leave the loss out to get one that fits"
    )
