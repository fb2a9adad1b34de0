"""Plain PyTorch with no simulator at all. Flower's clients use the same two functions."""

import torch
from torch import nn
from torch.nn import functional

from benchmarks.cases import exchanged
from benchmarks.trial import Trial


def train_user(trial: Trial, module: nn.Module, x: torch.Tensor, y: torch.Tensor) -> None:
    optimizer = trial.case.local_optimizer(module.parameters(), trial.case.settings.lr)
    order = torch.randperm(len(y), device=y.device)
    batches = (tensor[order].split(trial.case.batch_size) for tensor in (x, y))
    for inputs, labels in zip(*batches, strict=True):
        optimizer.zero_grad()
        with trial.autocast():
            loss = trial.case.loss(module, inputs, labels)
        loss.backward()
        optimizer.step()


@torch.no_grad()
def user_loss(trial: Trial, module: nn.Module, x: torch.Tensor, y: torch.Tensor) -> float:
    # On a CPU, a whole user at once would spill out of the cache.
    chunks = x.split(64 if trial.device == "cpu" else len(x))
    with trial.autocast():
        return float(functional.cross_entropy(torch.cat([module(chunk) for chunk in chunks]), y))


def run(trial: Trial) -> nn.Module | float:
    work, module, local = trial.work, trial.network(), trial.network()
    users = {user: work.user(user, trial.device) for user in set(work.cohorts.ravel().tolist())}
    for cohort in work.cohorts:
        examples = sum(len(users[user][1]) for user in cohort)
        loss = 0.0
        # BatchNorm's count of batches is an integer, and its mean is not.
        total = {name: torch.zeros_like(it).float() for name, it in exchanged(module).items()}
        for x, y in (users[user] for user in cohort):
            if trial.case.evaluation:
                loss += user_loss(trial, module, x, y) * len(y) / examples
                continue
            local.load_state_dict(exchanged(module), strict=False)
            train_user(trial, local, x, y)
            for name, value in exchanged(local).items():
                total[name].add_(value, alpha=len(y) / examples)
        if not trial.case.evaluation:
            module.load_state_dict(total, strict=False)
        trial.end_round()
    return loss if trial.case.evaluation else module
