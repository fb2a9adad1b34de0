"""The runs in `folders/`, which were written by running this file on commit d3dc5f8.

Each case leans on a default that has changed since. `finished` is its unbroken run, and
`interrupted` the same run stopped in round 4.
"""

from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import nn

import fedrobust as fr

HERE = Path(__file__).parent
COMMON = {"rounds": 6, "workers": 0, "device": "cpu", "progress": False}
RANDOM = np.random.default_rng(0)
X = (RANDOM.normal(size=(120, 3)) * [3, 0.2, 1] + [2, 0, 0]).round(2)
Y, USERS = (X[:, 2] > 0).astype(int), np.arange(120) % 8


def few_users_and_raw_arrays():
    options = {"model": "linear", "aggregator": "minmax", "server_optimizer": "adam"}
    return fr.Federation.from_arrays(X, Y, USERS), X, options


def table_with_an_identifier():
    data = fr.load(HERE / "patients.csv", user_column="site", target="outcome")
    return data, HERE / "patients.csv", {"model": "linear", "aggregator": "superquantile"}


def median_with_batch_norm_and_a_softmax():
    model = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 2), nn.Softmax(1))
    for parameter in model[1].parameters():
        parameter.data = torch.arange(parameter.numel()).view(parameter.shape) / 8
    return fr.Federation.from_arrays(X, Y, USERS), X, {"model": model, "aggregator": "median"}


def dropout_on_the_batched_path():
    model = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Dropout(0.3), nn.Linear(4, 2))
    for parameter in model.parameters():
        parameter.data = (torch.arange(parameter.numel()).view(parameter.shape) - 2) / 16
    return fr.Federation.from_arrays(X, Y, USERS), X, {"model": model}


def images_with_channels_last():
    images = np.random.default_rng(1).integers(256, size=(120, 5, 5, 3), dtype=np.uint8)
    return fr.Federation.from_arrays(images, Y, USERS), images, {"model": "linear"}


CASES = [
    few_users_and_raw_arrays,
    table_with_an_identifier,
    median_with_batch_norm_and_a_softmax,
    images_with_channels_last,
    dropout_on_the_batched_path,
]


def write():
    from fedrobust import runner

    def interrupt(report):
        if report.round == 4:
            raise KeyboardInterrupt

    runner.SECONDS_BETWEEN_CHECKPOINTS = runner.TRAINING_PER_CHECKPOINT_COST = 0
    rows = (
        f"{1000 + k},S{USERS[k]},{X[k, 0]} kg,2024-03-{1 + k % 28:02},{X[k, 2]},{Y[k]}\n"
        for k in range(120)
    )
    (HERE / "patients.csv").write_text(
        "patient_id,site,weight,seen,score,outcome\n" + "".join(rows)
    )
    for case in CASES:
        (data, raw, options), folder = case(), HERE / "folders" / case.__name__
        result = fr.simulate(data, out=folder / "finished", **COMMON | options)
        np.save(folder / "outputs.npy", result.outputs(raw).numpy())
        with suppress(KeyboardInterrupt):
            fr.simulate(data, out=folder / "interrupted", callbacks=[interrupt], **COMMON | options)
        for name in ("report.html", "histogram.png"):  # large, and nothing reads them
            (folder / "finished" / name).unlink()


if __name__ == "__main__":
    write()
