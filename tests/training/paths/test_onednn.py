"""Products through oneDNN, against PyTorch's own in float64. They run on any CPU that has it."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from fedrobust.models.state import read_state
from fedrobust.training.paths import onednn
from fedrobust.training.paths.loop import LoopPath
from tests.support.data import random_federation
from tests.support.oracles import assert_matches_textbook, build_path, schedule_for
from tests.support.runs import flat, quietly

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")

FORMS = {
    "linear": functional.linear,
    "no bias": lambda x, weight, bias: functional.linear(x, weight) + bias,
    "operator": lambda x, weight, bias: x @ weight.T + bias,
    "matmul": lambda x, weight, bias: torch.matmul(x, weight.T.contiguous()) + bias,
    "addmm": lambda x, weight, bias: torch.addmm(bias, x.flatten(0, 1), weight.T),
    "strided": lambda x, weight, bias: functional.linear(x[..., ::2], weight[::2, ::2], bias[::2]),
    "expanded": lambda x, weight, bias: functional.linear(x[:1].expand_as(x), weight, bias),
}


@pytest.fixture
def products(monkeypatch):
    """Take every product for large, and list those that reach oneDNN."""
    seen, product = [], onednn._product
    monkeypatch.setattr(onednn, "SMALLEST_PRODUCT", 1)
    monkeypatch.setattr(onednn, "SMALLEST_WEIGHT", 1)
    monkeypatch.setattr(onednn, "NARROWEST_SIDE", 1)
    monkeypatch.setattr(onednn, "_product", lambda *it: seen.append(it) or product(*it))
    return seen


@given(
    st.sampled_from(sorted(FORMS)),
    st.tuples(*[st.integers(1, 20)] * 3),
    st.sets(st.integers(0, 2), min_size=1),
)
def test_values_and_gradients_of_each_form(products, form, sizes, trained):
    (rows, inputs, outputs), random = sizes, torch.Generator().manual_seed(0)
    shapes = (2, rows, inputs), (outputs, inputs), (outputs,)
    values = [torch.randn(shape, generator=random) for shape in shapes]

    def outcomes(dtype):
        leaves = [it.to(dtype).requires_grad_(at in trained) for at, it in enumerate(values)]
        with onednn._LargeProducts():
            y = FORMS[form](*leaves).mul_(2)
        wanted = [leaves[at] for at in trained]
        of_sum = torch.autograd.grad(y.sum(), wanted, retain_graph=True)
        return y, *of_sum, *torch.autograd.grad(y.square().mean(), wanted)

    products.clear()
    expected = outcomes(torch.float64)
    assert not products
    for ours, theirs in zip(outcomes(torch.float32), expected, strict=True):
        torch.testing.assert_close(ours.double(), theirs, rtol=1e-4, atol=1e-4)
    assert products


def test_a_gradient_can_be_differentiated_again(products):
    def curvature(dtype):
        torch.manual_seed(0)
        layer, x = nn.Linear(5, 7).to(dtype), torch.randn(3, 5).to(dtype).requires_grad_()
        with onednn._LargeProducts():
            (slope,) = torch.autograd.grad(layer(x).tanh().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), layer.weight)[0]

    torch.testing.assert_close(curvature(torch.float32), curvature(torch.float64).float())
    assert products


def test_what_onednn_does_not_cover_is_left_to_pytorch(products):
    x, weight = torch.ones(4, 3), torch.ones(3, 3)
    with onednn._LargeProducts():
        assert torch.addmm(x, x, weight).eq(4).all()
        assert torch.addmm(x[0], x, weight, alpha=2).eq(7).all()
        assert (x @ weight.expand(2, 3, 3)).shape == (2, 4, 3)
        assert (x @ x[0]).shape == (4,)
        assert functional.linear(x[:0], weight).shape == (0, 3)
        with torch.autocast("cpu", torch.bfloat16):
            assert functional.linear(x, weight).dtype == torch.bfloat16
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            weight @ x
    assert not products


def test_activation_checkpoints_and_function_transforms_keep_their_results(products):
    torch.manual_seed(0)
    layer, x = nn.Linear(6, 6), torch.randn(6, 6, requires_grad=True)

    def outcomes():
        y = checkpoint(lambda it: layer(it).tanh(), x, use_reentrant=False)
        return y, torch.func.jvp(layer, (x,), (x,))[1]

    with onednn._LargeProducts():
        ours = outcomes()
    for found, expected in zip(ours, outcomes(), strict=True):
        gradients = (torch.autograd.grad(it.sum(), (x, layer.weight)) for it in (found, expected))
        torch.testing.assert_close(*gradients)


class PaddedEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(8, 2, 24, dropout=0, batch_first=True)
        self.encoder, self.out = nn.TransformerEncoder(layer, 1), nn.Linear(8, 3)

    def forward(self, x):
        padding = torch.arange(5) >= 2 + 3 * (x[:, :1, 0] > 0)
        return self.out(self.encoder(x, src_key_padding_mask=padding).mean(1))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_an_encoder_scores_padded_rows_as_on_the_plain_loop(products):
    torch.manual_seed(0)
    module, data = PaddedEncoder(), random_federation([12], (5, 8))
    paths = (build_path(kind, module, data, 4) for kind in (onednn.OneDnnPath, LoopPath))
    ours, plain = (next(it.logits(read_state(module), torch.arange(12))) for it in paths)
    torch.testing.assert_close(ours, plain)


def test_a_transformer_trains_as_in_a_plain_loop(products):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(8, 2, 24, dropout=0, batch_first=True)
    module = nn.Sequential(layer, nn.Flatten(), nn.Linear(40, 3))
    data = random_federation([1, 9, 4], (5, 8))
    path = build_path(onednn.OneDnnPath, module, data, 4)
    assert_matches_textbook(path, module, data, schedule_for(data, 4, momentum=0.5), 1e-4)
    assert products


def test_a_large_frozen_layer_takes_this_path_where_mkl_is_slow(monkeypatch):
    def network():
        layers = nn.Linear(6, 600), nn.Dropout(), nn.Linear(600, 600).requires_grad_(False)
        return nn.Sequential(*layers, nn.Tanh(), nn.Linear(600, 3))

    def run(is_slow, **options):
        monkeypatch.setattr(onednn, "mkl_is_slow_here", lambda: is_slow)
        data = random_federation([100] * 4)
        return quietly(data, network, users_per_round=2, batch_size=64, device="cpu", **options)

    ours, again, plain = run(True), run(True), run(False)
    assert ours.summary["training_path"].startswith("per-user loop with oneDNN, float32")
    assert np.array_equal(flat(ours.model), flat(again.model))
    assert flat(ours.model) == pytest.approx(flat(plain.model), abs=1e-5)
    for other in (plain, run(True, precision="bf16")):
        assert "oneDNN" not in other.summary["training_path"]
