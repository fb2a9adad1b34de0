"""What every training path is given, and what it must provide."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from fedrobust._util.arrays import ModelState
from fedrobust.models.behaviour import Behaviour
from fedrobust.models.copying import copied_with
from fedrobust.models.loss import Loss, with_batch_axis
from fedrobust.models.state import write_state
from fedrobust.objectives.base import Objective
from fedrobust.training.examples import Examples
from fedrobust.training.paths.no_dropout import NoDropout
from fedrobust.training.requests import CohortUpdate, Weights
from fedrobust.training.schedule import Schedule

BatchNorm = nn.modules.batchnorm._BatchNorm
RESIDENT_DEVICES = {"cuda"}
# The most for one pass in evaluation.
EXAMPLES_PER_PASS = {"cpu": 128, "cuda": 4096}
BYTES_PER_TENSOR = {"cpu": 16 << 20, "cuda": 512 << 20}


class UnsupportedError(Exception):
    """This path cannot train this model here. The message says why."""


@dataclass(frozen=True)
class Workload:
    """What stays fixed while a path lives, so that it can allocate and compile once.

    `user_steps` is about how many local steps the whole run takes, over all users and rounds.
    If it `is_personal`, schedules may give users starts and corrections of their own.
    """

    module: nn.Module
    examples: Examples
    batch_size: int
    largest_cohort: int
    precision: str
    loss: Loss = field(default_factory=Loss)
    objective: Objective | None = None
    behaviour: Behaviour | None = None
    format_1: bool = False
    optimizer: str = "sgd"
    user_steps: int = 0
    is_personal: bool = False


class _LargestTensor(TorchFunctionMode):
    bytes = 1

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if torch.is_tensor(result) and not isinstance(result._base, nn.Parameter):
            self.bytes = max(self.bytes, result.numel() * result.element_size())
        return result


class TrainingPath(ABC):
    name: str

    def __init__(self, workload: Workload) -> None:
        self.examples, self.device = workload.examples, workload.examples.device
        self.batch_size = workload.batch_size
        self.precision = "bf16" if workload.precision == "bf16" else "float32"
        self._workload = workload
        self._copy_model()

    def _copy_model(self) -> None:
        """Work on a copy, so that a path that fails halfway leaves the model whole for the next."""
        self.module, loss = copied_with(self._workload.module, self._workload.loss)
        self.module.to(self.device)
        if loss is not self._workload.loss and isinstance(loss.function, nn.Module):
            loss.function.to(self.device)  # in place, since it holds the module
        self.loss = loss.to(self.device)
        for part in self.module.modules():
            if isinstance(part, nn.Embedding | nn.EmbeddingBag):
                part.sparse = False  # the same step, and every local option can take it

    @abstractmethod
    def train(self, state: ModelState, schedule: Schedule, weights: Weights) -> CohortUpdate:
        """Run each user's steps from `state`, and add up the changes if there are weights."""

    def logits(self, state: ModelState, rows: torch.Tensor) -> Iterator[torch.Tensor]:
        """Yield the model's outputs for consecutive runs of rows, each valid until the next."""
        write_state(self.module, state)
        self.module.eval()
        for chunk in rows.split(self._examples_per_pass):
            # A caller's own autocast must not reach the scores.
            with (
                torch.no_grad(),
                torch.autocast(self.device.type, enabled=False),
                self.arithmetic(),
            ):
                logits = self.module(self.examples.inputs(chunk))
            yield with_batch_axis(logits, len(chunk)).float()

    @cached_property
    def _examples_per_pass(self) -> int:
        """A vocabulary of logits for each token, or a large image, leaves room for few."""
        inputs = self.examples.inputs(self.examples.sample(2))
        with torch.no_grad(), _LargestTensor() as largest:
            self.module(inputs)
        fitting = 2 * BYTES_PER_TENSOR[self.device.type] // largest.bytes
        return min(max(fitting, 2), EXAMPLES_PER_PASS[self.device.type])

    def activation_bytes(self) -> int:
        """Measure what autograd keeps of one user's batch."""
        saved = {}

        def record(tensor: torch.Tensor) -> torch.Tensor:
            saved[tensor.data_ptr()] = tensor.nbytes
            return tensor.detach()

        self.module.eval()
        with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
            self.module(self.examples.inputs(self.examples.sample(self.batch_size)))
        weights = {parameter.data_ptr() for parameter in self.module.parameters()}
        return sum(size for address, size in saved.items() if address not in weights)

    def handed_over(self, values: torch.Tensor) -> Any:
        """Leave a result on the GPU, for the server's step. On a CPU, NumPy has less overhead."""
        return values if self.device.type in RESIDENT_DEVICES else values.numpy()

    def reference(self) -> Workload:
        """Return what the loop that this path is checked against must be given."""
        return replace(self._workload, precision="float32")

    def without_dropout(self) -> AbstractContextManager[object]:
        """Paths draw their masks differently, so they can only be compared without."""
        return NoDropout()

    def arithmetic(self) -> AbstractContextManager[object]:
        """Return the context in which the module's forward pass runs."""
        if self.precision != "bf16":
            return nullcontext()
        return torch.autocast(self.device.type, torch.bfloat16, cache_enabled=False)


@contextmanager
def own_generator(device: torch.device) -> Iterator[torch.Generator]:
    """Lend the generator that dropout draws from, and put its state back afterwards."""
    gpus = [device.index] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        yield torch.cuda.default_generators[gpus[0]] if gpus else torch.default_generator
