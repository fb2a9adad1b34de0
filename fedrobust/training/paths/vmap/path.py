"""The general batched path: any model that `torch.vmap` can run with a weight set per user."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import nn
from torch.func import functional_call
from torch.nn.attention import SDPBackend, sdpa_kernel

from fedrobust.models.behaviour import perturb
from fedrobust.models.state import flatten, trainable, unflatten
from fedrobust.training.paths.base import BatchNorm, UnsupportedError, Workload, own_generator
from fedrobust.training.paths.batched import (
    GPU_BYTES_PER_GROUP,
    BatchedPath,
    Step,
    Workspace,
    group_size,
)
from fedrobust.training.paths.cuda_graphs import GraphedStep
from fedrobust.training.paths.vmap.ops import Batchable

CPU_BYTES_PER_GROUP = 16 << 20
# Past these the loop is as fast on a CPU, with its fused attention, LSTM and convolutions.
MIN_USERS_ON_CPU = 4
MAX_ACTIVATION_BYTES_ON_CPU = 512 << 10


class VmappedPath(BatchedPath):
    name = "batched PyTorch"

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        if any(isinstance(part, nn.EmbeddingBag) for part in self.module.modules()):
            raise UnsupportedError("the model has an EmbeddingBag")
        if any(isinstance(part, BatchNorm) for part in self.module.modules()):
            raise UnsupportedError("padding would enter BatchNorm's statistics")
        self._strength = torch.ones((), device=self.device)
        self._tables: dict[object, torch.Tensor] = {}
        self._require_independent_examples(workload.batch_size)
        self._template = trainable(self.module)
        # Ties are resolved here: functional_call's own way breaks a submodule that is used twice.
        indices = {id(parameter): index for index, parameter in enumerate(self._template.values())}
        self._places = {
            name: indices[id(parameter)]
            for prefix, part in self.module.named_modules()
            for name, parameter in part.named_parameters(
                prefix, recurse=False, remove_duplicate=False
            )
            if parameter.requires_grad
        }
        size = sum(parameter.numel() for parameter in self._template.values())
        on_gpu = self.device.type == "cuda"
        activations = self.activation_bytes()
        budget = GPU_BYTES_PER_GROUP if on_gpu else CPU_BYTES_PER_GROUP
        capacity = group_size(budget, 2 * (4 * size + activations), workload.largest_cohort)
        suits_cpu = activations <= MAX_ACTIVATION_BYTES_ON_CPU and capacity >= MIN_USERS_ON_CPU
        if not (on_gpu or suits_cpu):
            raise UnsupportedError("the steps are too large, or the users too few, for that to pay")
        self._keys = torch.zeros(capacity, dtype=torch.int32, device=self.device)
        self._parameters = torch.zeros(capacity, size, device=self.device)
        step: Step = self._step
        if on_gpu:
            step = GraphedStep(step, capacity, workload.batch_size, self.device)
        self.workspaces = [
            Workspace(self._parameters, step, self._keys if self._needs_stand_ins else None)
        ]

    def pack(self, flat: torch.Tensor) -> torch.Tensor:
        return flatten(map(_stored, unflatten(flat, self._template.values())), torch.float32)

    def unpack(self, row: torch.Tensor) -> torch.Tensor:
        views = self._views(row.view(-1, row.shape[-1]))
        return torch.cat([view.reshape(*row.shape[:-1], -1) for view in views], dim=-1)

    @contextmanager
    def without_dropout(self) -> Iterator[None]:
        self._strength.zero_()  # in a tensor, so that CUDA graphs see it too
        yield
        self._strength.fill_(1)

    def _views(self, rows: torch.Tensor) -> list[torch.Tensor]:
        stored = unflatten(rows, map(_stored, self._template.values()))
        return [view.mT if view.ndim == 3 else view for view in stored]

    def _step(self, rows: torch.Tensor, rates: torch.Tensor) -> None:
        views = self._views(self._parameters[: len(rows)])
        self.module.train()
        leaves = [view.detach().requires_grad_() for view in views]
        inputs, keys = self.examples.inputs(rows), self._keys[: len(rows)]
        with self.autocast(), sdpa_kernel(SDPBackend.MATH):  # vmap has no fused attention
            outputs = torch.vmap(self._forward)(leaves, inputs, keys)
        targets = self.examples.targets(rows.flatten())
        losses = self.loss.each(outputs.flatten(0, 1).float(), targets)
        gradients = torch.autograd.grad(losses, leaves, rates.flatten(), materialize_grads=True)
        torch._foreach_sub_(views, gradients)

    def _forward(
        self, parameters: list[torch.Tensor], inputs: torch.Tensor, key: torch.Tensor
    ) -> torch.Tensor:
        named = {name: parameters[index] for name, index in self._places.items()}
        with (
            Batchable(key, self._strength, self._tables) if self._needs_stand_ins else nullcontext()
        ):
            return functional_call(self.module, named, inputs, tie_weights=False)

    @torch.no_grad()
    def _require_independent_examples(self, batch_size: int) -> None:
        """Refuse whatever would let padding, or a neighbour in the group, affect a user."""
        rows = self.examples.sample(max(batch_size, 2))
        inputs, buffers = self.examples.inputs(rows), flatten(self.module.buffers(), torch.float64)
        perturb(self.module, 1.0)  # a layer of zeros would hide everything before it
        self.module.train()
        stand_ins = Batchable(self._strength.int(), self._strength, {})
        with own_generator(self.device) as generator, stand_ins:
            before = generator.get_state()
            self.module(inputs)
            if not torch.equal(before, generator.get_state()):
                raise UnsupportedError("the model draws random numbers other than plain dropout's")
        self._needs_stand_ins = stand_ins.replaced > 0
        if not torch.equal(buffers, flatten(self.module.buffers(), torch.float64)):
            raise UnsupportedError("the model changes its buffers")
        other = inputs.flip(0) if self.examples.are_tokens else 1 - 3 * inputs
        with super().without_dropout():
            outputs = self.module(inputs)
            beside_others = self.module(torch.cat([inputs[:1], other[:1].expand_as(inputs[1:])]))
        if not torch.allclose(outputs[0], beside_others[0], atol=1e-6):
            raise UnsupportedError("examples in a batch affect each other, and so would padding")
        if not self.loss.is_default:
            rows = torch.cat([rows, self.examples.one_of_each_class()])
            outputs = self.module.eval()(self.examples.inputs(rows))
            if not self.loss.is_a_mean(outputs, self.examples.targets(rows)):
                raise UnsupportedError("the loss is not a plain mean over examples")


def _stored(parameter: torch.Tensor) -> torch.Tensor:
    """Keep matrices transposed, which is how a linear layer's gradient arrives."""
    return parameter.T if parameter.ndim == 2 else parameter
