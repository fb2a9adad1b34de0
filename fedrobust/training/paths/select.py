"""Picks the fastest path that reproduces the reference loop on this model and this machine."""

import warnings

import torch
from torch import nn

from fedrobust._util.errors import first_line
from fedrobust.data.labels import CLASSIFICATION
from fedrobust.training.paths.agreement import check_against_loop
from fedrobust.training.paths.base import TrainingPath, Workload
from fedrobust.training.paths.lanes import Bf16LanesPath, LanesPath
from fedrobust.training.paths.loop import LoopPath
from fedrobust.training.paths.onednn import OneDnnPath, gains_from_onednn
from fedrobust.training.paths.vmap.path import VmappedPath

# Compiling takes 35 s for a small CNN with BatchNorm and 90 s for a ResNet-20. Against lanes, it
# saves them about 32 and 108 microseconds a user's step, so both have repaid it by this many.
STEPS_THAT_REPAY_COMPILING = 1_100_000


def choose_path(workload: Workload) -> tuple[TrainingPath, list[str]]:
    """Return the path, and why each faster one was set aside."""
    behaviour = workload.behaviour
    if behaviour and behaviour.irregular:
        can_replay = behaviour.is_replayable and _has_lanes(workload)
        candidates, reasons = lanes_for(workload) if can_replay else [], [behaviour.irregular]
    else:
        candidates, reasons = _candidates(workload)
    for candidate in candidates:
        try:
            with warnings.catch_warnings():
                # vmap warns that it will run an operation user by user, which the loop does better.
                warnings.filterwarnings("error", "There is a performance drop")
                path = candidate(workload)
                check_against_loop(path, workload)
        except Exception as error:  # tracers, compilers and drivers raise whatever they like
            reason = f"{candidate.name} set aside: {first_line(error)}"
            if reason not in reasons:
                reasons.append(reason)
        else:
            return path, reasons
    return LoopPath(workload), reasons


def _candidates(workload: Workload) -> tuple[list[type[TrainingPath]], list[str]]:
    """Order the paths by rule, never by a timing, so that a run repeats and resumes bit for bit."""
    device, has_lanes = workload.examples.device, _has_lanes(workload)
    lanes = lanes_for(workload) if has_lanes else []
    if workload.objective:
        return lanes, [] if lanes else ["only the loop runs a local objective"]
    # vmap makes grouped convolutions, which are slow on a card, and does without cuDNN's RNNs.
    slow_layers = nn.modules.conv._ConvNd | nn.RNNBase
    prefers_lanes = any(isinstance(part, slow_layers) for part in workload.module.modules())
    batched: list[type[TrainingPath]] = [VmappedPath]
    general = lanes + batched if prefers_lanes else batched + lanes
    if gains_from_onednn(workload):
        general.append(OneDnnPath)
    try:
        compiled = [_compiled_path()] if has_lanes and repays_compiling(workload) else []
        return [_fused_path(device), *compiled, *general], []
    except Exception as error:  # a compiler that is missing, or does not suit NumPy or the driver
        return general, [f"fused kernels set aside: {first_line(error)}"]


def _has_lanes(workload: Workload) -> bool:
    return workload.examples.device.type == "cuda" and not workload.format_1


def lanes_for(workload: Workload) -> list[type[TrainingPath]]:
    """Not every model runs under autocast, so those that refuse it get lanes without."""
    tries_bf16 = workload.precision == "auto" and _suits_bf16(workload)
    return [Bf16LanesPath, LanesPath] if tries_bf16 else [LanesPath]


def _suits_bf16(workload: Workload) -> bool:
    """Convolutional classifiers gain much, and keep their errors. An amount would lose digits."""
    parts, is_default = list(workload.module.modules()), workload.precision == "auto"
    classifies = workload.examples.task == CLASSIFICATION and not workload.objective
    return (
        (workload.precision == "bf16" or (is_default and classifies))
        and any(isinstance(part, nn.Conv2d) for part in parts)
        and not any(isinstance(part, nn.RNNBase) for part in parts)
    )


def repays_compiling(workload: Workload) -> bool:
    """The gain comes from the convolution's kernels, which need bf16 for their speed."""
    return (
        workload.user_steps >= STEPS_THAT_REPAY_COMPILING
        and not workload.is_personal  # a row's next user would need a start of their own
        and _suits_bf16(workload)
    )


def _compiled_path() -> type[TrainingPath]:
    from fedrobust.training.paths.compiled.path import CompiledPath

    return CompiledPath


def _fused_path(device: torch.device) -> type[TrainingPath]:
    if device.type == "cpu":
        from fedrobust.training.paths.fused.cpu.path import NumbaPath

        return NumbaPath
    from fedrobust.training.paths.fused.gpu.path import TritonPath

    return TritonPath
