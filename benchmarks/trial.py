"""One contender on one case, in a process of its own. `compare.py` starts these."""

import json
import sys
import time
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path

import torch
from torch import nn

from benchmarks.cases import Case, Work


@dataclass(frozen=True)
class Contender:
    """A simulator and how it is set up. For fedrobust, no `processes` means its default."""

    simulator: str
    processes: int | None = 1
    precision: str = "float32"
    channels_last: bool = False

    def __str__(self) -> str:
        processes = {None: "default", 0: "in-process"}.get(self.processes, f"x{self.processes}")
        layout = ", channels last" * self.channels_last
        return f"{self.simulator} {processes}, {self.precision}{layout}"


@dataclass
class Trial:
    case: Case
    contender: Contender
    data: str
    device: str
    folder: Path
    round_ends: list[float] = field(default_factory=list)

    @property
    def work(self) -> Work:
        return Work.open(self.folder)

    def network(self) -> nn.Module:
        module = self.case.network().to(self.device)
        if self.contender.channels_last:
            module = module.to(memory_format=torch.channels_last)
        return module

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device, torch.bfloat16, self.contender.precision == "bf16")

    def end_round(self) -> None:
        if self.device == "cuda":
            torch.cuda.synchronize()
        self.round_ends.append(time.time())


def main(description: str, report: str) -> None:
    given = json.loads(description)
    case, contender = Case(**given["case"]), Contender(**given["contender"])
    trial = Trial(case, contender, given["data"], given["device"], Path(given["folder"]))
    # Each returns the trained model, or after an evaluation the mean loss of all examples.
    outcome = import_module(f"benchmarks.simulators.{contender.simulator}").run(trial)
    loss = outcome if case.evaluation else trial.work.test_loss(outcome.cpu())
    Path(report).write_text(json.dumps({"round_ends": trial.round_ends, "loss": loss}))


if __name__ == "__main__":
    import_module("benchmarks.trial").main(*sys.argv[1:])  # by name, so that workers can import it
