"""Federated learning simulation with distributionally robust aggregation.

`simulation/` plans and carries out runs, and `flower/server.py` shows one round.
"""

import os
import sys

import lazy_loader

from fedrobust._util.version import __version__ as __version__

# At once, so that the name means the function whether or not its package has been used.
from fedrobust.report import report as report

# So that a card runs as many streams side by side as there are lanes. CUDA reads it as it starts.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")

# Flower would otherwise contact its makers' servers. It reads the first variable only once, when
# it is imported, which may have happened already.
os.environ.setdefault("FLWR_TELEMETRY_ENABLED", "0")
os.environ.setdefault("FLWR_DISABLE_UPDATE_CHECK", "1")
if _telemetry := sys.modules.get("flwr.supercore.telemetry"):
    _telemetry.FLWR_TELEMETRY_ENABLED = os.environ["FLWR_TELEMETRY_ENABLED"]  # type: ignore[attr-defined]

# So that `import fedrobust` and `--help` load neither PyTorch nor Ray. See `__init__.pyi`.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
