"""The software and hardware behind a result."""

import platform
import re
from importlib.metadata import version
from pathlib import Path

import torch

from fedrobust._util.version import __version__
from fedrobust.runtime.gpus import local_gpus
from fedrobust.runtime.placement import usable_cores


def versions() -> dict[str, str]:
    packages = ("flwr", "ray", "torch", "numba", "numpy")
    return {"python": platform.python_version(), "fedrobust": __version__} | {
        name: version(name) for name in packages
    }


def hardware(device: str) -> dict[str, object]:
    cpuinfo = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": named[1] if named else platform.processor(),
        "cores": usable_cores(),
        "gpu": torch.cuda.get_device_name() if device == "cuda" and local_gpus().usable else None,
    }
