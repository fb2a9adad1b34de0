"""`fedrobust run` on the CPU kernels, rounding to bfloat16 wherever the GPU kernels do.

    python -m benchmarks.gpu_rounding --preset paper --strategy fedavg

It shows what the GPU's default precision does to the errors, on a machine with no GPU.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch

from fedrobust._util.arrays import ModelState
from fedrobust.cli import run
from fedrobust.training.paths.base import Workload
from fedrobust.training.paths.fused.cpu import path, stage
from fedrobust.training.paths.fused.cpu.stage import Rows, Stage


def round_in_place(array: Rows) -> Rows:
    tensor = torch.from_numpy(array)
    return tensor.copy_(tensor.bfloat16()).numpy()


class RoundedStage(Stage):
    def forward(self, parameters: Rows, counts: Rows) -> None:
        round_in_place(self.inputs)
        super().forward(parameters, counts)

    def backward(self, parameters: Rows, counts: Rows) -> None:
        round_in_place(self.gradients)
        super().backward(parameters, counts)


class RoundedPath(path.NumbaPath):
    name = "CPU kernels with the GPU's rounding"

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        self.precision = "bf16"

    def logits(self, state: ModelState, rows: torch.Tensor) -> Any:
        return super().logits(
            state._replace(parameters=round_in_place(state.parameters.copy())), rows
        )

    def _step(self, stages: list[Stage], parameters: Rows, *batch: Any) -> None:
        # The float32 weights get the step that their rounded copy takes.
        remainder = parameters.copy()
        remainder -= round_in_place(parameters)
        super()._step(stages, parameters, *batch)
        parameters += remainder


@contextmanager
def gpu_rounding() -> Iterator[None]:
    """Reaches only this process, so a run must have no workers."""
    with patch.object(stage, "Stage", RoundedStage), patch.object(path, "NumbaPath", RoundedPath):
        yield


if __name__ == "__main__":
    with gpu_rounding():
        sys.exit(run([*sys.argv[1:], "--device", "cpu", "--workers", "0"]))
