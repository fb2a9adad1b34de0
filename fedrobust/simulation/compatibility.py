"""Refuses a run whose strategy, algorithm, corruption or privacy cannot work together or here."""

import copy
from typing import NamedTuple

import numpy as np
import torch

from fedrobust._util.errors import wrap_user_errors
from fedrobust._util.indices import Indices
from fedrobust.aggregators.base import Aggregator
from fedrobust.aggregators.baselines import Central, Local
from fedrobust.aggregators.fedavg import FedAvg
from fedrobust.aggregators.group_dro import GroupDRO
from fedrobust.aggregators.qfedavg import QFedAvg
from fedrobust.aggregators.superquantile import Superquantile
from fedrobust.algorithms.base import Layout, has_own, is_personal
from fedrobust.algorithms.scaffold import Scaffold
from fedrobust.data.corruption import INPUTS, Corruption, parse_corruption
from fedrobust.data.scaling import ARRAY, NONE, TABLE
from fedrobust.data.split import TEST, TRAIN, VALIDATION, split_users
from fedrobust.errors import InputError
from fedrobust.flower.nodes import Nodes
from fedrobust.models.state import read_state
from fedrobust.objectives.catalog import parse_objective
from fedrobust.objectives.renyi import Renyi
from fedrobust.privacy.accounting import Mechanism
from fedrobust.results.state_store import MAX_BYTES_OF_A_STATE
from fedrobust.simulation.naming import is_ours
from fedrobust.simulation.options import RunOptions
from fedrobust.simulation.plan import RunSpec
from fedrobust.simulation.prepare import Prepared
from fedrobust.training.paths.base import BatchNorm


class Setting(NamedTuple):
    """Where the runs take place. Only a deployment has its `nodes` yet."""

    prepared: Prepared
    sizes: Indices
    given: Indices | None
    nodes: Nodes | None
    options: RunOptions


def _is_personalised(run: RunSpec) -> bool:
    return bool(run.settings.finetune_epochs) or is_personal(run.algorithm)


def needs_own_rows(run: RunSpec) -> bool:
    """Whether users are scored with models of their own, which must have trained on their rows."""
    return isinstance(run.strategy, Local) or _is_personalised(run)


def check_compatibility(run: RunSpec, setting: Setting) -> None:
    _check_strategy(run, setting)
    if needs_own_rows(run):
        _check_own_models(run, setting)
    if run.algorithm:
        _check_algorithm(run, setting.prepared)
    if corruption := parse_corruption(run.settings.corrupt):
        _check_corruption(corruption, run, setting)
    if run.settings.is_private:
        _check_privacy(run, setting)


def _training_users(run: RunSpec, setting: Setting) -> int:
    return len(split_users(setting.sizes, run.settings, setting.given)[TRAIN].users)


def _has_own_combine(run: RunSpec) -> bool:
    strategy = run.strategy
    return isinstance(strategy, Aggregator) and type(strategy).combine is not Aggregator.combine


def _check_corruption(corruption: Corruption, run: RunSpec, setting: Setting) -> None:
    if setting.nodes:
        raise InputError("corrupt is for simulations; a deployment's users are as they are")
    if corruption.kind == INPUTS and setting.prepared.match.tokens:
        raise InputError("noisy-inputs cannot be applied to tokens, or to several inputs by name")
    count = _training_users(run, setting)
    if corruption.share and not corruption.victims(count, run.settings.seed).any():
        raise InputError(f"a share of {corruption.share} corrupts none of {count} training users")


def _check_strategy(run: RunSpec, setting: Setting) -> None:
    strategy, settings, nodes = run.strategy, run.settings, setting.nodes
    if isinstance(strategy, Central) and nodes and not nodes.are_replicas:
        raise InputError("central pools all users' examples, but they are on different nodes")
    groups = nodes.user_groups if nodes else setting.prepared.data.user_groups
    if isinstance(strategy, GroupDRO) and groups is None:
        raise InputError("group-dro needs users' groups: give --group-column, or user_groups=")
    if not is_ours(strategy) and (
        run.algorithm or settings.combine or settings.sampler != "uniform"
    ):
        raise InputError(f"{run.label} is Flower's, and takes no algorithm, sampler or combine")
    if settings.combine and _has_own_combine(run):
        raise InputError(f"{run.label} combines updates in its own way, so it takes no combine")


