"""The deployable ClientApp: which users and which device a SuperNode serves.

Node config: `data`, a file of this node's own users; or else `partition-id` and `num-partitions`,
to take a share of the run's data. Optionally `device`.
"""

from functools import lru_cache

import numpy as np
from flwr.app import Context

from fedrobust.data.sources import load
from fedrobust.errors import InputError
from fedrobust.flower.client import client_app
from fedrobust.runtime.placement import resolve_device
from fedrobust.simulation.prepare import prepare
from fedrobust.training.trainer import Trainer, TrainerSetup

MIN_EXAMPLES_SUMMED = 5


@lru_cache(maxsize=8)
def _trainer(
    data: str,
    share: int,
    shares: int,
    model: str,
    classes: int,
    device: str,
) -> Trainer:
    federation = load(data)
    if share >= len(federation.users):
        raise InputError(f"{len(federation.users)} users are too few for {shares} nodes")
    federation = federation.select(np.arange(share, len(federation.users), shares))
    prepared = prepare(federation, model, outputs=classes)
    return Trainer(prepared.data, TrainerSetup(prepared.match, resolve_device(device)))


def trainer_for(context: Context) -> Trainer:
    node, run = context.node_config, context.run_config
    has_own_data = "data" in node
    return _trainer(
        str(node["data"] if has_own_data else run["data"]),
        0 if has_own_data else int(node.get("partition-id", 0)),
        1 if has_own_data else int(node.get("num-partitions", 1)),
        str(run["model"]),
        int(run["classes"]),
        str(node.get("device", "auto")),
    )


app = client_app(trainer_for, MIN_EXAMPLES_SUMMED)
