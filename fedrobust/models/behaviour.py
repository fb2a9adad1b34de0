"""Finds out, on copies, what a user's module changes and relies on while it runs.

The contract is the plain loop: each user trains a deep copy of the model, and the `state_dict`s are
averaged. A module that this would misrepresent is refused here, before round 1.
"""

import math
import random
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx

from fedrobust._util.errors import first_line
from fedrobust._util.fingerprints import fingerprint
from fedrobust._util.seeding import seeded_globals
from fedrobust.errors import InputError
from fedrobust.models.constants import Constant
from fedrobust.models.copying import copied_with, hooks_of, reachable, uses
from fedrobust.models.loss import Loss
from fedrobust.models.state import trainable

PASSES = 3
# With torch.fx's graph, which only mirrors its module.
_PYTORCH_ATTRIBUTES = frozenset([*vars(nn.Module()), "_graph"])
_MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


@dataclass(frozen=True)
class Behaviour:
    """What a module does beyond mapping inputs to outputs.

    Attributes:
        irregular: Why each user needs a copy of their own on the per-user loop, if they do.
        changing: The frozen parameters that training changes, which must travel like buffers.
        changes_buffers: Whether training changes those, or any buffer.
        is_replayable: Whether a recording of a step's kernels does all that the step does.
    """

    irregular: str = ""
    changing: tuple[str, ...] = ()
    changes_buffers: bool = False
    is_replayable: bool = True


def examine(module: nn.Module, loss: Loss, inputs: Tensor, targets: Tensor) -> Behaviour:
    """Run a few training and evaluation passes, or raise `InputError` with the cause."""
    with seeded_globals(0):
        findings = [_Trial(module, loss, inputs, targets).run()]
        # Much stays hidden at the start: behind a layer of zeros, or a bound not yet reached.
        moved, its_loss = copied_with(module, loss)
        perturb(moved, 1.0)
        with suppress(_PassError):  # such weights may be outside what the model can take
            findings.append(_Trial(moved, its_loss, inputs, targets).run())
    visible = _visible_irregularity(module, loss)
    reason = next(filter(None, [visible, *(it.irregular for it in findings)]), "")
    changing = dict.fromkeys(name for it in findings for name in it.changing)
    changes_buffers = any(it.changes_buffers for it in findings)
    is_replayable = not visible and all(it.is_replayable for it in findings)
    return Behaviour(reason, tuple(changing), changes_buffers, is_replayable)


@torch.no_grad()
def perturb(module: nn.Module, scale: float) -> None:
    """Add noise to the trainable parameters, the same in every call with this scale."""
    generator = torch.Generator().manual_seed(round(1000 * scale))
    for parameter in trainable(module).values():
        inputs = math.prod(parameter.shape[1:]) or 1
        noise = torch.randn(parameter.shape, generator=generator) * scale / math.sqrt(inputs)
        parameter.add_(noise.to(parameter.device))


def attributes(module: nn.Module) -> dict[str, object]:
    """Return something comparable for each attribute that is no parameter, buffer or layer."""
    return {
        f"{prefix}.{name}".removeprefix("."): _comparable(value)
        for prefix, part in module.named_modules()
        for name, value in vars(part).items()
        if name not in _PYTORCH_ATTRIBUTES and not isinstance(value, torch.ScriptMethod)
    }


def has_hooks(module: nn.Module) -> bool:
    return any(getattr(part, kind) for part in module.modules() for kind in _MODULE_HOOKS)


