"""The ClientApp, the Strategy, the round loop and the Grid. The only importer of Flower."""

import os

# Flower reads these when it is imported, and would otherwise contact its makers' servers.
os.environ.setdefault("FLWR_TELEMETRY_ENABLED", "0")
os.environ.setdefault("FLWR_DISABLE_UPDATE_CHECK", "1")
