"""Things that people's modules do. Each factory maps 6 features to 3 classes."""

import random

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint


class Net(nn.Module):
    """Two layers, with `middle(self, hidden)` between them and `setup(self)` in `__init__`."""

    def __init__(self, middle=lambda self, hidden: hidden, setup=lambda self: None):
        super().__init__()
        self.first, self.last, self.middle = nn.Linear(6, 5), nn.Linear(5, 3), middle
        setup(self)

    def forward(self, x):
        return self.last(self.middle(self, self.first(x).tanh()))


def frozen(*shape):
    return nn.Parameter(torch.zeros(*shape), requires_grad=False)


def is_rare(batch):
    """Depends on the data, and holds for no batch that a model is examined on."""
    return bool(batch.isfinite().all()) and len(batch) == 7


def around(layer):
    return nn.Sequential(nn.Linear(6, 5), layer, nn.Tanh(), nn.Linear(5, 3))


def centring(keep, rebinds=False):
    def middle(self, hidden):
        if self.training and rebinds:
            self.mean = 0.7 * self.mean + 0.3 * hidden.mean(0).detach()
        elif self.training:
            self.mean.data.lerp_(hidden.mean(0).detach(), 0.3)
        return hidden - self.mean

    return Net(middle, keep)


def max_norm(self, hidden):
    self.last.weight.data = torch.renorm(self.last.weight.data, 2, 0, 0.5)
    return hidden


def clamped(self, hidden):
    with torch.no_grad():
        self.last.weight.clamp_(-0.46, 0.46)  # beyond any initial weight
    return hidden


def mean_teacher():
    def middle(self, hidden):
        if self.training:
            for ours, student in zip(
                self.teacher.parameters(), self.last.parameters(), strict=True
            ):
                ours.data.lerp_(student.data, 0.2)
        return hidden * self.teacher(hidden.detach()).sigmoid().mean(1, keepdim=True)

    net = Net(middle)
    net.teacher = nn.Linear(5, 3).requires_grad_(False)
    net.teacher.load_state_dict(net.last.state_dict())
    return net


def gradient_mask():
    net, mask = Net(), (torch.rand(5, 6) > 0.5).float()
    net.first.weight.data *= mask
    net.first.weight.register_hook(lambda gradient: gradient * mask)
    return net


def gradient_hook_that_reads_its_weight():
    net = Net()
    net.last.weight.register_hook(lambda gradient: gradient + net.last.weight.detach().sign())
    return net


def hook_after_accumulation():
    def clip(parameter):
        parameter.grad.clamp_(-0.02, 0.02)

    net = Net()
    net.last.weight.register_post_accumulate_grad_hook(clip)
    return net


def backward_hook():
    net = Net()
    net.last.register_full_backward_hook(lambda _, inputs, __: (inputs[0].clamp(-0.01, 0.01),))
    return net


def forward_hook_that_feeds_forward():
    net = Net(lambda self, hidden: hidden + self.taps.pop())
    net.taps = taps = []
    net.first.register_forward_hook(lambda _, __, outputs: taps.append(outputs))
    return net


def lambda_that_holds_the_module():
    net = Net()
    net.extra = nn.Linear(5, 5)
    net.middle = lambda _, hidden: net.extra(hidden)
    return net


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return -gradient


class Folding(nn.Module):
    """Adds a low-rank update into its frozen weight for evaluation, as LoRA layers do."""

    def __init__(self):
        super().__init__()
        self.base, self.is_folded = nn.Linear(6, 3).requires_grad_(False), False
        self.down, self.up = nn.Parameter(torch.randn(2, 6)), nn.Parameter(torch.zeros(3, 2))

    def train(self, mode=True):  # which returns nothing
        super().train(mode)
        if mode == self.is_folded:
            self.base.weight.data += (-1 if mode else 1) * (self.up @ self.down).detach()
            self.is_folded = not mode

    def forward(self, x):
        return self.base(x) + (0 if self.is_folded else x @ self.down.T @ self.up.T)


class FrozenNorm(nn.BatchNorm1d):
    def train(self, mode=True):
        self.requires_grad_(False)
        return super().train(False)


