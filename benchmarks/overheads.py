"""What checkpoints and logs cost, and what a second worker gains.

python -m benchmarks.overheads --data femnist
"""

import argparse
import time
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from torch import nn

import fedrobust
from benchmarks.zoo import example


def share_between_rounds(data: fedrobust.Federation, model: Any, **options: Any) -> str:
    """Measure all the time between the first round and the last that is not inside a round.

    That is checkpoints, TensorBoard, the history and the progress bar's updates.
    """
    ends: list[float] = []
    with TemporaryDirectory() as out:
        seconds = fedrobust.simulate(
            data,
            model,
            "minmax",
            callbacks=[lambda _: ends.append(time.perf_counter())],
            server_optimizer="adam",
            evaluate_every=10**9,
            workers=0,
            out=out,
            tensorboard=True,
            **options,
        ).history["seconds"]
    share = 1 - seconds[1:].sum() / (ends[-1] - ends[0])
    return f"{1000 * np.median(seconds):.1f} ms a round: {share:.1%} of {ends[-1] - ends[0]:.0f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="femnist")
    writers = fedrobust.load(parser.parse_args().data)
    tiny, few = example("MLP", 8, [4] * 8)
    large = nn.Sequential(nn.Linear(20, 2000), nn.ReLU(), nn.Linear(2000, 2000), nn.Linear(2000, 5))
    print("tiny,", share_between_rounds(few, tiny, rounds=6000, users_per_round=2))
    print(
        "4M parameters,",
        share_between_rounds(few, large, rounds=600, users_per_round=2, server_lr=1e-4),
    )
    print("ConvNet,", share_between_rounds(writers, "convnet", rounds=20, users_per_round=100))

    paper: dict[str, Any] = {
        "rounds": 12,
        "users_per_round": 100,
        "lr": 0.32,
        "device": "cpu",
        "progress": False,
    }
    one, two = (
        fedrobust.simulate(writers, workers=count, **paper).summary["seconds_per_round"]
        for count in (1, 2)
    )
    print(
        f"paper round: {1000 * one:.0f} ms on one worker, {1000 * two:.0f} on two, {one / two:.2f}x"
    )


if __name__ == "__main__":
    main()
