"""Apple's pfl-research, with resident data, and its own load balancing between processes."""

from functools import partial
from itertools import cycle
from typing import Any

import numpy as np
import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel
from torch import nn

from benchmarks.simulators.loop import user_loss
from benchmarks.trial import Trial


class _Evaluation(FederatedAveraging):
    def get_next_central_contexts(self, *arguments: Any, **keywords: Any) -> Any:
        contexts, model, metrics = super().get_next_central_contexts(*arguments, **keywords)
        return contexts and contexts[1:], model, metrics

    def process_aggregated_statistics_from_all_contexts(self, _: Any, __: Any, model: Any) -> Any:
        return model, Metrics()


class _Clock(TrainingProcessCallback):
    def __init__(self, trial: Trial) -> None:
        self.trial = trial

    def after_central_iteration(self, metrics: Any, model: Any, **_: Any) -> Any:
        self.trial.end_round()
        self.metrics = {str(name): value for name, value in metrics}
        return False, Metrics()


def run(trial: Trial) -> nn.Module | float:
    case, work, clock = trial.case, trial.work, _Clock(trial)
    order = work.cohorts.ravel().tolist()
    users = {user: work.user(user, trial.device) for user in set(order)}

    def dataset(user: int) -> Any:
        x, y = users[user]
        shuffle = slice(None) if case.evaluation else torch.randperm(len(y), device=y.device)
        return Dataset([x[shuffle], y[shuffle]], user_id=str(user))

    np.random.seed(0)  # noqa: NPY002  pfl's processes agree through the global generator
    sizes = {user: len(y) for user, (_, y) in users.items()}
    federation = FederatedDataset(dataset, partial(next, cycle(order)), sizes)

    module: Any = trial.network()
    module.loss = lambda x, y: case.loss(module, x, y)
    # pfl insists on evaluating in its first round, so a training run gives it nothing to do.
    module.metrics = lambda x, y: {
        "loss": Weighted(case.evaluation and user_loss(trial, module, x, y) * len(y), len(y))
    }
    # pfl resets and averages parameters only, so the running statistics must pass for parameters.
    statistics = {name: it for name, it in module.named_buffers() if it.is_floating_point()}
    model = PyTorchModel(
        module,
        case.local_optimizer,
        torch.optim.SGD([*module.parameters(), *statistics.values()], 1.0),
        amp_dtype=torch.bfloat16 if trial.contender.precision == "bf16" else None,
    )
    model.variable_map.update(statistics)
    (_Evaluation if case.evaluation else FederatedAveraging)().run(
        algorithm_params=NNAlgorithmParams(
            central_num_iterations=case.rounds,
            evaluation_frequency=1 if case.evaluation else case.rounds,
            train_cohort_size=case.users,
            val_cohort_size=len(users) if case.evaluation else 0,
        ),
        backend=SimulatedBackend(federation, federation, postprocessors=[WeightByDatapoints()]),
        model=model,
        model_train_params=NNTrainHyperParams(
            local_learning_rate=case.settings.lr,
            local_num_epochs=1,
            local_batch_size=case.batch_size,
        ),
        model_eval_params=NNEvalHyperParams(local_batch_size=None),
        callbacks=[clock],
        send_metrics_to_platform=False,
    )
    if case.evaluation:
        return next(
            float(value.overall_value) for name, value in clock.metrics.items() if "loss" in name
        )
    return module
