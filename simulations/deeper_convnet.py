"""A larger network than the paper's, for `--model simulations/deeper_convnet.py:build`."""

from torch import nn


def build(shape: tuple[int, ...], outputs: int) -> nn.Module:
    channels, height, width = shape
    model = nn.Sequential(
        nn.Conv2d(channels, 32, 5), nn.ReLU(), nn.MaxPool2d(2),
        nn.Conv2d(32, 64, 3), nn.ReLU(),
        nn.Conv2d(64, 64, 3), nn.ReLU(), nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(64 * (height // 4 - 3) * (width // 4 - 3), 192), nn.ReLU(),
        nn.Linear(192, outputs),
    )  # fmt: skip
    for layer in list(model)[:-1]:  # the default start is too small at this depth
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(layer.weight)
    return model
