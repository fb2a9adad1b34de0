"""Decodes many picture files on several cores.

Pillow parses each header in Python, so threads gain nothing on small pictures. The helpers are
new processes, since forking is unsafe beside Ray's threads, and `multiprocessing` would otherwise
run a user's script again.
"""

import json
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray
from rich.progress import MofNCompleteColumn

from fedrobust._util.errors import reading
from fedrobust._util.terminal import progress_bar
from fedrobust.data.pictures import Pictures

MAX_PROCESSES = 4
BYTES_PER_BATCH, MAX_FILES_PER_BATCH = 1 << 22, 256
# Opening a file takes about as long as decoding this many bytes of it.
BYTES_PER_OPENING = 10_000
MIN_BYTES_FOR_HELPERS = 40_000_000


def decode_files(paths: Sequence[Path], side: int | None) -> NDArray[np.uint8]:
    with reading(paths[0]):
        pictures = Pictures(len(paths), paths[0], side)
        work = len(paths) * (BYTES_PER_OPENING + paths[0].stat().st_size)
    processes = min(os.cpu_count() or 1, MAX_PROCESSES) if work >= MIN_BYTES_FOR_HELPERS else 1
    step = min(1 + BYTES_PER_BATCH // pictures.pixels[0].size, MAX_FILES_PER_BATCH)
    batches = [paths[first : first + step] for first in range(0, len(paths), step)]
    with ExitStack() as stack, progress_bar(MofNCompleteColumn()) as bar:
        progress = bar.add_task("Decoding images", total=len(paths))
        helpers = {
            turn: stack.enter_context(_helper(paths[0], side, batches[turn::processes]))
            for turn in range(1, processes)
        }
        for number, batch in enumerate(batches):
            helper = helpers.get(number % processes)
            pixels = _received(helper, len(batch), pictures) if helper else None
            # A helper stops at a bad file, whose error is then raised here.
            if pixels is None:
                pixels = _decoded(pictures, batch)
            pictures.put(slice(number * step, (number + 1) * step), pixels)
            bar.advance(progress, len(batch))
    return pictures.pixels


def _decoded(pictures: Pictures, paths: Sequence[Path]) -> NDArray[np.uint8]:
    decoded = []
    for path in paths:
        with reading(path):
            decoded.append(pictures.decode(path))
    return pictures.stacked(decoded)


def _received(helper: IO[bytes], count: int, pictures: Pictures) -> NDArray[np.uint8] | None:
    """A batch comes as its number of channels, and then its pixels."""
    channels = int.from_bytes(helper.read(1))
    shape = (count, channels, *pictures.pixels.shape[2:])
    pixels = np.frombuffer(helper.read(math.prod(shape)), np.uint8)
    return pixels.reshape(shape) if channels and len(pixels) == math.prod(shape) else None


@contextmanager
def _helper(
    first: Path, side: int | None, batches: Sequence[Sequence[Path]]
) -> Iterator[IO[bytes] | None]:
    """Start a process that writes these batches' pixels, and stop it when done."""
    with tempfile.TemporaryFile("w+") as job:
        job.write(json.dumps([first, side, batches], default=str))
        job.seek(0)
        with subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=job,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        ) as process:
            try:
                yield process.stdout
            finally:
                process.kill()


def _help() -> None:
    first, side, batches = json.load(sys.stdin)
    pictures = Pictures(1, Path(first), side)
    for batch in batches:
        pixels = _decoded(pictures, [Path(path) for path in batch])
        sys.stdout.buffer.write(bytes([pixels.shape[1]]) + pixels.tobytes())
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _help()
