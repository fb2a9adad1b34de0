"""Kills a run with SIGKILL at seeded moments, resumes it, and compares it with an unbroken one.

    python -m benchmarks.kill_and_resume --kills 20 --algorithm scaffold

Every other kill lands while a checkpoint is being written. Flags that are not listed go to
`fedrobust run`. Exits with 1 if a file differs.
"""

import argparse
import signal
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil

from fedrobust._util.files import SCRATCH_PREFIX

# Checkpoints every few rounds, so that a short run has many.
COMMAND = """
import sys, fedrobust.cli, fedrobust.simulation.scheduler as runner
runner.SECONDS_BETWEEN_CHECKPOINTS, runner.TRAINING_PER_CHECKPOINT_COST = 0.02, 0
sys.exit(fedrobust.cli.main())
"""
FLAGS = ["--model", "mlp", "--server-optimizer", "adam", "--lr", "0.05"]
COMPARED = ("users.csv", "runs/*/model.safetensors", "runs/*/weights.csv")


def start(flags: list[str], out: Path) -> "subprocess.Popen[bytes]":
    command = [sys.executable, "-c", COMMAND, "run", *FLAGS, *flags, "--out", out, "--resume"]
    return subprocess.Popen(
        list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )


def kill(run: "subprocess.Popen[bytes]", out: Path, delay: float, mid_write: bool) -> None:
    """Wait for a new checkpoint and then for the delay. Leave no process of the run alive."""

    def files(pattern: str) -> list[Path]:
        return list(out.glob(f"runs/*/{pattern}checkpoint.npz"))

    def require_running() -> None:
        if run.poll() is not None:
            raise RuntimeError(f"the run ended with {run.returncode} before it could be killed")

    started = time.time()
    while not any(file.stat().st_mtime > started for file in files("")):
        require_running()
        time.sleep(0.005)
    time.sleep(delay)
    children = psutil.Process(run.pid).children(recursive=True)
    while mid_write:
        require_running()
        if files(f"{SCRATCH_PREFIX}*"):
            run.send_signal(signal.SIGSTOP)
            time.sleep(0.02)
            if files(f"{SCRATCH_PREFIX}*"):
                break
            run.send_signal(signal.SIGCONT)
    require_running()
    run.kill()
    run.wait()
    alive = psutil.wait_procs(children, timeout=60)[1]
    if any(process.status() != psutil.STATUS_ZOMBIE for process in alive):
        raise RuntimeError(f"processes outlived the run: {alive}")


def differences(flags: list[str], kills: int, folder: Path) -> list[str]:
    """One run takes all the kills in turn, so that each resumption is itself interrupted."""
    unbroken, broken = folder / "unbroken", folder / "broken"
    for number, delay in enumerate(np.random.default_rng(0).uniform(0, 0.1, kills)):
        kill(start(flags, broken), broken, delay, mid_write=number % 2 == 0)
        with np.load(next(broken.glob("runs/*/checkpoint.npz"))) as saved:
            print(f"kill {number + 1}: saved up to round {len(saved['history/round'])}", flush=True)
    if any(start(flags, out).wait() for out in (broken, unbroken)):
        raise RuntimeError("a run failed")
    return [
        name
        for name in COMPARED
        if next(broken.glob(name)).read_bytes() != next(unbroken.glob(name)).read_bytes()
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--data", default="glyphs")
    parser.add_argument("--workers", default="0")
    parser.add_argument("--strategy", default="minmax")
    given, others = parser.parse_known_args()
    flags = ["--data", given.data, "--workers", given.workers, "--users-per-round", "4"]
    flags += ["--strategy", given.strategy]
    with TemporaryDirectory() as folder:
        different = differences(
            [*flags, "--rounds", str(50 * given.kills), *others], given.kills, Path(folder)
        )
    print(
        f"DIFFERENT: {different}" if different else f"bit for bit the same: {', '.join(COMPARED)}"
    )
    return len(different)


if __name__ == "__main__":
    sys.exit(main())
