"""One contender on one case, in a process of its own. `measure.py` starts these."""

import json
import re
import sys
import time
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import nn

from benchmarks.cases import Case, Work


@dataclass(frozen=True)
class Contender:
    """A simulator and how it is set up.

    For fedrobust, no `processes` means its default, and `lanes_only` rules out the faster paths.
    """

    simulator: str
    processes: int | None = 1
    precision: str = "float32"
    channels_last: bool = False
    lanes_only: bool = False

    def __str__(self) -> str:
        processes = {None: "default", 0: "in-process"}.get(self.processes, f"x{self.processes}")
        layout = ", channels last" if self.channels_last else ""
        path = ", lanes only" if self.lanes_only else ""
        return f"{self.simulator} {processes}, {self.precision}{layout}{path}"


@dataclass
class Trial:
    case: Case
    contender: Contender
    data: str
    device: str
    folder: Path
    round_ends: list[float] = field(default_factory=list)
    path: str = ""
    run_seconds: float | None = None

    @property
    def work(self) -> Work:
        return Work.open(self.folder)

    def initial_model(self) -> nn.Module:
        module = self.case.network()
        module.load_state_dict(load_file(self.folder / "model"), strict=False)
        return module

    def network(self) -> nn.Module:
        module = self.initial_model().to(self.device).train(not self.case.evaluation)
        if self.contender.channels_last:
            module = module.to(memory_format=torch.channels_last)  # type: ignore[call-overload, unused-ignore]
        return module

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device, torch.bfloat16, self.contender.precision == "bf16")

    def end_round(self) -> None:
        if self.device == "cuda":
            torch.cuda.synchronize()
        self.round_ends.append(time.time())


def gpu_bytes(device: str) -> int:
    """Return what all processes together hold of the card's memory."""
    free, total = torch.cuda.mem_get_info() if device == "cuda" else (0, 0)
    return total - free


def peak_resident_bytes() -> int:
    """Unlike `getrusage`, this leaves out what the parent held when it started this process."""
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)


def described(given: dict[str, Any]) -> Trial:
    case, contender = Case(**given["case"]), Contender(**given["contender"])
    return Trial(case, contender, given["data"], given["device"], Path(given["folder"]))


def main(descriptions: str, report_name: str) -> None:
    trials = [described(given) for given in json.loads(descriptions)]
    simulator = import_module(f"benchmarks.simulators.{trials[0].contender.simulator}")
    imported = peak_resident_bytes()
    # An outcome is the trained model, or after an evaluation the mean loss of all examples.
    outcomes = simulator.run_all(trials) if trials[1:] else [simulator.run(trials[0])]
    finished, growth = time.time(), peak_resident_bytes() - imported
    for trial, outcome in zip(trials, outcomes, strict=True):
        case, held = trial.case, gpu_bytes(trial.device)
        loss = outcome if case.evaluation else trial.work.test_loss(case, outcome, trial.device)
        report = {
            "round_seconds": np.diff(trial.round_ends, prepend=np.nan).tolist(),
            "first_round_end": trial.round_ends[0],
            "finished": finished,
            "run_seconds": trial.run_seconds,
            "loss": loss,
            "path": trial.path,
            "gpu_bytes": held,
            "growth_bytes": growth,
        }
        (trial.folder / report_name).write_text(json.dumps(report))


if __name__ == "__main__":
    import_module("benchmarks.trial").main(*sys.argv[1:])  # by name, so that workers can import it
