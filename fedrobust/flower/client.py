"""The ClientApp. One node hosts many users, and trains those it is asked for all at once."""

from collections.abc import Callable
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp

from fedrobust._util.arrays import ModelState
from fedrobust.data.federation import SPLITS, Indices
from fedrobust.data.scaling import Scaling
from fedrobust.data.split import ExampleRange, given_sizes
from fedrobust.flower.protocol import decode
from fedrobust.flower.references import refer_to
from fedrobust.training.alone import train_alone
from fedrobust.training.local_step import LocalStep
from fedrobust.training.requests import LocalWork, Plan, Scores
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
        data, model = trainer.federation, trainer.setup.model
        node = ConfigRecord(
            {
                "rank": int(context.node_config.get("partition-id", 0)),
                "fingerprint": data.fingerprint,
                "dataset": data.name,
                "example-shape": list(data.example_shape),
                "classes": data.classes,
                "groups": data.group_count,
                "own-split": data.splits is not None,
                "task": data.task,
                "target-shape": list(data.labels.shape[1:]),
                "vocabulary": data.vocabulary if model.tokens else 0,
                "scaling": [model.scaling.inputs, model.scaling.target],
                "pixel-mean": list(map(float, model.scaling.mean)),
                "pixel-std": list(map(float, model.scaling.std)),
            }
        )
        hosted = {"ids": data.users, "sizes": data.sizes}
        given = given_sizes(data)
        if given is not None:
            hosted["given"] = given
        return _reply(message, hosted=refer_to(**hosted), node=node)

    def disclosable(trainer: Trainer, message: Message) -> tuple[Indices, ExampleRange]:
        users, example_range = _asked(message)
        enough = trainer.count(np.unique(users), example_range) >= min_summed
        return users if enough else users[:0], example_range

    @app.query("totals")
    def take_totals(message: Message, context: Context) -> Message:
        trainer = trainer_for(context)
        totals = trainer.totals(*disclosable(trainer, message))
        return _reply_about(message, trainer, totals=refer_to(**totals._asdict()))

    @app.query("targets")
    def count_targets(message: Message, context: Context) -> Message:
        trainer = trainer_for(context)
        values, counts = trainer.typical_targets(*disclosable(trainer, message))
        return _reply_about(message, trainer, targets=refer_to(values=values, counts=counts))

    @app.query("constant")
    def score_constant(message: Message, context: Context) -> Message:
        trainer = trainer_for(context)
        _prepare(trainer, message)
        answer = _array(message, "constant", "answer")
        scores = trainer.score_constant(answer, *_asked(message), _metrics(message))
        return _reply_about(message, trainer, scores=_record_of(scores))

    @app.query("path")
    def name_path(message: Message, context: Context) -> Message:
        description = _prepare(trainer_for(context), message)
        return _reply(message, node=ConfigRecord({"path": description}))

    @app.evaluate()
    def evaluate(message: Message, context: Context) -> Message:
        trainer = trainer_for(context)
        _prepare(trainer, message)
        model = _read(ModelState, message, "model")
        scores = trainer.score(model, *_asked(message), _metrics(message))
        if "work" in message.content:
            work = _read(LocalWork, message, "work")
            scores = scores._replace(losses=trainer.objective_values(model, *_asked(message), work))
        return _reply_about(message, trainer, scores=_record_of(scores))

    @app.query("counts")
    def count(message: Message, context: Context) -> Message:
        trainer = trainer_for(context)
        _prepare(trainer, message)
        counts = trainer.joint_counts(_read(ModelState, message, "model"), *_asked(message))
        return _reply_about(message, trainer, counts=refer_to(joint=counts.ravel()))

    @app.train()
    def train(message: Message, context: Context) -> Message:
        trainer = trainer_for(context)
        _prepare(trainer, message)
        update = trainer.train(
            _read(ModelState, message, "model"),
            *_asked(message),
            _array(message, "users", "weights"),
            _read(LocalWork, message, "work"),
            _read(LocalStep, message, "step"),
            _array(message, "shared", "penalty_gradient"),
        )
        if "next" in message.content:
            cohort, work = _array(message, "next", "positions"), _read(LocalWork, message, "work")
            trainer.look_ahead(cohort, _asked(message)[1], work)
        change, outcome = refer_to(**update.change._asdict()), refer_to(failed=update.failed)
        return _reply_about(message, trainer, change=change, outcome=outcome)

    @app.train("alone")
    def train_each_alone(message: Message, context: Context) -> Message:
        trainer = trainer_for(context)
        _prepare(trainer, message)
        start, work = _read(ModelState, message, "model"), _read(LocalWork, message, "work")
        step, (users, training) = _read(LocalStep, message, "step"), _asked(message)
        steps = [step._replace(lr=lr) for lr in _array(message, "rounds", "lr").tolist()]
        ranges = {name: _read(ExampleRange, message, f"range-{name}") for name in SPLITS}
        scores: dict[str, list[Scores]] = {name: [] for name in SPLITS}
        failed = np.zeros(len(users), bool)
        for index, user in enumerate(users):
            model, failed[index] = train_alone(trainer, start, user, training, work, steps)
            for name, scored in ranges.items():
                if user in _array(message, "scored", name):
                    scores[name].append(trainer.score(model, user[None], scored, _metrics(message)))
        records = {name: _record_of(Scores.joined(it)) for name, it in scores.items() if it}
        return _reply_about(message, trainer, outcome=refer_to(failed=failed), **records)

    return app


def _metrics(message: Message) -> list[str]:
    record: Any = message.content["metrics"]
    return list(record["texts"])


def _record_of(scores: Scores) -> ArrayRecord:
    return refer_to(loss=scores.losses, **scores.metrics)


def _read(kind: type[Any], message: Message, name: str) -> Any:
    record: Any = message.content[name]
    return decode(kind, record)


def _array(message: Message, record: str, name: str) -> Any:
    """Return None for an array that the message does not have."""
    arrays: Any = message.content.get(record, {})
    return arrays[name].numpy() if name in arrays else None


def _prepare(trainer: Trainer, message: Message) -> str:
    return trainer.prepare(_read(Plan, message, "plan"), _read(Scaling, message, "scaling"))


def _asked(message: Message) -> tuple[Indices, ExampleRange]:
    return _array(message, "users", "positions"), _read(ExampleRange, message, "range")


def _reply_about(message: Message, trainer: Trainer, **records: Any) -> Message:
    ids = trainer.federation.users[_array(message, "users", "positions")]
    return _reply(message, users=refer_to(ids=ids), **records)


def _reply(message: Message, **records: Any) -> Message:
    return Message(RecordDict(records), reply_to=message)
