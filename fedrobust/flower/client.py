"""The ClientApp. One node hosts many users, and trains those it is asked for all at once."""

from collections.abc import Callable
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp

from fedrobust._util.arrays import ModelState
from fedrobust._util.devices import to_host
from fedrobust._util.indices import Indices
from fedrobust.algorithms.base import LocalAlgorithm
from fedrobust.data.corruption import Corruption
from fedrobust.data.scaling import Scaling
from fedrobust.data.split import ExampleRange, given_sizes
from fedrobust.flower.protocol import decode
from fedrobust.flower.references import refer_to
from fedrobust.flower.user_states import keep_on_node, record_of, states_on_node
from fedrobust.training import evaluation
from fedrobust.training.alone import own_models
from fedrobust.training.corrupted import Victims
from fedrobust.training.local_step import LocalStep
from fedrobust.training.local_users import Assignment, KeptStates, weighted_sums
from fedrobust.training.requests import LocalWork, Plan, Scores, UpdateTransform
from fedrobust.training.trainer import Trainer
from fedrobust.training.updates import AlgorithmInputs, train_cohort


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
                "user-groups": data.user_groups is not None,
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
        if data.user_groups is not None:
            hosted["groups"] = data.user_groups
        return _reply(message, hosted=refer_to(**hosted), node=node)

    def disclosable(trainer: Trainer, message: Message) -> tuple[Indices, ExampleRange]:
        users, example_range = _asked(message)
        enough = trainer.hosted.count(np.unique(users), example_range) >= min_summed
        return users if enough else users[:0], example_range

    @app.query("totals")
    def take_totals(message: Message, context: Context) -> Message:
        trainer = trainer_for(context)
        totals = trainer.hosted.totals(*disclosable(trainer, message))
        return _reply_about(message, trainer, totals=refer_to(**totals._asdict()))

    @app.query("targets")
    def count_targets(message: Message, context: Context) -> Message:
        trainer = trainer_for(context)
        users, example_range = disclosable(trainer, message)
        values, counts = trainer.hosted.typical_targets(users, example_range, trainer.loss)
        return _reply_about(message, trainer, targets=refer_to(values=values, counts=counts))

    @app.query("constant")
    def score_constant(message: Message, context: Context) -> Message:
        trainer = trainer_for(context)
        _prepare(trainer, message)
        answer = _array(message, "constant", "answer")
        scores = evaluation.score_constant(trainer, answer, *_asked(message), _metrics(message))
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
        scores = evaluation.score(trainer, model, *_asked(message), _metrics(message))
        if "work" in message.content:
            work = _read(LocalWork, message, "work")
            values = evaluation.objective_values(trainer, model, *_asked(message), work)
            scores = scores._replace(losses=values)
        return _reply_about(message, trainer, scores=_record_of(scores))

    @app.query("counts")
    def count(message: Message, context: Context) -> Message:
        trainer = trainer_for(context)
        _prepare(trainer, message)
        model = _read(ModelState, message, "model")
        counts = evaluation.counts_by_group(trainer, model, *_asked(message))
        return _reply_about(message, trainer, counts=refer_to(joint=counts.ravel()))

    @app.train()
    def train(message: Message, context: Context) -> Message:
        trainer = trainer_for(context)
        _prepare(trainer, message)
        assignment, local = _assignment(message), None
        if "algorithm" in message.content:
            means = {
                name: it.numpy() for name, it in message.content.array_records["means"].items()
            }
            local = AlgorithmInputs(*_algorithm(trainer, message, context), means)
        transform = UpdateTransform(_array(message, "users", "scales"))
        if limits := message.content.get("updates"):
            transform = transform._replace(**limits)
        weights = _array(message, "users", "weights")
        update, kept = train_cohort(trainer, assignment, weights, transform, local)
        if "next" in message.content:
            cohort = _array(message, "next", "positions")
            trainer.look_ahead(cohort, assignment.example_range, assignment.work)
        norms = {} if update.norms is None else {"norms": update.norms}
        records = {
            "change": refer_to(**update.change._asdict()),
            "outcome": refer_to(failed=update.failed, **norms),
        }
        if local:
            users, failed = assignment.users, to_host(update.failed)
            records["kept"] = record_of(keep_on_node(message, context, users, kept, failed))
        return _reply_about(message, trainer, **records)

    @app.query("states")
    def add_up_states(message: Message, context: Context) -> Message:
        trainer = trainer_for(context)
        algorithm, kept = _algorithm(trainer, message, context)
        sums = weighted_sums(kept, _array(message, "users", "weights"), algorithm.averaged)
        return _reply_about(message, trainer, sums=refer_to(**sums))

    @app.evaluate("alone")
    def score_own_models(message: Message, context: Context) -> Message:
        trainer = trainer_for(context)
        _prepare(trainer, message)
        assignment, (algorithm, kept) = _assignment(message), _algorithm(trainer, message, context)
        first = algorithm.start if message.content["alone"]["at-start"] else algorithm.personalize
        rates = _array(message, "rounds", "lr").tolist()
        models = own_models(trainer, assignment, algorithm, kept, first, rates)
        scored = {name: it.numpy() for name, it in message.content.array_records["scored"].items()}
        ranges = {name: _read(ExampleRange, message, f"range-{name}") for name in scored}
        scores: dict[str, list[Scores]] = {name: [] for name in scored}
        failed, metrics = np.zeros(len(assignment.users), bool), _metrics(message)
        for index, (model, has_failed) in enumerate(models):
            user, failed[index] = assignment.users[index : index + 1], has_failed
            for name in (name for name in scored if scored[name][index]):
                scores[name].append(evaluation.score(trainer, model, user, ranges[name], metrics))
        records = {name: _record_of(Scores.joined(it)) for name, it in scores.items() if it}
        return _reply_about(message, trainer, outcome=refer_to(failed=failed), **records)

    return app


def _assignment(message: Message) -> Assignment:
    return Assignment(
        _read(ModelState, message, "model"),
        *_asked(message),
        _read(LocalWork, message, "work"),
        _read(LocalStep, message, "step"),
        _array(message, "shared", "penalty_gradient"),
    )


def _algorithm(
    trainer: Trainer, message: Message, context: Context
) -> tuple[LocalAlgorithm, KeptStates]:
    users = _array(message, "users", "positions")
    if "algorithm" not in message.content:
        return LocalAlgorithm(), [{} for _ in users]
    algorithm = trainer.algorithm(str(message.content["algorithm"]["text"]))
    return algorithm, states_on_node(message, context, users)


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
    victims = None
    if "corruption" in message.content:
        users = tuple(_array(message, "victims", "positions").tolist())
        example_range = _read(ExampleRange, message, "range-corrupted")
        victims = Victims(_read(Corruption, message, "corruption"), users, example_range)
    trainer.corruptor.switch_to(victims)
    return trainer.prepare(_read(Plan, message, "plan"), _read(Scaling, message, "scaling"))


def _asked(message: Message) -> tuple[Indices, ExampleRange]:
    return _array(message, "users", "positions"), _read(ExampleRange, message, "range")


def _reply_about(message: Message, trainer: Trainer, **records: Any) -> Message:
    ids = trainer.federation.users[_array(message, "users", "positions")]
    return _reply(message, users=refer_to(ids=ids), **records)


def _reply(message: Message, **records: Any) -> Message:
    return Message(RecordDict(records), reply_to=message)