def same(first: Tensor, second: Tensor, tolerance: float = 0.0) -> bool:
    """Compare relative to the largest value. NaN equals NaN."""
    if first.shape != second.shape:
        return False
    if not (tolerance and first.numel()):
        return torch.equal(first, second) or torch.allclose(first, second, 0, 0, equal_nan=True)
    largest = float(first.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(first, second, 0, tolerance * largest + 1e-7, equal_nan=True)


class _PassError(InputError):
    """The model or the loss raised an exception."""


class _Snapshot(NamedTuple):
    parameters: dict[str, nn.Parameter]
    trainable: list[str]
    values: dict[str, Tensor]
    attributes: dict[str, object]

    @classmethod
    def of(cls, module: nn.Module) -> "_Snapshot":
        parameters = dict(module.named_parameters())
        tensors = parameters | dict(module.named_buffers())
        values = {
            name: tensor.detach() if isinstance(tensor, Constant) else tensor.detach().clone()
            for name, tensor in tensors.items()
        }
        return cls(parameters, list(trainable(module)), values, attributes(module))

    def changed_tensors(self, later: "_Snapshot") -> list[str]:
        return [name for name, it in self.values.items() if not same(it, later.values[name])]

    def changed_attributes(self, later: "_Snapshot") -> list[str]:
        names = self.attributes | later.attributes
        return [name for name in names if self.attributes.get(name) != later.attributes.get(name)]

    def require_same_tensors(self, later: "_Snapshot") -> None:
        for name in self.values | later.values:
            before, after = self.values.get(name), later.values.get(name)
            if before is None or after is None or before.shape != after.shape:
                raise InputError(
                    f"the model creates, removes or resizes {name} while it runs, so users' copies "
                    "cannot be averaged; create it in __init__, in its final shape"
                )
        for name, parameter in self.parameters.items():
            if later.parameters.get(name) is not parameter:
                raise InputError(
                    f"the model replaces its parameter {name} while it runs, which no optimiser "
                    "would follow; change it in place, under torch.no_grad()"
                )


class _Pass(NamedTuple):
    has_own_backward: bool
    unused: list[str]


class _Trial:
    def __init__(self, module: nn.Module, loss: Loss, inputs: Tensor, targets: Tensor) -> None:
        self._original, self._inputs, self._targets = (module, loss), inputs, targets
        self._module, self._loss = copied_with(module, loss)

    def run(self) -> Behaviour:
        module = self._module
        module.train()
        start, generators = _Snapshot.of(module), _other_generators()
        passes = [self._train() for _ in range(PASSES)]
        draws_elsewhere = _other_generators() != generators
        trained = _Snapshot.of(module)
        start.require_same_tensors(trained)
        if toggled := set(start.trainable) ^ set(trained.trainable):
            raise InputError(
                f"the model switches requires_grad of {min(toggled)} while it trains; "
                "set it once, and use detach() in forward"
            )
        changed = start.changed_tensors(trained)
        changed_attributes = start.changed_attributes(trained)
        unsaved = [name for name in changed if name not in module.state_dict()]
        self._require_no_hidden_state([*changed_attributes, *unsaved])
        module.eval()
        switched = trained._replace(attributes=attributes(module))
        evaluated = self._evaluated(trained)
        module.train()
        # An attribute may follow the mode, as long as it comes back.
        switched_back = trained._replace(attributes=attributes(module))

        parameters = [name for name in changed if name in start.parameters]
        in_evaluation = trained.changed_tensors(evaluated) + switched.changed_attributes(evaluated)
        in_evaluation += trained.changed_attributes(switched_back)
        reasons = [
            *(f"the model changes {name} as it trains" for name in parameters + changed_attributes),
            *(f"the model changes {name} in evaluation" for name in in_evaluation),
        ]
        if draws_elsewhere:
            reasons.append("the model draws from NumPy's or Python's generator")
        is_replayable = not reasons
        reasons += [f"{name} gets no gradient" for it in passes for name in it.unused]
        if any(it.has_own_backward for it in passes):
            reasons.append("the model has a backward pass of its own")
        frozen = tuple(name for name in parameters if name not in start.trainable)
        changes_buffers = any(name not in start.trainable for name in changed)
        return Behaviour(next(iter(reasons), ""), frozen, changes_buffers, is_replayable)

    def _train(self) -> _Pass:
        value = _training_loss(self._module, self._loss, self._inputs, self._targets)
        nodes = _graph_nodes(value)
        _require_own_parameters(nodes, self._module)
        with _passing("the backward pass fails"):
            value.backward()
        unused = [name for name, it in trainable(self._module).items() if it.grad is None]
        self._module.zero_grad()
        return _Pass(any(isinstance(it, FunctionCtx) for it in nodes), unused)

    def _require_no_hidden_state(self, suspects: list[str]) -> None:
        """A new copy with the trained `state_dict` must do just what the trained one does."""
        used = copied_with(self._module, self._loss)
        fresh = copied_with(*self._original)
        fresh[0].train()
        fresh[0].load_state_dict(self._module.state_dict())
        results = []
        for module, loss in (used, fresh):
            with seeded_globals(1):
                value = _training_loss(module, loss, self._inputs, self._targets).detach()
                module.eval()
                results.append((value, _outputs(module, self._inputs)))
        if all(same(first, second, 1e-5) for first, second in zip(*results, strict=True)):
            return
        if suspects:
            raise InputError(
                f"the model keeps state that its state_dict lacks ({', '.join(suspects[:5])}), and "
                "that would be lost between users and rounds; keep it in a persistent buffer, with "
                "register_buffer, and draw random numbers from PyTorch's own generator"
            )
        raise InputError(
            "the model or the loss depends on something outside the model that changes from call "
            "to call, such as a global counter or a generator; keep it in a buffer of the model"
        )

    def _evaluated(self, trained: _Snapshot) -> _Snapshot:
        """A score must depend on the model and the example alone, or nobody could reproduce it."""
        module, inputs = self._module, self._inputs
        outputs = [_outputs(module, inputs) for _ in range(PASSES + 1)]
        evaluated = _Snapshot.of(module)
        trained.require_same_tensors(evaluated)
        if not all(same(outputs[0], later, 1e-5) for later in outputs[1:]):
            changed = trained.changed_tensors(evaluated) + trained.changed_attributes(evaluated)
            cause = f"changes {changed[0]}" if changed else "draws random numbers"
            raise InputError(
                f"the model {cause} in evaluation mode, so its scores could not be reproduced; "
                "do that only if self.training, as in F.dropout(x, p, self.training)"
            )
        # Each example beside itself, since `squeeze()` would spoil a batch of one.
        apart = [_outputs(module, inputs[[row, row]])[1] for row in range(len(inputs))]
        if not same(outputs[0], torch.stack(apart), 2e-3):
            raise InputError(
                "in evaluation mode, the model's output for an example depends on the rest of its "
                "batch, so its scores could not be reproduced. Look for BatchNorm without running "
                "statistics (use GroupNorm), a missing batch_first=True, an operation on dim 0, or "
                "padding that is trimmed to the longest example but not masked"
            )
        return evaluated


def _graph_nodes(value: Tensor) -> list[Any]:
    return list(reachable(value.grad_fn, lambda node: [it for it, _ in node.next_functions]))


def _require_own_parameters(nodes: list[Any], module: nn.Module) -> None:
    own = {id(parameter) for parameter in module.parameters()}
    for leaf in (getattr(node, "variable", None) for node in nodes):
        if isinstance(leaf, nn.Parameter) and id(leaf) not in own:
            raise InputError(
                f"the model or the loss uses a parameter of shape {tuple(leaf.shape)} that is "
                "not among model.parameters(), so it would never train; make it part of the "
                "model (layers in a list need nn.ModuleList), or set requires_grad=False"
            )


def _training_loss(module: nn.Module, loss: Loss, inputs: Tensor, targets: Tensor) -> Tensor:
    with _passing("the model fails in training mode"):
        outputs = module(inputs.clone())
    if loss.is_default and not torch.is_tensor(outputs):
        raise InputError(
            f"in training mode the model returns a {type(outputs).__name__}; return one tensor, "
            "or pass a loss that takes both that and the tensor of evaluation mode"
        )
    with _passing("the loss does not fit the model's outputs in training mode"):
        return loss.of_batch(outputs, targets, inputs)


@torch.no_grad()
def _outputs(module: nn.Module, inputs: Tensor) -> Tensor:
    with _passing("the model fails in evaluation mode"):
        return module(inputs.clone()).clone()


@contextmanager
def _passing(problem: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise _PassError(f"{problem}: {type(error).__name__}: {first_line(error)}") from error


def _visible_irregularity(module: nn.Module, loss: Loss) -> str:
    if has_hooks(module):
        return "the model has hooks"
    if any(hooks_of(parameter) for parameter in module.parameters()):
        return "the model has hooks on its gradients"
    return "the loss reads the model" if uses(loss, module) else ""


def _other_generators() -> tuple[object, ...]:
    numpy: Any = np.random.get_state()  # noqa: NPY002
    return random.getstate(), numpy[1].tobytes(), numpy[2]


def _comparable(value: object) -> object:
    if isinstance(value, nn.Parameter | nn.Module) or callable(value):
        return id(value)
    if isinstance(value, list | tuple):
        return [_comparable(item) for item in value]
    return value if isinstance(value, int | str | None) else fingerprint(value)
