"""Runs a chain of blocks on the Triton kernels, with as many users at once as the card holds."""

import math
from collections.abc import Iterator

import torch

from fedrobust._util.arrays import ModelState
from fedrobust.training.paths.base import UnsupportedError, Workload
from fedrobust.training.paths.batched import Workspace, group_size
from fedrobust.training.paths.cuda_graphs import GraphedStep, card_memory, require_bf16_tensor_cores
from fedrobust.training.paths.fused.gpu.launches import Network
from fedrobust.training.paths.fused.path import ALIGNMENT, FusedPath

HALF = torch.bfloat16
MAX_CLASSES = 16_384
# Local momentum triples a group's parameters, and several runs may share the card.
GROUPS_PER_CARD = 16
BYTES_PER_EVALUATION = 256 << 20
MAX_EXAMPLES_PER_EVALUATION = 32_768


class TritonPath(FusedPath):
    name = "fused GPU kernels"

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload, conv_multiple=ALIGNMENT)
        require_bf16_tensor_cores(self.device)
        self.precision = "float32" if workload.precision == "float32" else "bf16"
        dtype = torch.float32 if self.precision == "float32" else HALF
        numbers = sum(
            placed.block.input_size + placed.block.output_size * (1 + placed.block.pool**2)
            for placed in self.chain
        )
        if workload.batch_size * numbers >= 2**31 or self.classes > MAX_CLASSES:
            raise UnsupportedError("the batch or the number of classes is too large for them")

        per_user = 6 * self.row_size + dtype.itemsize * workload.batch_size * numbers
        memory = card_memory(self.device)
        capacity = group_size(memory // GROUPS_PER_CARD, per_user, workload.largest_cohort)
        self._weights = torch.zeros(capacity, self.row_size, device=self.device)
        self._operands = self._weights.to(dtype)
        self._training = Network(
            self.chain, self._weights, self._operands, self.dropout_is_on, workload.batch_size, True
        )
        self.step_launches = self._training.forward + self._training.backward(
            self.examples.labels, self.classes
        )
        step = GraphedStep(self._step, capacity, workload.batch_size, self.device)
        keys = self._training.keys if self.has_dropout else None
        self.workspaces = [Workspace(self._weights, step, keys)]

        # Evaluation is one user with a large batch, who borrows the first row of parameters.
        per_example = dtype.itemsize * sum(placed.block.input_size for placed in self.chain)
        self._chunk = max(1, min(BYTES_PER_EVALUATION // per_example, MAX_EXAMPLES_PER_EVALUATION))
        self.evaluation = Network(
            self.chain,
            self._weights[:1],
            self._operands[:1],
            self.dropout_is_on,
            self._chunk,
            False,
        )
        self.evaluation.rates.fill_(1)

    def overwrite(self, parameters: torch.Tensor, values: torch.Tensor) -> None:
        super().overwrite(parameters, values)
        self._operands[: len(parameters)] = values

    def last_layer(self, state: ModelState, rows: torch.Tensor) -> Iterator[torch.Tensor]:
        self.overwrite(self._weights[:1], self.pack(self._on_device(state.parameters)))
        for chunk in rows.split(self._chunk):
            self._gather_for_evaluation(chunk)
            for launch in self.evaluation.forward:
                launch.run(1, first_tiles=math.ceil(launch.tiles[0] * len(chunk) / self._chunk))
            yield self.evaluation.activations[-1][0, : len(chunk), : self.classes]

    def _step(self, rows: torch.Tensor, rates: torch.Tensor) -> None:
        for launch in (self._training.gather(self.examples, rows, rates), *self.step_launches):
            launch.run(len(rows))

    def _gather_for_evaluation(self, rows: torch.Tensor) -> None:
        first = self.chain[0].block
        target = self.evaluation.activations[0][0, : len(rows)]
        if first.is_linear:
            target = target.unflatten(1, self.examples.shape)
        else:
            target = target.unflatten(1, (first.height, first.width, first.channels)).movedim(3, 1)
        self.examples.inputs(rows, out=target)
