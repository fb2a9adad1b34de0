"""The oracle that every training path is held to."""

import copy

import numpy as np
import torch
from torch import nn

from fedrobust._util.randomness import user_keys
from fedrobust.models.loss import Loss
from fedrobust.models.state import read_state
from fedrobust.training.cudnn import repeatable_cudnn
from fedrobust.training.examples import Examples
from fedrobust.training.local_step import LocalStep
from fedrobust.training.paths.base import Workload
from fedrobust.training.schedule import shuffled_epochs

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def build_path(
    kind, module, data, batch_size, precision="float32", device="cpu", cohort=None, loss=None
):
    place = torch.device(device, 0) if device == "cuda" else torch.device(device)
    examples = Examples(data, place, tokens=data.features.dtype == np.int64)
    cohort = cohort or len(data.users)
    return kind(Workload(module, examples, batch_size, cohort, precision, Loss(loss)))


def schedule_for(data, batch_size, epochs=1, lr=0.1, **step):
    keys, step = user_keys(data.users), LocalStep(lr, **step)
    return shuffled_epochs(
        data.offsets[:-1], data.sizes, keys, epochs=epochs, batch_size=batch_size, step=step
    )


def textbook_change(module, data, schedule, weights, loss=None):
    """The weighted change from torch.optim.SGD on a float64 copy per user."""
    batches = iter(zip(schedule.rows, schedule.counts, strict=True))
    x, y = (torch.from_numpy(array) for array in (data.features, data.labels))
    x, y = (tensor.double() if tensor.is_floating_point() else tensor for tensor in (x, y))
    change, step, loss = 0, schedule.step, loss or nn.CrossEntropyLoss()
    for steps, weight in zip(schedule.steps, weights, strict=True):
        local = copy.deepcopy(module).double().train()
        optimizer = torch.optim.SGD(
            local.parameters(), step.lr, step.momentum, weight_decay=step.weight_decay
        )
        for _ in range(steps):
            rows, count = next(batches)
            optimizer.zero_grad()
            loss(local(x[rows[:count]]), y[rows[:count]]).backward()
            nn.utils.clip_grad_norm_(local.parameters(), step.clip_norm or np.inf)
            pairs = zip(local.parameters(), module.parameters(), strict=True)
            distance = sum((now - start.detach()).square().sum() for now, start in pairs)
            (step.proximal_mu / 2 * distance).backward()
            optimizer.step()
        pairs = zip(local.parameters(), module.parameters(), strict=True)
        moved = [(after - before).flatten() for after, before in pairs if before.requires_grad]
        change = change + weight * torch.cat(moved).detach().numpy()
    return change


def assert_matches_textbook(path, module, data, schedule, tolerance=2e-5, loss=None):
    """Compare every tensor's change, and the logits, relative to their own size."""
    weights = np.random.default_rng(0).dirichlet(np.full(len(data.users), 5.0))
    state = read_state(module)
    with repeatable_cudnn():
        update = path.train(state, schedule, weights)
    assert not update.failed.any()
    cuts = np.cumsum([value.numel() for value in module.parameters() if value.requires_grad])[:-1]
    expected = textbook_change(module, data, schedule, weights, loss)
    parts = (
        np.split(vector, cuts)
        for vector in (update.change.on_host().parameters, expected, state.parameters)
    )
    for ours, theirs, start in zip(*parts, strict=True):
        rounding = 3e-7 * np.linalg.norm(start)
        assert np.linalg.norm(ours - theirs) <= tolerance * np.linalg.norm(theirs) + rounding

    rows = torch.arange(len(data.labels), device=path.device)
    with repeatable_cudnn():
        logits = torch.cat([chunk.cpu().clone() for chunk in path.logits(state, rows)])
    wanted = copy.deepcopy(module).eval()(torch.from_numpy(data.features)).detach()
    assert (logits - wanted).norm() <= tolerance * wanted.norm()
