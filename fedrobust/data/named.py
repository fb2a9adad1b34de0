"""Public data sets: where they are published, their checksums, and their own formats."""

import gzip
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedrobust._util.errors import reading
from fedrobust._util.randomness import user_keys
from fedrobust.data.cache import cached
from fedrobust.data.download import download
from fedrobust.data.federation import Federation
from fedrobust.data.file_splits import splits_of_files
from fedrobust.data.labels import CLASSIFICATION
from fedrobust.data.readers import read_parquet
from fedrobust.errors import InputError

FEMNIST_URL = "https://huggingface.co/datasets/flwrlabs/femnist/resolve/df739a2b09df2b5cc1ec93107659b9a9a8566487/data/train-00000-of-00001.parquet"
FEMNIST_SHA256 = "cdb389c8d41d5facab79a4a8d452724c30d9c629a1c1e0b1e9ae9de2c633522b"
WRITERS = 1730
MIN_IMAGES = 100

IDX_FILES = tuple(
    f"{part}-{content}-ubyte.gz"
    for part in ("train", "t10k")
    for content in ("images-idx3", "labels-idx1")
)
ADULT_FILES = ("adult.data", "adult.test")
ADULT_HEADER = (
    "age", "workclass", "fnlwgt", "education", "education-num", "marital-status", "occupation",
    "relationship", "race", "sex", "capital-gain", "capital-loss", "hours-per-week",
    "native-country", "income",
)  # fmt: skip
HEART_FILES = tuple(
    f"processed.{hospital}.data" for hospital in ("cleveland", "hungarian", "switzerland", "va")
)
HEART_HEADER = (
    "age", "sex", "cp", "trestbps", "chol", "fbs", "restecg", "thalach", "exang", "oldpeak",
    "slope", "ca", "thal", "disease",
)  # fmt: skip
CIFAR_ARCHIVE = "cifar-10-binary.tar.gz"

# By name: the folder's address, the files, and their SHA-256.
PUBLISHED = {
    "mnist": (
        "https://storage.googleapis.com/cvdf-datasets/mnist",
        IDX_FILES,
        (
            "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
            "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
            "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
            "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
        ),
    ),
    "fashion-mnist": (
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
        IDX_FILES,
        (
            "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
            "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
            "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
            "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
        ),
    ),
    "adult": (
        "https://archive.ics.uci.edu/ml/machine-learning-databases/adult",
        ADULT_FILES,
        (
            "5b00264637dbfec36bdeaab5676b0b309ff9eb788d63554ca0a249491c86603d",
            "a2a9044bc167a35b2361efbabec64e89d69ce82d9790d2980119aac5fd7e9c05",
        ),
    ),
    "shakespeare": (
        "https://raw.githubusercontent.com/karpathy/char-rnn/6f9487a6fe5b420b7ca9afb0d7c078e37c1d1b4e/data/tinyshakespeare",
        ("input.txt",),
        ("86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed",),
    ),
    "cifar10": (
        "https://www.cs.toronto.edu/~kriz",
        (CIFAR_ARCHIVE,),
        ("c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",),
    ),
    "heart": (
        "https://archive.ics.uci.edu/ml/machine-learning-databases/heart-disease",
        HEART_FILES,
        (
            "a74b7efa387bc9d108d7d0115d831fe9b414b29ae7124f331b622b4efa0427c8",
            "d1ad108f785768cd3d7e82dc522e6f5a61eea93cccfb3a46ee8076f73fc3d796",
            "834a405ccf5b66ab4056bb77794adc8df0b7125186454c0a1d002d33c6c3b314",
            "e7c93d8d0d2acdadfa4c5e8de768e2191e7f618b952e29623f1f0d5949ff6b8f",
        ),
    ),
}


def fetch(name: str) -> list[Path]:
    address, files, checksums = PUBLISHED[name]
    folder = (mirror(name) or address).rstrip("/")
    pairs = zip(files, checksums, strict=True)
    return [download(f"{folder}/{file}", checksum, f"{name}-{file}") for file, checksum in pairs]


