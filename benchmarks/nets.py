"""Image models that papers on federated learning use. All but `cifar_cnn` are for FEMNIST."""

from collections.abc import Callable
from functools import partial

import torch
from torch import nn
from torch.nn import functional

from fedrobust.models import networks
from fedrobust.models.networks import Norm, group_norm

SHAPE, CLASSES = (1, 28, 28), 62


class LeNet(nn.Module):
    """Written as tutorials write it, with functions in `forward`."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = nn.Conv2d(1, 6, 5, padding=2), nn.Conv2d(6, 16, 5)
        self.dense = nn.ModuleList(
            [nn.Linear(400, 120), nn.Linear(120, 84), nn.Linear(84, CLASSES)]
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = functional.max_pool2d(functional.relu(self.first(x)), 2)
        x = functional.max_pool2d(functional.relu(self.second(x)), 2).reshape(x.size(0), -1)
        for layer in self.dense[:2]:
            x = functional.relu(layer(x))
        return self.dense[2](x)


def small_vgg() -> nn.Module:
    def conv(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU()]

    return nn.Sequential(
        *conv(1, 16), *conv(16, 16), nn.MaxPool2d(2), *conv(16, 48), nn.MaxPool2d(2),
        nn.Flatten(), nn.Linear(48 * 49, CLASSES),
    )  # fmt: skip


def tanh_mlp() -> nn.Module:
    """The fused kernels do not cover this one."""
    return nn.Sequential(
        nn.Flatten(), nn.Linear(784, 64), nn.LayerNorm(64), nn.Tanh(), nn.Linear(64, CLASSES)
    )


def dropout_cnn() -> nn.Module:
    """The EMNIST network of Reddi et al., Adaptive Federated Optimization."""
    return networks.cifar_cnn(SHAPE, CLASSES)


def cifar_cnn() -> nn.Module:
    """The network of pfl's CIFAR-10 benchmark."""
    return networks.cifar_cnn((3, 32, 32), 10)


def leaf_cnn() -> nn.Module:
    """The FEMNIST network of the LEAF benchmark."""
    return nn.Sequential(
        nn.Conv2d(1, 32, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2),
        nn.Conv2d(32, 64, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2),
        nn.Flatten(), nn.Linear(3136, 2048), nn.ReLU(), nn.Linear(2048, CLASSES),
    )  # fmt: skip


def batchnorm_cnn() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 32, 5), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2),
        nn.Conv2d(32, 64, 5), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(2),
        nn.Flatten(), nn.Linear(1024, CLASSES),
    )  # fmt: skip


def resnet(norm: Norm, widths: tuple[int, ...], blocks_per_width: int) -> nn.Module:
    return networks.resnet(SHAPE, CLASSES, norm, widths, blocks_per_width)


NETS: dict[str, Callable[[], nn.Module]] = {
    "lenet": LeNet,
    "vgg": small_vgg,
    "tanh-mlp": tanh_mlp,
    "cnn-dropout": dropout_cnn,
    "cnn-batchnorm": batchnorm_cnn,
    "cnn-leaf": leaf_cnn,
    "resnet20-batchnorm": partial(resnet, nn.BatchNorm2d, (16, 32, 64), 3),
    "resnet20-groupnorm": partial(resnet, group_norm, (16, 32, 64), 3),
    "resnet18-groupnorm": partial(resnet, group_norm, (64, 128, 256, 512), 2),
    "cifar-cnn": cifar_cnn,
}
