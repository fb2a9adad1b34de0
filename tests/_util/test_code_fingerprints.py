"""Edits to users' code are noticed, and nothing else is."""

import os
import subprocess
import sys

import pytest
import torch
from torch import nn

import fedrobust as fr
from fedrobust._util.code_fingerprints import code_fingerprint
from fedrobust._util.user_code import load_definition
from tests.support.data import random_federation
from tests.support.runs import quietly

NOTEBOOK = """
import argparse, dataclasses, functools, math, numpy, torch
from torch import nn
import torch.nn.functional as F
SCALE, CONFIG, LOG, calls = 11, {"shift": 12}, [], 0
ARGS = argparse.Namespace(gain=13, rounds=5)
OFFSET = torch.full((1,), 14.0)
GRAPH, SQUASH = torch.eye(2).to_sparse() * 29, numpy.tanh
SMOOTH = nn.CrossEntropyLoss(label_smoothing=0.15)
def unused(): return 99
@functools.cache
def cached(): return 16
@torch.no_grad()
def decorated(): return 17
def helper(x, power=18):
    return x if power in {"a", "b", "c"} else helper(x, "a") * 19
@dataclasses.dataclass
class Options:
    slope: int = 20
class Base(nn.Module):
    bias = 21
    @property
    def extra(self): return 22
    @staticmethod
    def fixed(): return 23
class Inner(nn.Module):
    def forward(self, x): return x.sum(dim=1, keepdim=True) * 24
class Net(Base):
    def __init__(self, width, activation):
        super().__init__()
        self.width, self.activation, self.options, self.seen = width, activation, Options(), 0
        self.layers, self.squash = nn.Sequential(Inner()), lambda x: x / 25
    def forward(self, x):
        global calls
        calls += 1
        self.seen += 1
        LOG.append(len(x))
        try:
            y = self.squash(self.activation(self.layers(x))) * self.width * self.options.slope
        except KeyError:
            y = SMOOTH(x, x) + GRAPH + SQUASH(x)
        parts = [part + 26 for part in (cached(), decorated(), self.bias, self.extra)]
        return helper(y) * SCALE + CONFIG["shift"] + ARGS.gain + OFFSET + math.floor(sum(parts))
model = Net(27, F.relu)
model.layers.register_forward_hook(lambda _, x, y: y * 28)
"""


def defined(source):
    exec(source, cell := {})
    return cell["model"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        *((str(number), str(number + 50)) for number in range(11, 30)),
        ("F.relu", "F.gelu"),
        ("numpy.tanh", "numpy.exp"),
        ("math.floor", "math.ceil"),
        ("keepdim=", "keepdims="),
        ("KeyError", "OSError"),
        ("y) * SCALE", "y) / SCALE"),
    ],
)
def test_an_edit_to_anything_that_the_code_uses_is_noticed(old, new):
    edited = NOTEBOOK.replace(old, new)
    assert code_fingerprint(defined(edited)) != code_fingerprint(defined(NOTEBOOK))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("SCALE, CONFIG", "\n\n# a comment\nSCALE, CONFIG"),
        ("        global calls", '        """A docstring."""\n        global calls'),
        ("class Net(Base):", 'class Net(Base):\n    """A docstring."""'),
        ("append(len(x))", "append(\n            len(x)\n        )\n        pass"),
        ("return 99", "return 98"),
        ("rounds=5", "rounds=6"),
        ("y * 28)", "y * 28)\nmodel.eval()(torch.ones(2, 3))"),
    ],
)
def test_comments_layout_unused_code_and_having_run_do_not_count(old, new):
    assert old in NOTEBOOK
    edited = NOTEBOOK.replace(old, new)
    assert code_fingerprint(defined(edited)) == code_fingerprint(defined(NOTEBOOK))


def test_libraries_do_not_count(monkeypatch):
    assert code_fingerprint([nn.TransformerEncoderLayer(4, 2), fr.MinMax(), nn.L1Loss()]) is None
    before, model = code_fingerprint(defined(NOTEBOOK)), defined(NOTEBOOK)
    monkeypatch.setattr(nn.Sequential, "forward", nn.Identity.forward)
    model.added_by_a_release = model.layers.added_by_a_release = 1
    assert code_fingerprint(model) == before


def test_it_is_the_same_in_another_process():
    script = f"""{NOTEBOOK}
from fedrobust._util.code_fingerprints import code_fingerprint
print(code_fingerprint(model))"""
    environment = os.environ | {"PYTHONHASHSEED": "1"}
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert printed.strip() == code_fingerprint(defined(NOTEBOOK))


def test_neighbour_files_count_and_the_folder_does_not(tmp_path, monkeypatch):
    def fingerprint_in(folder, early=1, late=1, unused=1):
        files = {
            "main.py": "import pathlib, near.early\nHERE = pathlib.Path(__file__).parent\n"
            "def loss():\n    from late import g\n    return near.early.f(HERE) + g()",
            "near/__init__.py": "",
            "near/early.py": f"def f(_): return {early}\ndef other(): return {unused}",
            "late.py": f"def g(): return {late}",
        }
        (tmp_path / folder / "near").mkdir(parents=True)
        for name, text in files.items():
            (tmp_path / folder / name).write_text(text)
        with monkeypatch.context() as patch:
            patch.setattr(sys, "path", sys.path.copy())
            found = code_fingerprint(load_definition(f"{tmp_path / folder}/main.py", "loss"))
        for name in ("near", "near.early", "late"):
            sys.modules.pop(name, None)
        return found

    first = fingerprint_in("a")
    assert fingerprint_in("moved", unused=2) == first
    assert first not in (fingerprint_in("b", early=2), fingerprint_in("c", late=2))


def test_a_resume_refuses_edited_code_and_follows_a_moved_file(tmp_path, no_report):
    source = """import torch, fedrobust
class Net(torch.nn.Linear):
    def __init__(self): super().__init__(6, 3)
    def forward(self, x): return super().forward(x) * 11
class Rule(fedrobust.Aggregator):
    def weights(self, cohort): return cohort.sizes + 12
def loss(outputs, labels): return torch.nn.functional.cross_entropy(outputs, labels) / 13
"""

    def run(folder, text):
        (file := tmp_path / folder / "own.py").parent.mkdir(exist_ok=True)
        file.write_text(text)
        options = {"loss": f"{file}:loss", "out": tmp_path / "run", "resume": True, "rounds": 1}
        return quietly(random_federation([8] * 8), f"{file}:Net", f"{file}:Rule", **options)

    first = run("a", source)
    for number, culprit in (("11", "model_code"), ("12", "the code of"), ("13", "loss_code")):
        with pytest.raises(fr.InputError, match=culprit):
            run("a", source.replace(number, "2"))
    moved = run("b", f"# moved\n{source}")
    assert moved.summary == first.summary
    assert torch.equal(moved.model.weight, first.model.weight)
