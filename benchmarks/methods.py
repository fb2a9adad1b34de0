"""Times a round with each method beside a plain one, for as many users.

python -m benchmarks.methods --data femnist
"""

import argparse
from contextlib import suppress

import numpy as np

import fedrobust as fr

# Each method, and the plain rule that it is compared with.
METHODS = {
    "fedavg": "fedavg",
    "fedavg:algorithm=scaffold": "fedavg",
    "fedavg:algorithm=ditto": "fedavg",
    "fedavg:clip_updates=1": "fedavg",
    "fedavg:dp_noise=0.1": "fedavg",
    "tilted": "tilted",
    "qfedavg:q=0.001": "tilted",
}


class _EnoughError(BaseException):
    """Ends a run before every user is scored."""


def seconds_per_user(data: fr.Federation, strategy: str, flags: argparse.Namespace) -> float:
    times = []

    def note(report: fr.RoundReport) -> None:
        times.append(report.metrics["seconds"] / report.metrics["users_trained"])
        if report.round == flags.rounds:
            raise _EnoughError

    with suppress(_EnoughError):
        fr.simulate(
            data,
            flags.model,
            strategy,
            preset="paper",
            split="within",  # which personal models need
            test_fraction=0.05,
            evaluate_every=flags.rounds + 1,
            workers=flags.workers,
            callbacks=[note],
            progress=False,
        )
    return float(np.median(times[1:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="femnist", help="a name or a file")
    parser.add_argument("--model", default="convnet")
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--workers", type=int)
    flags = parser.parse_args()
    data, seconds = fr.load(flags.data), {}
    for method, plain in METHODS.items():
        seconds[method] = seconds_per_user(data, method, flags)
        ratio = seconds[method] / seconds[plain]
        print(f"{method}: {1e5 * seconds[method]:,.0f} ms for 100 users, {ratio:.2f}x {plain}")


if __name__ == "__main__":
    main()