class Recurrent(nn.Module):
    def __init__(self, kind, batch_first=True):
        super().__init__()
        self.rnn, self.last = kind(2, 4, batch_first=batch_first), nn.Linear(4, 3)

    def forward(self, x):
        return self.last(self.rnn(x.view(-1, 3, 2))[0][:, -1])


class Binned(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.table, self.last = nn.Embedding(4, 2, **options), nn.Linear(12, 3)

    def forward(self, x):
        return self.last(self.table((x + 2).clamp(0, 3).long()).flatten(1))


def tied():
    net = Net(lambda self, hidden: self.again(self.extra(hidden).tanh()))
    net.extra, net.again = nn.Linear(5, 5), nn.Linear(5, 5)
    net.again.weight = net.extra.weight
    return net


def pruned():
    net = Net()
    prune.l1_unstructured(net.first, "weight", 0.5)
    return net


def with_layer(middle):
    return Net(middle, lambda self: self.add_module("extra", nn.Linear(5, 5)))


def setting(**values):
    return lambda self: [setattr(self, name, value) for name, value in values.items()]


def remembering(self, hidden):
    self.calls, self.features = self.calls + 1, hidden
    return hidden


def late_warm_up(self, hidden):
    self.steps += self.training
    return hidden * (0.5 if self.steps > 5 else 1)


def late_attribute(self, hidden):
    if self.training and is_rare(hidden):
        self.gain *= 0.5
    return hidden * self.gain


def batch_statistics_behind_zeros():
    net = Net(lambda self, hidden: hidden - hidden.mean(0) if self.training else hidden)
    nn.init.zeros_(net.last.weight)
    return net


# Each must equal the plain loop.
WORKING = {
    "plain": Net,
    "frozen layer": lambda: Net(setup=lambda self: self.first.requires_grad_(False)),
    "frozen running mean": lambda: centring(setting(mean=frozen(5))),
    "buffer running mean": lambda: centring(lambda it: it.register_buffer("mean", torch.zeros(5))),
    "rebound buffer": lambda: centring(lambda it: it.register_buffer("mean", torch.zeros(5)), True),
    "batch norm": lambda: around(nn.BatchNorm1d(5)),
    "cumulative batch norm": lambda: around(nn.BatchNorm1d(5, momentum=None)),
    "frozen batch norm": lambda: around(FrozenNorm(5)),
    "layer norm": lambda: around(nn.LayerNorm(5)),
    "max norm": lambda: Net(max_norm),
    "clamped weights": lambda: Net(clamped),
    "mean teacher": mean_teacher,
    "gradient mask": gradient_mask,
    "gradient hook that reads its weight": gradient_hook_that_reads_its_weight,
    "hook after accumulation": hook_after_accumulation,
    "backward hook": backward_hook,
    "forward hook that feeds forward": forward_hook_that_feeds_forward,
    "lambda that holds the module": lambda_that_holds_the_module,
    "gradient reversal": lambda: Net(lambda _, hidden: Reversed.apply(hidden)),
    "straight through": lambda: Net(lambda _, it: it + (it.clamp(-0.3, 0.3) - it).detach()),
    "weights folded for evaluation": Folding,
    "GRU": lambda: Recurrent(nn.GRU),
    "LSTM": lambda: Recurrent(nn.LSTM),
    "embedding with a norm limit": lambda: Binned(max_norm=0.7),
    "frozen embedding with a limit": lambda: Binned(max_norm=0.7, _freeze=True),
    "padded embedding": lambda: Binned(padding_idx=1),
    "tied weights": tied,
    "pruned": pruned,
    "weight norm": lambda: around(parametrizations.weight_norm(nn.Linear(5, 5))),
    "spectral norm": lambda: around(parametrizations.spectral_norm(nn.Linear(5, 5))),
    "unused layer": lambda: with_layer(lambda _, hidden: hidden),
    "layer used by some batches": lambda: with_layer(
        lambda self, hidden: hidden if self.training and is_rare(hidden) else self.extra(hidden)
    ),
    "reentrant checkpoint": lambda: with_layer(
        lambda self, it: (
            checkpoint(self.extra, it, use_reentrant=True) if self.training else self.extra(it)
        )
    ),
    "input changed in place": lambda: nn.Sequential(nn.LeakyReLU(0.3, inplace=True), Net()),
    "kept activations": lambda: Net(remembering, setting(calls=0)),
    "late warm-up": lambda: Net(late_warm_up, setting(steps=0)),
    "late attribute": lambda: Net(late_attribute, setting(gain=1.0)),
    "batch statistics behind zeros": batch_statistics_behind_zeros,
    "log softmax": lambda: nn.Sequential(Net(), nn.LogSoftmax(1)),
}


def when_training(change):
    return lambda: Net(lambda self, hidden: change(hidden) if self.training else hidden)


# These have no loop to equal, but must repeat and be scored rightly.
RANDOM = {
    "dropout": lambda: around(nn.Dropout(0.2)),
    "noise": when_training(lambda hidden: hidden + 0.1 * torch.randn_like(hidden)),
    "Python's generator": when_training(lambda hidden: hidden * random.uniform(0.5, 1.5)),
    "NumPy's generator": when_training(lambda it: it * np.random.uniform(0.5, 1.5)),  # noqa: NPY002
}


def warm_up(self, hidden):
    self.steps += self.training
    return hidden * min(1, (1 + self.steps) / 50)


def global_counter():
    calls = []

    def middle(self, hidden):
        calls.extend([1] if self.training else [])
        return hidden / (1 + len(calls))

    return Net(middle)


def late_buffer(self, hidden):
    self.seen = hidden.mean(0).detach()
    return hidden


def new_parameter(self, hidden):
    self.last.weight = nn.Parameter(self.last.weight.clamp(-1, 1))
    return hidden


def unfreezing(self, hidden):
    self.first.requires_grad_(False)
    return hidden


def observing(self, hidden):
    self.scale.lerp_(hidden.abs().mean().detach(), 0.1)
    return hidden / self.scale.clone()


class TwoHeads(Net):
    def forward(self, x):
        return (super().forward(x), self.first(x)) if self.training else super().forward(x)


# With the words that must name the cause.
REFUSED = {
    "running mean in an attribute": (lambda: centring(setting(mean=torch.zeros(5))), r"\(mean\)"),
    "unsaved buffer": (
        lambda: centring(lambda it: it.register_buffer("mean", torch.zeros(5), persistent=False)),
        r"state_dict lacks \(mean\)",
    ),
    "warm-up in an attribute": (lambda: Net(warm_up, setting(steps=0)), r"lacks \(steps\)"),
    "generator of its own": (
        lambda: Net(
            lambda self, it: it * self.random.random() if self.training else it,
            setting(random=np.random.default_rng(0)),
        ),
        r"lacks \(random\)",
    ),
    "global counter": (global_counter, "outside the model"),
    "buffer made late": (
        lambda: Net(late_buffer, lambda self: self.register_buffer("seen", None)),
        "resizes seen",
    ),
    "replaced parameter": (lambda: Net(new_parameter), "replaces its parameter last.weight"),
    "frozen on the way": (lambda: Net(unfreezing), "requires_grad of first.bias"),
    "dropout in evaluation": (lambda: Net(lambda _, it: functional.dropout(it)), "random numbers"),
    "observer in evaluation": (
        lambda: Net(observing, lambda self: self.register_buffer("scale", torch.ones(()))),
        "changes scale in evaluation",
    ),
    "batch statistics in evaluation": (
        lambda: around(nn.BatchNorm1d(5, track_running_stats=False)),
        "rest of its batch",
    ),
    "time and batch swapped": (lambda: Recurrent(nn.GRU, batch_first=False), "batch_first"),
    "layers in a list": (
        lambda: Net(lambda self, it: self.layers[0](it), setting(layers=[nn.Linear(5, 5)])),
        "nn.ModuleList",
    ),
    "second head": (TwoHeads, "returns a tuple"),
    "complex weights": (
        lambda: Net(setup=setting(phase=nn.Parameter(torch.ones(2, dtype=torch.cfloat)))),
        "phase is not a dense tensor of real",
    ),
}
