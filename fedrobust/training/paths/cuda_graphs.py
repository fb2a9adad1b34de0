"""Replays training steps as CUDA graphs, so that a step costs the host one launch."""

import bisect
import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch

from fedrobust.training.paths.base import UnsupportedError
from fedrobust.training.paths.batched import Step


class GraphedStep:
    """Runs `step` for any number of users with one graph per power of two, all captured up front.

    Spare places get example rates of zero, which leave their parameters alone. The learning rate
    is part of those rates, so neither it nor the cohort's size causes a new capture.
    """

    def __init__(self, step: Step, capacity: int, batch_size: int, device: torch.device) -> None:
        self._step = step
        self._rows = torch.zeros(capacity, batch_size, dtype=torch.int64, device=device)
        self._rates = torch.zeros(capacity, batch_size, device=device)
        self._sizes = sorted(
            {min(1 << power, capacity) for power in range(capacity.bit_length() + 1)}
        )
        self._replays: list[Callable[[], None]] = [partial(self._run, size) for size in self._sizes]
        if device.type == "cuda":
            # Graphs can share memory because none leaves a result in it. Largest first, so that
            # the others fit into its blocks.
            pool = torch.cuda.graph_pool_handle()
            with _no_collection():
                self._replays = [_capture(run, pool) for run in self._replays[::-1]][::-1]

    def __call__(self, rows: torch.Tensor, rates: torch.Tensor) -> None:
        users = len(rows)
        self._rows[:users] = rows
        self._rates[:users] = rates
        self._replays[bisect.bisect_left(self._sizes, users)]()

    def _run(self, users: int) -> None:
        self._step(self._rows[:users], self._rates[:users])
        self._rates.zero_()


def replayable(run: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """Return `run` as one CUDA graph. The tensors that its last call made are the graph's own."""
    if device.type != "cuda":
        return run
    with _no_collection():
        return _capture(run, torch.cuda.graph_pool_handle())


def card_memory(device: torch.device) -> int:
    """Without a card, as when Triton's interpreter runs the kernels, assume a small one."""
    return GraphStream.memory(device) if device.type == "cuda" else 16 << 30


def require_bf16_tensor_cores(device: torch.device) -> None:
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        raise UnsupportedError("the GPU's compute capability is below 8.0")


class GraphStream:
    """A CUDA stream with graphs, their memory and a generator of its own. For `lanes.py`."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._default = torch.cuda.default_generators[device.index]
        self._generator = self._default.clone_state()
        self.renew()

    @staticmethod
    def memory(device: torch.device) -> int:
        """The whole card's, not what is free, so that a run does not depend on its neighbours."""
        return torch.cuda.get_device_properties(device).total_memory

    @staticmethod
    def take_turns(queues: "dict[GraphStream, Iterator[None]]") -> None:
        """Let each queue launch a little on its stream, in turn, until all are done."""
        main, busy = torch.cuda.current_stream(), dict(queues)
        for stream in queues:
            stream._stream.wait_stream(main)
        try:
            while busy:
                for stream, queue in list(busy.items()):
                    torch.cuda.set_stream(stream._stream)
                    if next(queue, "done"):
                        del busy[stream]
        finally:
            torch.cuda.set_stream(main)
            for stream in queues:
                main.wait_stream(stream._stream)

    def renew(self) -> None:
        """Call this once all graphs have been dropped: their pool has gone with them."""
        self._pool = torch.cuda.graph_pool_handle()

    def seed(self, key: int) -> None:
        self._generator.manual_seed(key)

    def capture(self, work: Callable[[], None], warm_up: bool) -> Callable[[], None]:
        """Raise `RuntimeError` for work that waits for the card, as `item()` does.

        With `warm_up`, it runs once beforehand, for libraries that set themselves up on first use.
        """
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream), self._own_generator():
            if warm_up:
                work()
            with _no_collection(collect=False), _own_workspaces():
                graph.capture_begin(self._pool)
                try:
                    with _refusing_to_wait(), _refusing_host_draws():
                        work()
                except BaseException:
                    self.renew()  # this graph may be the only one that holds the pool
                    raise
                finally:
                    graph.capture_end()
        torch.cuda.synchronize()
        return graph.replay

    def eager(self, work: Callable[[], None]) -> Callable[[], None]:
        """Return what stands in for a graph of this work."""
        return self._own_generator()(work)

    @contextmanager
    def _own_generator(self) -> Iterator[None]:
        """Or all streams would race for one offset."""
        usual = self._default.graphsafe_get_state()
        self._default.graphsafe_set_state(self._generator)
        try:
            yield
        finally:
            self._default.graphsafe_set_state(usual)


@contextmanager
def _own_workspaces() -> Iterator[None]:
    """Have cuBLAS work in the graph's own memory, as Inductor does.

    Otherwise all graphs of a stream share a workspace, which newer PyTorch frees with the first of
    them to be dropped. A card has only 32 streams to hand out, so other paths have ours too.
    """
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """Raise before CUDA sees a wait, which would spoil the capture and the generator with it.

    This is for the capture alone: some models, as Hugging Face's do, wait only outside one.
    """
    usual = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(usual)


@contextmanager
def _refusing_host_draws() -> Iterator[None]:
    """A graph would repeat one draw for ever, as of which layers LayerDrop skips."""
    before = torch.get_rng_state()
    yield
    if not torch.equal(torch.get_rng_state(), before):
        raise RuntimeError("the model draws random numbers on the CPU")


@contextmanager
def _no_collection(collect: bool = True) -> Iterator[None]:
    """Freeing an earlier run's graph during a capture would abort it."""
    if collect:
        gc.collect()
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _capture(run: Callable[[], None], pool: "torch.cuda._POOL_HANDLE") -> Callable[[], None]:
    # Compilation and libraries' first-call set-up cannot be captured, so they happen here.
    warm_up = torch.cuda.Stream()
    warm_up.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(warm_up):
        run()
        run()
    torch.cuda.current_stream().wait_stream(warm_up)
    graph = torch.cuda.CUDAGraph()
    # The outer block restores the stream, which a capture that fails does not.
    with (
        torch.cuda.stream(torch.cuda.current_stream()),
        _own_workspaces(),
        torch.cuda.graph(graph, pool=pool),
        _refusing_to_wait(),
    ):
        run()
    return graph.replay
