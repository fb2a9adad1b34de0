"""A run's folder under signals and a second writer."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from benchmarks.kill_and_resume import differences
from fedrobust.cli import main
from fedrobust.results.folder import RunFolder
from tests.support.files import ROOT
from tests.support.processes import wait_until

SMALL = ["--model", "linear", "--users-per-round", "4", "--strategy", "minmax"]
pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("checkpoint_every_round", "no_report", "archive"),
]


def test_two_processes_cannot_write_to_one_folder():
    with RunFolder(Path("o")):
        command = [sys.executable, "-m", "fedrobust", "sweep", "--data", "hand.npz", "--out", "o"]
        second = subprocess.run(command, capture_output=True, text=True)
    assert (second.returncode, second.stderr) == (2, "error: another process is writing to o\n")


def test_sigkill_at_seeded_moments_and_during_a_write(tmp_path):
    flags = ["--data", "hand.npz", "--users-per-round", "4", "--workers", "0", "--rounds", "200"]
    assert differences([*flags, "--strategy", "minmax:algorithm=scaffold"], 3, tmp_path) == []


@pytest.mark.parametrize(("stop", "seeds"), [(signal.SIGINT, "1"), (signal.SIGTERM, "1 2")])
def test_a_signal_stops_the_workers_and_leaves_a_run_that_resumes(stop, seeds):
    flags = ["--data", "hand.npz", *SMALL, "--seed", *seeds.split(), "--preset", "paper"]
    flags += ["--rounds", "1000000", "--out", "o"]
    with subprocess.Popen(
        [sys.executable, ROOT / "simulations/emnist.py", *flags, "--workers", "2"],
        stderr=subprocess.PIPE,
        text=True,
        # A shell's background jobs inherit an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as script:
        wait_until(lambda: list(Path("o").glob("runs/01*/checkpoint.npz")))
        children = psutil.Process(script.pid).children(recursive=True)
        os.kill(script.pid, stop)
        said = script.stderr.read()
    assert ("Traceback" in said, "--out o --resume" in said) == (False, True)
    assert (script.returncode, len(children) > 2) == (128 + stop, True)
    alive = psutil.wait_procs(children, timeout=20)[1]
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)

    def stop_at_once(_, run, rounds):
        seen.append(rounds)
        raise KeyboardInterrupt

    seen = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fedrobust.simulation.progress.Progress.show", stop_at_once)
        assert main(["run", *flags, "--workers", "0", "--resume"]) == 130
    assert seen[0] > 0
