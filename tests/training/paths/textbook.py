"""A plain loop in float64 over torch.optim, for any task, with the buffers of each user."""

import copy
from dataclasses import replace

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from fedrobust.models.loss import Loss
from fedrobust.models.state import read_state
from fedrobust.models.tasks import TASKS
from fedrobust.training.cudnn import repeatable_cudnn
from tests.support.oracles import DEVICE, build_path

OPTIMIZERS = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW}
LOSSES = {
    "classification": functional.cross_entropy,
    "regression": functional.mse_loss,
    "multilabel": lambda out, y: functional.binary_cross_entropy_with_logits(out, y.double()),
    "sequence": lambda out, y: (
        functional.cross_entropy(out.mT, y, reduction="sum") / (y >= 0).sum().clamp(min=1)
    ),
}


def path_for(kind, module, data, batch_size=4, cohort=None, **changes):
    """`changes` are fields of the workload."""
    changes = {"loss": Loss(task=TASKS[data.task]())} | changes

    def build(workload):
        return kind(replace(workload, **changes))

    with repeatable_cudnn():
        return build_path(build, module, data, batch_size, device=DEVICE, cohort=cohort)


def _running_statistics_for_one_value(layer, inputs):
    layer.train(layer.training and inputs[0].numel() > layer.num_features)


def _flat(tensors):
    return np.concatenate([[], *(it.detach().double().flatten().numpy() for it in tensors)])


def each_users_change(module, data, schedule, loss=None):
    """Return a table for the trainable parameters, and one for the buffers."""
    x, y = (torch.from_numpy(array) for array in (data.features, data.labels))
    x, y = (tensor.double() if tensor.is_floating_point() else tensor for tensor in (x, y))
    batches = iter(zip(schedule.rows, schedule.counts, strict=True))
    step, loss, changes = schedule.step, loss or LOSSES[data.task], []
    starts = [it.detach().double() for it in module.parameters() if it.requires_grad]
    for steps in schedule.steps:
        local = copy.deepcopy(module).double()
        for part in local.modules():
            if isinstance(part, nn.modules.batchnorm._BatchNorm):
                part.register_forward_pre_hook(_running_statistics_for_one_value)
        parameters = [it for it in local.parameters() if it.requires_grad]
        options = {} if step.optimizer in OPTIMIZERS else {"momentum": step.momentum}
        optimizer = OPTIMIZERS.get(step.optimizer, torch.optim.SGD)(
            parameters, step.lr, weight_decay=step.weight_decay, **options
        )
        for _ in range(steps):
            rows, count = next(batches)
            optimizer.zero_grad()
            local.train()
            loss(local(x[rows[:count]]), y[rows[:count]]).backward()
            nn.utils.clip_grad_norm_(parameters, step.clip_norm or np.inf)
            for parameter, start in zip(parameters, starts, strict=True):
                parameter.grad += step.proximal_mu * (parameter.detach() - start)
            optimizer.step()
        drift = _flat(local.buffers()) - _flat(module.buffers())
        changes.append((_flat(parameters) - _flat(starts), drift))
    return [np.stack(table) for table in zip(*changes, strict=True)]


def assert_each_user_matches(path, module, data, schedule, tolerance=1e-4, loss=None):
    """Compare each user's change of each tensor, relative to its size."""
    with repeatable_cudnn():
        update = path.train(read_state(module), schedule, None)
    assert not update.failed.any()
    groups = [it for it in module.parameters() if it.requires_grad], list(module.buffers())
    tables = update.change.on_host(), each_users_change(module, data, schedule, loss)
    for tensors, found, expected in zip(groups, *tables, strict=True):
        assert found.shape == expected.shape
        cuts = np.cumsum([tensor.numel() for tensor in tensors])
        parts = (np.split(table, cuts, axis=1) for table in (found, expected))
        for tensor, ours, theirs in zip(tensors, *parts, strict=False):
            rounding = 3e-7 * (1 + float(tensor.detach().double().norm()))
            misses, sizes = (np.linalg.norm(it, axis=1) for it in (ours - theirs, theirs))
            assert (misses <= tolerance * sizes + rounding).all(), (tensor.shape, misses, sizes)
