"""The ClientApp. One node hosts many users, and trains those it is asked for all at once."""

from collections.abc import Callable
from typing import Any

import numpy as np
from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp

from fedrobust.data.federation import Indices
from fedrobust.data.scaling import Scaling, pixel_totals
from fedrobust.flower.protocol import decode, encode
from fedrobust.models.state import ModelState
from fedrobust.training.trainer import LocalWork, Trainer


def client_app(trainer_for: Callable[[Context], Trainer]) -> ClientApp:
    """Build the app around a function that gives a node's trainer.

    Every message brings all that its answer depends on, so a node may restart between any two.
    """
    app = ClientApp()

    @app.query("users")
    def describe(message: Message, context: Context) -> Message:
        federation = trainer_for(context).federation
        node = ConfigRecord(
            {
                "rank": int(context.node_config.get("partition-id", 0)),
                "fingerprint": federation.fingerprint,
                "dataset": federation.name,
                "example-shape": list(federation.example_shape),
                "classes": federation.classes,
                "needs-scaling": bool(federation.features.dtype == np.uint8),
            }
        )
        return _reply(
            message, hosted=encode(ids=federation.users, sizes=federation.sizes), node=node
        )

    @app.query("pixels")
    def total_pixels(message: Message, context: Context) -> Message:
        totals = pixel_totals(trainer_for(context).federation, _users(message))
        return _reply(message, totals=encode(**totals._asdict()))

    @app.query("path")
    def name_path(message: Message, context: Context) -> Message:
        description = trainer_for(context).prepare(_scaling(message))
        return _reply(message, node=ConfigRecord({"path": description}))

    @app.evaluate()
    def evaluate(message: Message, context: Context) -> Message:
        trainer = trainer_for(context)
        trainer.prepare(_scaling(message))
        scores = trainer.score(_model(message), _users(message))
        return _reply(message, scores=encode(**scores._asdict()))

    @app.train()
    def train(message: Message, context: Context) -> Message:
        trainer = trainer_for(context)
        trainer.prepare(_scaling(message))
        weights = message.content.array_records["users"]["weights"].numpy()
        work: dict[str, Any] = dict(message.content.config_records["work"])
        update = trainer.train(_model(message), _users(message), weights, LocalWork(**work))
        change = encode(**update.change._asdict())
        return _reply(message, change=change, outcome=encode(failed=update.failed))

    return app


def _users(message: Message) -> Indices:
    return message.content.array_records["users"]["positions"].numpy()


def _model(message: Message) -> ModelState:
    return decode(ModelState, message.content.array_records["model"])


def _scaling(message: Message) -> Scaling:
    return decode(Scaling, message.content.array_records["scaling"])


def _reply(message: Message, **records: Any) -> Message:
    return Message(RecordDict(records), reply_to=message)
