import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

# Both must come before Flower and Triton are imported.
os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def private_cache_and_no_data_host(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDROBUST_CACHE", str(tmp_path / "cache"))
    for name in ("FEMNIST", "MNIST", "FASHION_MNIST", "ADULT"):
        monkeypatch.setenv(f"FEDROBUST_{name}_URL", "no-host:")


@pytest.fixture
def offline(monkeypatch):
    """No mirror is set, and FEMNIST's own address leads nowhere. Not for subprocesses."""
    monkeypatch.setattr("fedrobust.data.named.FEMNIST_URL", "no-host:")
    monkeypatch.delenv("FEDROBUST_FEMNIST_URL")


def local_copy(name):
    path = Path(__file__).parents[2] / "shared/data" / name
    if not path.exists():
        pytest.skip(f"needs a local copy of {name}")
    return path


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
