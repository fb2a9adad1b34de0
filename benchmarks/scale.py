"""Time and memory with a large population, and the conversion of a FEMNIST-sized parquet file.

python -m benchmarks.scale population
python -m benchmarks.scale parquet --data femnist
"""

import argparse
import io
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import fedrobust
from benchmarks.measure import tree_bytes

ROWS_PER_USER, FEATURES, FEMNIST_ROWS = 100, 32, 814_277


def apart(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    """Call the function in a new process. Return its answer, and the peak GB of its processes."""
    peak, done = 0, threading.Event()

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.25):
            peak = max(peak, tree_bytes())

    threading.Thread(target=watch).start()
    try:
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            return pool.submit(function, *arguments).result(), peak / 1e9
    finally:
        done.set()


def train(users: int, workers: int) -> tuple[float, float]:
    x = np.random.default_rng(0).standard_normal((users * ROWS_PER_USER, FEATURES), np.float32)
    data = fedrobust.Federation.from_arrays(x, x[:, 0] > 0, np.arange(len(x)) // ROWS_PER_USER)
    del x
    options: dict[str, Any] = {
        "rounds": 200,
        "users_per_round": 100,
        "workers": workers,
        "progress": False,
    }
    seconds = fedrobust.simulate(data, "linear", "minmax", **options).summary["seconds_per_round"]
    return seconds, (data.features.nbytes + data.labels.nbytes) / 1e9


def population() -> None:
    print("| users | workers | data, GB | peak, GB | ms a round |\n|--:|--:|--:|--:|--:|")
    for workers, users in ((0, 1000), (0, 100_000), (2, 1000), (2, 100_000)):
        (seconds, size), peak = apart(train, users, workers)
        print(
            f"| {users:,} | {workers} | {size:.2f} | {peak:.2f} | {1000 * seconds:.1f} |",
            flush=True,
        )


def write_parquet(source: str, path: Path) -> None:
    """Repeat real images, in shuffled order, up to the size of the published file."""
    import pyarrow as pa
    from PIL import Image
    from pyarrow import parquet

    data, cells = fedrobust.load(source), []
    for image in data.features[:50_000, 0]:
        Image.fromarray(image).save(file := io.BytesIO(), "PNG")
        cells.append({"bytes": file.getvalue(), "path": None})
    rows = np.random.default_rng(0).integers(len(cells), size=FEMNIST_ROWS)
    writers = [f"f{number:04}_00" for number in np.arange(FEMNIST_ROWS) * 7919 % 3597]
    table = {
        "image": pa.array(cells).take(rows),
        "writer_id": writers,
        "character": data.labels[rows],
    }
    parquet.write_table(pa.table(table), path, use_dictionary=False)


def seconds_to_load(path: Path) -> float:
    started = time.perf_counter()
    assert len(fedrobust.load(path).labels) == FEMNIST_ROWS
    return time.perf_counter() - started


def conversion(source: str) -> None:
    with TemporaryDirectory() as folder:
        os.environ["FEDROBUST_CACHE"], path = folder, Path(folder, "femnist.parquet")
        apart(write_parquet, source, path)
        for what in ("conversion", "from the cache"):
            seconds, peak = apart(seconds_to_load, path)
            print(f"{what}, imports included: {seconds:.2f} s, {peak:.2f} GB", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("population", "parquet"))
    parser.add_argument("--data", default="glyphs", help="the images to repeat")
    flags = parser.parse_args()
    population() if flags.what == "population" else conversion(flags.data)