def _check_own_models(run: RunSpec, setting: Setting) -> None:
    splits = split_users(setting.sizes, run.settings, setting.given)
    held_out = np.union1d(splits[TEST].users, splits[VALIDATION].users)
    if unseen := len(np.setdiff1d(held_out, splits[TRAIN].users)):
        raise InputError(
            f"in {run.label} users train models of their own, but {unseen:,} held-out users have "
            "none of their examples to train on; give all runs split='within' (--split within)"
        )
    trains_alone = isinstance(run.strategy, Local) or run.settings.finetune_epochs
    if trains_alone and isinstance(parse_objective(run.settings.objective), Renyi):
        raise InputError("users who train alone cannot take the Rényi objective of a cohort")
    if is_personal(run.algorithm) and (run.settings.patience or run.settings.average_last):
        raise InputError(
            "patience and average_last end with another round's model, which the personal models "
            f"of {run.settings.algorithm} would not fit"
        )
    if _is_personalised(run) and (
        setting.options.attacks or setting.prepared.data.groups is not None
    ):
        raise InputError("attacks and fairness are measured on one shared model, not personal ones")


def _check_algorithm(run: RunSpec, prepared: Prepared) -> None:
    algorithm, settings = copy.deepcopy(run.algorithm), run.settings
    assert algorithm
    if isinstance(algorithm, Scaffold) and (settings.momentum or settings.local_optimizer != "sgd"):
        raise InputError("scaffold reads gradients off plain SGD's steps; drop momentum or Adam")
    is_robust_mean = _has_own_combine(run) and type(run.strategy) is not QFedAvg
    if algorithm.averaged and (is_robust_mean or settings.combine or settings.clip_updates):
        raise InputError(
            f"{settings.algorithm} steers every user by a plain mean over users, which would undo "
            "a robust mean or clip_updates"
        )
    model = torch.cat([torch.from_numpy(it).float() for it in read_state(prepared.module)])
    with wrap_user_errors(f"the algorithm {type(algorithm).__name__}"):
        algorithm.setup(Layout(prepared.match.module))
        state = algorithm.init(model)
    if not (isinstance(state, dict) and all(map(torch.is_tensor, state.values()))):
        raise InputError(f"{type(algorithm).__name__}.init must return a dict of tensors")
    if (size := sum(it.nbytes for it in state.values())) > MAX_BYTES_OF_A_STATE:
        raise InputError(
            f"{settings.algorithm} would keep {size / 1e6:,.0f} MB of each user, and the limit is "
            f"{MAX_BYTES_OF_A_STATE / 1e6:,.0f} MB; freeze more of the model"
        )
    for name in algorithm.averaged:
        if name not in state or state[name].any():
            raise InputError(f"the averaged entry {name!r} must be in the state, and start at zero")
    two_users = {name: torch.stack([it, it]) for name, it in state.items()}
    for method in (algorithm.start, algorithm.personalize):
        culprit = f"{type(algorithm).__name__}.{method.__name__}"
        with wrap_user_errors(culprit):
            models = method(model, two_users)
        if getattr(models, "shape", None) not in (model.shape, (2, len(model))):
            raise InputError(f"{culprit} must return one flat model, or a row for each user")


def _check_privacy(run: RunSpec, setting: Setting) -> None:
    """All that the server learns must go through the mechanism that is accounted."""
    strategy, settings, match = run.strategy, run.settings, setting.prepared.match
    is_plain_tail = type(strategy) is Superquantile and any(
        strategy
        == Superquantile(strategy.theta, strategy.weighting, strategy.variant, outliers=off)
        for off in (None, "none")
    )
    has_statistics = any(isinstance(part, BatchNorm) for part in match.module.modules())
    scaling = setting.nodes.scaling_kind if setting.nodes else match.scaling
    unaccounted = {
        f"the strategy {run.label}; use fedavg, or superquantile without smoothing and outliers": (
            type(strategy) is not FedAvg and not is_plain_tail
        ),
        f"the sampler {settings.sampler}; users are drawn independently": (
            settings.sampler not in ("uniform", "poisson")
        ),
        "a local algorithm's state; use finetune_epochs": has_own(
            run.algorithm, "update", "start", "init"
        ),
        "combine or clip_updates; the limit is dp_clip": settings.combine or settings.clip_updates,
        "early stopping on validation users; drop patience": settings.patience,
        "the Rényi objective's counts": isinstance(parse_objective(settings.objective), Renyi),
        "buffers that change, such as BatchNorm's statistics; use GroupNorm": (
            has_statistics or (match.behaviour and match.behaviour.changes_buffers)
        ),
        "a scaling that is fitted to the data; scale it yourself, and pass scaling='none'": (
            scaling.inputs in (TABLE, ARRAY) or scaling.target != NONE
        ),
    }
    for what, is_there in unaccounted.items():
        if is_there:
            raise InputError(f"the privacy budget would not cover {what}")
    Mechanism.of(settings, _training_users(run, setting))
