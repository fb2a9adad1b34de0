"""The ClientApp. One node hosts many users, and trains those it is asked for all at once."""

from collections.abc import Callable
from typing import Any

import numpy as np
from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp

from fedrobust._util.arrays import ModelState
from fedrobust.data.federation import Indices
from fedrobust.data.scaling import Scaling
from fedrobust.data.split import ExampleRange, given_sizes
from fedrobust.flower.protocol import decode, encode
from fedrobust.training.local_step import LocalStep
from fedrobust.training.requests import LocalWork, Plan
from fedrobust.training.trainer import Trainer


def client_app(trainer_for: Callable[[Context], Trainer], min_summed: int = 0) -> ClientApp:
    """Build the app around a function that gives a node's trainer.

    Every message brings all that its answer depends on, so a node may restart between any two.
    It withholds the totals of under `min_summed` examples, which would give them away.
    """
    app = ClientApp()

    @app.query("users")
    def describe(message: Message, context: Context) -> Message:
        trainer = trainer_for(context)
        data = trainer.federation
        node = ConfigRecord(
            {
                "rank": int(context.node_config.get("partition-id", 0)),
                "fingerprint": data.fingerprint,
                "dataset": data.name,
                "example-shape": list(data.example_shape),
                "classes": data.classes,
                "groups": data.group_count,
                "own-split": data.splits is not None,
                "scaling": list(trainer.setup.model.scaling),
            }
        )
        hosted = {"ids": data.users, "sizes": data.sizes}
        given = given_sizes(data)
        if given is not None:
            hosted["given"] = given
        return _reply(message, hosted=encode(**hosted), node=node)

    def disclosable(trainer: Trainer, message: Message) -> tuple[Indices, ExampleRange]:
        users, example_range = _asked(message)
        enough = trainer.count(np.unique(users), example_range) >= min_summed
        return users if enough else users[:0], example_range

    @app.query("totals")
    def take_totals(message: Message, context: Context) -> Message:
        trainer = trainer_for(context)
        totals = trainer.totals(*disclosable(trainer, message))
        return _reply_about(message, trainer, totals=encode(**totals._asdict()))

    @app.query("targets")
    def count_targets(message: Message, context: Context) -> Message:
        trainer = trainer_for(context)
        values, counts = trainer.typical_targets(*disclosable(trainer, message))
        return _reply_about(message, trainer, targets=encode(values=values, counts=counts))

    @app.query("constant")
    def score_constant(message: Message, context: Context) -> Message:
        trainer = trainer_for(context)
        prediction = message.content.array_records["constant"]["prediction"].numpy().item()
        errors = trainer.constant_errors(prediction, *_asked(message))
        return _reply_about(message, trainer, scores=encode(errors=errors))

    @app.query("path")
    def name_path(message: Message, context: Context) -> Message:
        description = _prepare(trainer_for(context), message)
        return _reply(message, node=ConfigRecord({"path": description}))

    @app.evaluate()
    def evaluate(message: Message, context: Context) -> Message:
        trainer = trainer_for(context)
        _prepare(trainer, message)
        model = _read(ModelState, message, "model")
        scores = trainer.score(model, *_asked(message))
        if "work" in message.content:
            work = _read(LocalWork, message, "work")
            scores = scores._replace(losses=trainer.objective_values(model, *_asked(message), work))
        return _reply_about(message, trainer, scores=encode(**scores._asdict()))

    @app.query("counts")
    def count(message: Message, context: Context) -> Message:
        trainer = trainer_for(context)
        _prepare(trainer, message)
        counts = trainer.joint_counts(_read(ModelState, message, "model"), *_asked(message))
        return _reply_about(message, trainer, counts=encode(joint=counts.ravel()))

    @app.train()
    def train(message: Message, context: Context) -> Message:
        trainer = trainer_for(context)
        _prepare(trainer, message)
        weights = message.content.array_records["users"].get("weights")
        shared = message.content.array_records.get("shared")
        update = trainer.train(
            _read(ModelState, message, "model"),
            *_asked(message),
            weights.numpy() if weights else None,
            _read(LocalWork, message, "work"),
            _read(LocalStep, message, "step"),
            shared["penalty_gradient"].numpy() if shared else None,
        )
        change, outcome = encode(**update.change._asdict()), encode(failed=update.failed)
        return _reply_about(message, trainer, change=change, outcome=outcome)

    return app


def _read(kind: type[Any], message: Message, name: str) -> Any:
    record: Any = message.content[name]
    return decode(kind, record)


def _prepare(trainer: Trainer, message: Message) -> str:
    return trainer.prepare(_read(Plan, message, "plan"), _read(Scaling, message, "scaling"))


def _asked(message: Message) -> tuple[Indices, ExampleRange]:
    users = message.content.array_records["users"]["positions"].numpy()
    return users, _read(ExampleRange, message, "range")


def _reply_about(message: Message, trainer: Trainer, **records: Any) -> Message:
    ids = trainer.federation.users[_asked(message)[0]]
    return _reply(message, users=encode(ids=ids), **records)


def _reply(message: Message, **records: Any) -> Message:
    return Message(RecordDict(records), reply_to=message)
