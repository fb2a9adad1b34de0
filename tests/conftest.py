import copy
import gc
import os
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings

from fedrobust.data.glyphs import generate_glyphs
from tests.support.data import handwriting
from tests.support.files import local_copy
from tests.support.startup import sitecustomize

# Both must come before Flower and Triton are imported.
os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

if find_spec("triton"):
    from triton.runtime.interpreter import InterpreterOptions, interpreter_builder

    # Half of the interpreter's time went to overflow checks, whose results it then ignores.
    interpreter_builder.options = InterpreterOptions(sanitize_overflow=False)

# Importing it has set up this process. This makes the children import it too.
search_path = [str(Path(sitecustomize.__file__).parent), os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, search_path))

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Put the long tests first, so that the workers end together.

    One worker takes all of a file's quick tests, which share fixtures and compiled shapes.
    """
    for item in items:
        if not (item.get_closest_marker("slow") or item.get_closest_marker("xdist_group")):
            item.add_marker(pytest.mark.xdist_group(item.nodeid.partition("::")[0]))
    items.sort(
        key=lambda item: (
            not item.get_closest_marker("slow"),
            not item.nodeid.startswith(("tests/runtime/", "tests/flower/", "tests/training/")),
        )
    )


@pytest.fixture(autouse=True, scope="module")
def quick_garbage_collection():
    """Flower collects garbage for each array it frees, and would walk every library's objects."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def private_cache_and_no_data_host(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDROBUST_CACHE", str(tmp_path / "cache"))
    for name in ("FEMNIST", "MNIST", "FASHION_MNIST", "ADULT", "SHAKESPEARE", "CIFAR10", "HEART"):
        monkeypatch.setenv(f"FEDROBUST_{name}_URL", "no-host:")


@pytest.fixture
def offline(monkeypatch):
    """No mirror is set, and FEMNIST's own address leads nowhere. Not for subprocesses."""
    monkeypatch.setattr("fedrobust.data.named.FEMNIST_URL", "no-host:")
    monkeypatch.delenv("FEDROBUST_FEMNIST_URL")


@pytest.fixture(scope="session")
def real_writers():
    return local_copy("femnist_1730.npz")


@pytest.fixture(scope="session")
def real_adult():
    return local_copy("adult")


@pytest.fixture
def no_report(monkeypatch):
    """Only to save time."""
    monkeypatch.setattr("fedrobust.simulation.launch._report", lambda *_: None)


@pytest.fixture
def no_kernels(monkeypatch):
    """As without a compiler, which takes seconds for each new shape. Not for subprocesses."""

    def missing(_):
        raise ImportError("this test has no compiler")

    monkeypatch.setattr("fedrobust.training.paths.select._fused_path", missing)


@pytest.fixture
def checkpoint_every_round(monkeypatch):
    monkeypatch.setattr("fedrobust.simulation.scheduler.SECONDS_BETWEEN_CHECKPOINTS", 0)
    monkeypatch.setattr("fedrobust.simulation.scheduler.TRAINING_PER_CHECKPOINT_COST", 0)


@pytest.fixture(scope="session")
def glyphs():
    return generate_glyphs()


@pytest.fixture
def glyphs_generated_once(glyphs, monkeypatch):
    monkeypatch.setattr("fedrobust.data.glyphs.generate_glyphs", lambda: copy.deepcopy(glyphs))


@pytest.fixture
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def archive(in_tmp_path):
    """The name of a small FEMNIST-like file in the current folder."""
    np.savez("hand.npz", **handwriting())
    return "hand.npz"
