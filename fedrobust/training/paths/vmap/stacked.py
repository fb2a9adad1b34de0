"""What the paths that are built on `StackedModel` share, and the models that they must refuse."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from fedrobust.models.behaviour import perturb
from fedrobust.models.state import buffers, flatten, trainable
from fedrobust.training.paths.base import UnsupportedError, Workload, own_generator
from fedrobust.training.paths.batched import BatchedPath
from fedrobust.training.paths.vmap.model import Batches, StackedModel
from fedrobust.training.paths.vmap.ops import StandIns


class StackedPath(BatchedPath):
    def __init__(self, workload: Workload, stand_ins: StandIns, filters_last: bool) -> None:
        super().__init__(workload)
        if any(isinstance(part, nn.EmbeddingBag) for part in self.module.modules()):
            raise UnsupportedError("the model has an EmbeddingBag")
        self.model = StackedModel(self.module, self.loss, self.device, stand_ins, filters_last)
        self.statistics = self.model.statistics if self.model.statistics.layers else None
        self._strength = torch.ones((), device=self.device)
        with torch.no_grad():
            self._require_independent_examples()
            self._require_a_mean()
        self.model.needs_stand_ins = bool(self.model.replaced)

    def pack(self, flat: Tensor) -> Tensor:
        return self.model.pack(flat)

    def unpack(self, row: Tensor) -> Tensor:
        return self.model.unpack(row)

    @contextmanager
    def without_dropout(self) -> Iterator[None]:
        self._strength.zero_()  # in a tensor, so that CUDA graphs see it too
        try:
            yield
        finally:
            self._strength.fill_(1)

    def batches(self, rows: Tensor, rates: Tensor, keys: Tensor) -> Batches:
        inputs, targets = self.examples.inputs(rows), self.examples.targets(rows)
        return Batches(inputs, targets, rates, keys, self._strength)

    def _require_independent_examples(self) -> None:
        """Refuse whatever would let padding, or a neighbour in the group, affect a user."""
        rows = self.examples.sample(max(self.batch_size, 2))
        inputs, targets = self.examples.inputs(rows), self.examples.targets(rows)
        before = flatten(buffers(self.module).values(), torch.float64).to(self.device)
        statistics = self.model.statistics.among(before)
        parameters: list[Tensor] = list(trainable(self.module).values())
        real, key = torch.arange(len(rows), device=self.device) == 0, rows[0].int()

        def first_example(inputs: Tensor) -> list[Tensor]:
            outputs, after = self.model.forward(
                parameters, statistics, inputs.clone(), real, key, self._strength
            )
            results = [outputs[0], after]
            if self.loss.is_default:
                results.append(self.loss.sums(outputs, targets, inputs)[0][0])
            return results

        perturb(self.module, 1.0)  # a layer of zeros would hide everything before it
        self.module.train()
        with own_generator(self.device) as generator:
            untouched = generator.get_state()
            first_example(inputs)
            if not torch.equal(untouched, generator.get_state()):
                raise UnsupportedError("the model draws random numbers other than plain dropout's")
        if not torch.equal(
            before, flatten(buffers(self.module).values(), torch.float64).to(before)
        ):
            raise UnsupportedError("the model changes its buffers")
        other = inputs.flip(0) if self.examples.are_tokens or self.loss.fields else 1 - 3 * inputs
        beside_others = torch.cat([inputs[:1], other[:1].expand_as(inputs[1:])])
        with self.without_dropout():
            pairs = zip(first_example(inputs), first_example(beside_others), strict=True)
        if not all(torch.allclose(*pair, atol=1e-6) for pair in pairs):
            raise UnsupportedError("examples in a batch affect each other, and so would padding")

    def _require_a_mean(self) -> None:
        if self.loss.is_default:
            return
        rows = self.examples.sample(max(self.batch_size, 2))
        rows = torch.cat([rows, self.examples.one_of_each_class()])
        outputs = self.module.eval()(self.examples.inputs(rows))
        if not self.loss.is_a_mean(outputs, self.examples.targets(rows)):
            raise UnsupportedError("the loss is not a plain mean over examples")
