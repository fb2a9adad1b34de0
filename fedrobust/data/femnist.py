"""FEMNIST by real writer: NIST Special Database 19, as preprocessed by LEAF (Caldas et al.)."""

import os
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from fedrobust.data.download import cache_folder, download
from fedrobust.data.federation import Federation
from fedrobust.data.readers import read_file, read_parquet, write_npz
from fedrobust.files import replacing
from fedrobust.randomness import user_keys

URL = "https://huggingface.co/datasets/flwrlabs/femnist/resolve/main/data/train-00000-of-00001.parquet"
SHA256 = "cdb389c8d41d5facab79a4a8d452724c30d9c629a1c1e0b1e9ae9de2c633522b"
WRITERS = 1730
FEWEST_IMAGES = 100


def load_femnist() -> Federation:
    """Return the same 1,730 writers every time: from the cache, or else from the download."""
    converted = cache_folder() / f"femnist-{WRITERS}.npz"
    if not converted.exists():
        url = os.environ.get("FEDROBUST_FEMNIST_URL") or URL
        drawn = read_parquet(download(url, SHA256, "femnist.parquet"), keep=_rows_of_drawn_writers)
        with replacing(converted) as scratch:
            write_npz(drawn, scratch)
    return replace(read_file(converted), name="femnist")


def _rows_of_drawn_writers(writers: NDArray[np.str_]) -> NDArray[np.bool_]:
    # The file's first writers have twice as many images as the rest, so the draw must be random.
    # Ordering by hash keeps it the same under every NumPy release.
    names, sizes = np.unique(writers, return_counts=True)
    eligible = names[sizes >= FEWEST_IMAGES]
    return np.isin(writers, eligible[np.argsort(user_keys(eligible))[:WRITERS]])
