"""Small seeded federations, files and networks."""

import gzip
import io

import numpy as np
import pyarrow as pa
import torch
from PIL import Image
from pyarrow import parquet
from torch import nn

import fedrobust as fr


def random_federation(sizes, shape=(6,), classes=3, seed=0):
    """Noisy classes around means that each user shifts in their own way."""
    random = np.random.default_rng(seed)
    users = np.repeat(np.arange(len(sizes)), sizes)
    labels = random.permutation(len(users)) % classes
    x = random.normal(size=(classes, *shape))[labels] + random.normal(size=(len(users), *shape))
    x += 0.5 * random.normal(size=(len(sizes), *shape))[users]
    return fr.Federation.from_arrays(x, labels, users)


def handwriting(writers=12, seed=0, sizes=(5, 30)):
    """The arrays of a small FEMNIST-like archive, in shuffled row order."""
    random = np.random.default_rng(seed)
    writer = random.permutation(np.repeat(np.arange(writers), random.integers(*sizes, writers)))
    labels = np.arange(len(writer)) % 4
    shapes = random.integers(0, 200, (4, 28, 28))
    images = (shapes[labels] + random.integers(0, 56, (len(writer), 28, 28))).astype(np.uint8)
    names = np.array([f"f{number:04}_{number % 7}" for number in range(writers)])
    return {"images": images, "labels": labels, "writer": writer, "writer_names": names}


def idx(array):
    header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
    return gzip.compress(header + array.astype(np.uint8).tobytes())


def parquet_bytes(arrays):
    """The same handwriting in the layout of Hugging Face's flwrlabs/femnist."""

    def png(image):
        Image.fromarray(image).save(file := io.BytesIO(), "PNG")
        return {"bytes": file.getvalue(), "path": None}

    table = {
        "image": [png(image) for image in arrays["images"]],
        "writer_id": arrays["writer_names"][arrays["writer"]],
        "hsf_id": np.zeros(len(arrays["labels"]), int),
        "character": arrays["labels"],
    }
    parquet.write_table(pa.table(table), file := io.BytesIO())
    return file.getvalue()


def random_network(seed):
    """Return a chain of blocks of random shapes, an example's shape and the classes."""
    random = np.random.default_rng(seed)
    torch.manual_seed(seed)

    def pick(*options):
        return options[random.integers(len(options))]

    shape = (pick(1, 2, 3, 16), pick(7, 10, 13), pick(8, 9, 12))
    layers, probe = [], torch.zeros(1, *shape)
    for _ in range(pick(0, 1, 2, 2, 3)):
        kernel = [min(side, pick(1, 2, 3, 5)) for side in probe.shape[2:]]
        padding, outputs = (pick(0, 0, 1, 2), pick(0, 0, 1)), pick(3, 6, 16, 20, 32, 70)
        conv = nn.Conv2d(
            probe.shape[1], outputs, kernel, padding=padding, bias=pick(True, True, False)
        )
        pool = min(pick(1, 2, 2, 3, 4), *conv(probe).shape[2:])
        after = [nn.ReLU()] * pick(0, 1, 1) + [nn.MaxPool2d(pool)] * (pool > 1)
        block = [conv, *pick(after, after[::-1])]
        layers, probe = layers + block, nn.Sequential(*block)(probe)
    layers.append(nn.Flatten())
    features, classes = probe.numel(), pick(2, 10, 17, 62)
    for _ in range(pick(0, 0, 1, 2)):
        width = pick(5, 32, 70)
        layers += [nn.Linear(features, width, bias=pick(True, False)), nn.ReLU()]
        features = width
    layers += [nn.Linear(features, classes, bias=pick(True, True, False))] + [nn.ReLU()] * (
        seed % 7 == 6
    )
    return nn.Sequential(*layers), shape, classes
