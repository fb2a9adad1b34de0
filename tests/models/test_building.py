"""Built-in models, and models from files."""

import numpy as np
import pytest

import fedrobust as fr
from tests.support.data import random_federation
from tests.support.runs import quietly

pytestmark = pytest.mark.usefixtures("no_kernels")

RANDOM = np.random.default_rng(0)
X, OWNERS = RANDOM.normal(size=(240, 6)), np.arange(240) // 20


@pytest.mark.parametrize("marker", ["__init__.py", "README"])
def test_a_model_file_may_import_from_its_package(tmp_path, marker):
    (package := tmp_path / f"nets_{len(marker)}").mkdir()
    (package / marker).touch()
    (package / "parts.py").write_text("WIDTH = 7\n")
    source = "from torch import nn\nfrom .parts import WIDTH\nbuild = lambda: nn.Linear(6, WIDTH)\n"
    (package / "net.py").write_text(source)
    assert quietly(random_federation([9] * 8), f"{package}/net.py:build").model.out_features == 7
    (package / "parts.py").write_text("WIDTH = 11\n")
    assert quietly(random_federation([9] * 8), f"{package}/net.py:build").model.out_features == 11


def test_the_linear_model_learns_that_a_class_is_rare():
    result = quietly(fr.Federation.from_arrays(X, X[:, 0] > 1.2, OWNERS), rounds=100, lr=0.5)
    assert result.summary["mean_error"] < result.summary["constant"]["mean_error"] / 2
