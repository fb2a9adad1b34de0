"""Picks the fastest path that reproduces the reference loop on this model and this machine."""

import warnings

import numpy as np
import torch
from torch import nn

from fedrobust._util.errors import first_line
from fedrobust.models.state import read_state, trainable, unflatten
from fedrobust.training.local_step import LocalStep
from fedrobust.training.paths.base import TrainingPath, UnsupportedError, Workload
from fedrobust.training.paths.lanes import LanesPath
from fedrobust.training.paths.loop import LoopPath
from fedrobust.training.paths.no_dropout import NoInnerDropout
from fedrobust.training.paths.vmap.path import VmappedPath
from fedrobust.training.schedule import shuffled_epochs

# Relative to the size of each tensor's change. Wide enough for a pooling tie or a ReLU that
# rounding tips the other way, and far below what a wrong kernel gives.
TOLERANCES = {"float32": 0.05, "tf32": 0.05, "bf16": 0.25}


def choose_path(workload: Workload) -> tuple[TrainingPath, list[str]]:
    """Return the path, and why each faster one was set aside."""
    if workload.behaviour and workload.behaviour.irregular:
        return LoopPath(workload), [workload.behaviour.irregular]
    candidates, reasons = _candidates(workload)
    for candidate in candidates:
        try:
            with warnings.catch_warnings():
                # vmap warns that it will run an operation user by user, which the loop does better.
                warnings.filterwarnings("error", "There is a performance drop")
                path = candidate(workload)
                check_against_loop(path, workload)
        except Exception as error:  # tracers, compilers and drivers raise whatever they like
            reasons.append(f"{candidate.name} set aside: {first_line(error)}")
        else:
            return path, reasons
    return LoopPath(workload), reasons


def _candidates(workload: Workload) -> tuple[list[type[TrainingPath]], list[str]]:
    """Order the paths by rule, never by a timing, so that a run repeats and resumes bit for bit."""
    device = workload.examples.device
    has_lanes = device.type == "cuda" and not workload.format_1
    lanes: list[type[TrainingPath]] = [LanesPath] if has_lanes else []
    if workload.objective:
        return lanes, [] if lanes else ["only the loop runs a local objective"]
    # vmap makes grouped convolutions, which are slow on a card, and does without cuDNN's RNNs.
    slow_layers = nn.modules.conv._ConvNd | nn.RNNBase
    prefers_lanes = any(isinstance(part, slow_layers) for part in workload.module.modules())
    batched: list[type[TrainingPath]] = [VmappedPath]
    general = lanes + batched if prefers_lanes else batched + lanes
    try:
        return [_fused_path(device), *general], []
    except Exception as error:  # a compiler that is missing, or does not suit NumPy or the driver
        return general, [f"fused kernels set aside: {first_line(error)}"]


def _fused_path(device: torch.device) -> type[TrainingPath]:
    if device.type == "cpu":
        from fedrobust.training.paths.fused.cpu.path import NumbaPath

        return NumbaPath
    from fedrobust.training.paths.fused.gpu.path import TritonPath

    return TritonPath


def check_against_loop(path: TrainingPath, workload: Workload) -> None:
    """Train three users for a step or two, with full and short batches, and compare."""
    batch_size, examples = workload.batch_size, len(workload.examples.labels)
    sizes = np.minimum([batch_size, batch_size + batch_size // 2, 1], examples)
    starts = np.array([0, examples - sizes[1], examples // 2])
    keys = np.arange(3, dtype=np.uint64)
    step = LocalStep(lr=1e-3)
    schedule = shuffled_epochs(starts, sizes, keys, epochs=1, batch_size=batch_size, step=step)
    weights = np.array([0.4, 0.5, 0.1])
    state = read_state(workload.module)
    reference = LoopPath(path.reference())

    def outcomes(trainer: TrainingPath) -> list[torch.Tensor]:
        with trainer.without_dropout(), NoInnerDropout():
            change = trainer.train(state, schedule, weights).change.on_host()
        rows = torch.from_numpy(schedule.rows[0]).to(trainer.device)
        logits = torch.cat([chunk.cpu().clone() for chunk in trainer.logits(state, rows)])
        parameters, drift = map(torch.from_numpy, change)
        return [*unflatten(parameters, trainable(workload.module).values()), drift, logits]

    found, expected = outcomes(path), outcomes(reference)
    named = {name: value.detach() for name, value in trainable(workload.module).items()}
    named["the buffers"] = torch.from_numpy(state.buffers).nan_to_num(0, 0, 0)
    named["the outputs"] = expected[-1]
    for (name, value), ours, theirs in zip(named.items(), found, expected, strict=True):
        rounding = 1e-6 * float(value.norm()) + 1e-9
        if not (ours - theirs).norm() <= TOLERANCES[path.precision] * theirs.norm() + rounding:
            raise UnsupportedError(f"it disagrees with the per-user loop on {name}")
