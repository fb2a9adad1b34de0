"""The order of the calls around a capture, with a record of them in CUDA's place."""

from contextlib import contextmanager, nullcontext
from itertools import count
from unittest.mock import MagicMock

import pytest
import torch

from fedrobust.training.paths.cuda_graphs import GraphStream, replayable

CARD = torch.device("cuda", 0)


class Card:
    def __init__(self):
        self.calls, self.pools, self.mode, self.is_capturing = [], [], 0, False

    def begin(self, pool):
        self.calls.append("begin")
        self.pools.append(pool)
        self.is_capturing = True

    def end(self):
        self.calls.append("end")
        self.is_capturing = False

    @contextmanager
    def graph(self, _, pool):
        self.begin(pool)
        try:
            yield
        finally:
            self.end()

    def wait(self):
        if self.mode == "error":
            raise RuntimeError("called a synchronizing CUDA operation")
        assert not self.is_capturing, "this would spoil the capture, and the generator"


@pytest.fixture
def card(monkeypatch):
    card, cuda = Card(), MagicMock()
    cuda.stream, cuda.graph, cuda.graph_pool_handle = nullcontext, card.graph, count().__next__
    cuda.CUDAGraph().capture_begin, cuda.CUDAGraph().capture_end = card.begin, card.end
    cuda.get_sync_debug_mode = lambda: card.mode
    cuda.set_sync_debug_mode = lambda mode: setattr(card, "mode", mode)
    monkeypatch.setattr(torch, "cuda", cuda)
    monkeypatch.setattr(
        torch._C, "_cuda_clearCublasWorkspaces", lambda: card.calls.append("clear"), raising=False
    )
    return card


@pytest.fixture(params=["lane", "batched"])
def capture(request, card):
    if request.param == "batched":
        return lambda work: replayable(work, CARD)
    stream = GraphStream(CARD)
    return lambda work: stream.capture(work, warm_up=True)


def test_no_workspace_of_cublas_is_shared_with_another_graph(card, capture):
    capture(lambda: card.calls.append("work"))
    assert card.calls[-6:] == ["work", "clear", "begin", "work", "end", "clear"]


def test_a_model_may_wait_as_long_as_it_is_not_being_captured(card, capture):
    capture(lambda: card.is_capturing or card.wait())


def test_a_draw_on_the_cpu_is_not_captured(card):
    with pytest.raises(RuntimeError, match="draws random numbers on the CPU"):
        GraphStream(CARD).capture(lambda: torch.rand([]) < 0.1, warm_up=False)
    assert not card.is_capturing


def test_a_wait_is_refused_before_cuda_sees_it_and_its_pool_is_not_used_again(card, capture):
    with pytest.raises(RuntimeError, match="synchronizing"):
        capture(card.wait)
    assert (card.mode, card.is_capturing) == (0, False)
    capture(lambda: None)
    assert len(set(card.pools)) == 2
