"""The general batched path: any model that `torch.vmap` can run with a weight set per user."""

import torch
from torch.func import functional_call
from torch.nn import functional

from fedrobust.models.state import flatten, trainable, unflatten
from fedrobust.training.batched import GPU_BYTES_PER_GROUP, BatchedPath, Step, Workspace, group_size
from fedrobust.training.graphs import GraphedStep
from fedrobust.training.path import BatchNorm, UnsupportedError, Workload

CPU_BYTES_PER_GROUP = 16 << 20


class VmappedPath(BatchedPath):
    name = "batched PyTorch"

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        if any(isinstance(part, BatchNorm) for part in self.module.modules()):
            raise UnsupportedError("padding would enter BatchNorm's statistics")
        if list(self.module.buffers()):
            raise UnsupportedError("the model has buffers")
        if self._examples_interact():
            raise UnsupportedError("examples in a batch affect each other, and so would padding")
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
        capacity = group_size(
            GPU_BYTES_PER_GROUP if on_gpu else CPU_BYTES_PER_GROUP,
            2 * (4 * size + self._activation_bytes(workload.batch_size)),
            workload.largest_cohort,
        )
        self._parameters = torch.zeros(capacity, size, device=self.device)
        step: Step = self._step
        if on_gpu:
            step = GraphedStep(step, capacity, workload.batch_size, self.device)
        self.workspaces = [Workspace(self._parameters, step)]

    def pack(self, flat: torch.Tensor) -> torch.Tensor:
        return flatten(map(_stored, unflatten(flat, self._template.values())), torch.float32)

    def unpack(self, row: torch.Tensor) -> torch.Tensor:
        return flatten(self._views(row[None]), torch.float32)

    def _views(self, rows: torch.Tensor) -> list[torch.Tensor]:
        stored = unflatten(rows, map(_stored, self._template.values()))
        return [view.mT if view.ndim == 3 else view for view in stored]

    def _step(self, rows: torch.Tensor, rates: torch.Tensor) -> None:
        views = self._views(self._parameters[: len(rows)])
        self.module.train()
        leaves = [view.detach().requires_grad_() for view in views]
        with self.autocast():
            # vmap refuses random operations, which sends models with dropout to the loop.
            logits = torch.vmap(self._forward)(leaves, self.examples.inputs(rows))
        labels = self.examples.labels[rows.flatten()]
        losses = functional.cross_entropy(logits.flatten(0, 1).float(), labels, reduction="none")
        gradients = torch.autograd.grad(losses, leaves, rates.flatten(), materialize_grads=True)
        torch._foreach_sub_(views, gradients)

    def _forward(self, parameters: list[torch.Tensor], inputs: torch.Tensor) -> torch.Tensor:
        named = {name: parameters[index] for name, index in self._places.items()}
        return functional_call(self.module, named, inputs, tie_weights=False)

    @torch.no_grad()
    def _examples_interact(self) -> bool:
        example = self.examples.inputs(torch.zeros(1, dtype=torch.int64, device=self.device))
        self.module.eval()
        first, second = (
            self.module(torch.cat([example, neighbour]))[0]
            for neighbour in (example, 1 - 3 * example)
        )
        return not torch.allclose(first, second, atol=1e-6)

    def _activation_bytes(self, batch_size: int) -> int:
        """Measure what autograd keeps of one user's batch."""
        saved = {}

        def record(tensor: torch.Tensor) -> torch.Tensor:
            saved[tensor.data_ptr()] = tensor.nbytes
            return tensor.detach()

        self.module.eval()
        with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
            self.module(torch.zeros(batch_size, *self.examples.shape, device=self.device))
        return sum(saved.values())


def _stored(parameter: torch.Tensor) -> torch.Tensor:
    """Keep matrices transposed, which is how a linear layer's gradient arrives."""
    return parameter.T if parameter.ndim == 2 else parameter