def load_femnist(*, patient: bool = True) -> Federation:
    """Return the same 1,730 writers every time: from the cache, or else from the download."""

    def convert() -> Federation:
        url = mirror("femnist") or FEMNIST_URL
        path = download(url, FEMNIST_SHA256, "femnist.parquet", patient=patient)
        return read_parquet([path], "femnist", keep=_rows_of_drawn_writers)

    return cached("femnist", f"{FEMNIST_SHA256} {WRITERS}", "femnist", convert)


def local_files(folder: Path, names: Sequence[str]) -> list[Path]:
    """Return a published set's files if the folder has them all, gzipped or not."""
    for spelling in (names, [name.removesuffix(".gz") for name in names]):
        if all((folder / name).is_file() for name in spelling):
            return [folder / name for name in spelling]
    return []


def standard_images(source: str) -> list[tuple[NDArray[np.uint8], NDArray[np.int64]]]:
    """Return a set's own training and test splits: by name, from a folder, or from an npz file."""
    if source.lower().endswith(".npz"):
        with reading(source), np.load(source, allow_pickle=False) as archive:
            if not {"images", "labels", "is_test"} <= set(archive):
                raise InputError("it must have the arrays images, labels and is_test")
            images, labels, tested = archive["images"], archive["labels"], archive["is_test"]
        splits = [(images[tested == flag], labels[tested == flag]) for flag in (0, 1)]
    else:
        train_x, train_y, test_x, test_y = map(_idx_array, published_files(source, IDX_FILES))
        splits = [(train_x, train_y), (test_x, test_y)]
    return [(x[:, None].copy(), y.astype(np.int64)) for x, y in splits]


def published_files(source: str, names: Sequence[str]) -> list[Path]:
    """Return a published set's files, given its name, their folder or one of them."""
    if source in PUBLISHED and PUBLISHED[source][1] == names:
        return fetch(source)
    path = Path(source).expanduser()
    files = local_files(path.parent if path.is_file() else path, names)
    if not files:
        raise InputError(f"{source} is not a folder with {', '.join(names)}")
    return files


def read_idx(paths: Sequence[Path], name: str) -> Federation:
    """Read pairs of image and label files, gzipped or not, as one user."""
    images = [_idx_array(path) for path in paths[::2]]
    labels = [_idx_array(path) for path in paths[1::2]]
    splits = splits_of_files(paths[::2])
    with reading(paths[0].parent):
        sizes = [len(part) for part in images]
        if sizes != [len(part) for part in labels]:
            raise InputError("each IDX file of images needs a file with as many labels beside it")
        return Federation.from_arrays(
            np.concatenate(images)[:, None],
            np.concatenate(labels),
            np.zeros(sum(sizes), int),
            name,
            task=CLASSIFICATION,
            split=np.repeat(splits, sizes) if splits else None,
        )


def _idx_array(path: Path) -> NDArray[Any]:
    with reading(path):
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        if content[:3] != b"\0\0\x08":
            raise InputError("it is not an IDX file of bytes")
        shape = np.frombuffer(content, ">u4", content[3], offset=4)
        values = np.frombuffer(content, np.uint8, offset=4 + shape.nbytes)
        if len(values) != shape.prod():
            raise InputError("it is cut short")
        return values.reshape(shape)


def mirror(name: str) -> str | None:
    return os.environ.get(f"FEDROBUST_{name.upper().replace('-', '_')}_URL")


def _rows_of_drawn_writers(writers: NDArray[np.str_]) -> NDArray[np.bool_]:
    # The file's first writers have twice as many images as the rest, so the draw must be random.
    # Ordering by hash keeps it the same under every NumPy release.
    names, sizes = np.unique(writers, return_counts=True)
    eligible = names[sizes >= MIN_IMAGES]
    return np.isin(writers, eligible[np.argsort(user_keys(eligible))[:WRITERS]])
