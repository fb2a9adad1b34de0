"""Spreads independent pieces of work over threads that each have buffers of their own."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from queue import SimpleQueue
from typing import TypeVar

import torch

Space = TypeVar("Space")
Piece = TypeVar("Piece")
Answer = TypeVar("Answer")


def map_in_order(
    work: Callable[[Space, Piece], Answer], spaces: Sequence[Space], pieces: Iterable[Piece]
) -> Iterator[Answer]:
    """Yield `work(space, piece)` for each piece, with one thread per space."""
    if len(spaces) == 1:
        yield from (work(spaces[0], piece) for piece in pieces)
        return
    free: SimpleQueue[Space] = SimpleQueue()
    for space in spaces:
        free.put(space)

    def borrow_and_work(piece: Piece) -> Answer:
        space = free.get()
        try:
            return work(space, piece)
        finally:
            free.put(space)

    with ThreadPoolExecutor(len(spaces)) as pool:
        yield from pool.map(borrow_and_work, pieces)


@contextmanager
def one_torch_thread() -> Iterator[None]:
    """Keep PyTorch's own threads, which spin while they wait, off the cores that kernels need."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)
