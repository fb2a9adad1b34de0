"""Times the same job from start to exit through the script, the command and the Python API.

    python -m benchmarks.interfaces --data glyphs femnist --rounds 20

The job is FedAvg on the paper's protocol, with the evaluation of every user and the run folder.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

SCRIPT = [sys.executable, str(Path(__file__).parents[1] / "simulations/emnist.py")]
COMMAND = [str(Path(sys.executable).with_name("fedrobust")), "run"]
API = """
import sys, fedrobust as fr
data, rounds, out = sys.argv[1:]
paper = {"users_per_round": 100, "lr": 0.32, "lr_schedule": "step"}
fr.simulate(fr.load(data), rounds=int(rounds), out=out, **paper)
"""


def seconds(command: list[str]) -> float:
    with TemporaryDirectory() as out:
        started = time.perf_counter()
        subprocess.run([*command, out], check=True, capture_output=True)
        return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", nargs="+", default=["glyphs", "femnist"])
    parser.add_argument("--rounds", default="20")
    flags = parser.parse_args()
    print(f"--help: {seconds([*SCRIPT, '--help']):.2f} s")
    for data in flags.data:
        job = ["--data", data, "--preset", "paper", "--strategy", "fedavg"]
        seconds([*COMMAND, *job, "--rounds", "1", "--workers", "0", "--out"])  # warms the caches
        job += ["--rounds", flags.rounds]
        for name, command in {
            "script": [*SCRIPT, *job, "--out"],
            "command": [*COMMAND, *job, "--out"],
            "command, --workers 0": [*COMMAND, *job, "--workers", "0", "--out"],
            "Python API": [sys.executable, "-c", API, data, flags.rounds],
        }.items():
            print(f"{data}, {flags.rounds} rounds, {name}: {seconds(command):.1f} s", flush=True)


if __name__ == "__main__":
    main()
