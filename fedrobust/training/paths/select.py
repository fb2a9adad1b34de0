"""Picks the fastest path that reproduces the reference loop on this model and this machine."""

import warnings

import torch
from torch import nn

from fedrobust._util.errors import first_line
from fedrobust.training.paths.agreement import check_against_loop
from fedrobust.training.paths.base import TrainingPath, Workload
from fedrobust.training.paths.lanes import LanesPath
from fedrobust.training.paths.loop import LoopPath
from fedrobust.training.paths.onednn import OneDnnPath, gains_from_onednn
from fedrobust.training.paths.vmap.path import VmappedPath

# Compiling takes 35 s for a small CNN with BatchNorm and 90 s for a ResNet-20. Against lanes, it
# saves them about 32 and 108 microseconds a user's step, so both have repaid it by this many.
STEPS_THAT_REPAY_COMPILING = 1_100_000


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
    if gains_from_onednn(workload):
        general.append(OneDnnPath)
    try:
        compiled = [_compiled_path()] if has_lanes and repays_compiling(workload) else []
        return [_fused_path(device), *compiled, *general], []
    except Exception as error:  # a compiler that is missing, or does not suit NumPy or the driver
        return general, [f"fused kernels set aside: {first_line(error)}"]


def repays_compiling(workload: Workload) -> bool:
    """The gain comes from the convolution's kernels, which need bf16 for their speed."""
    parts = list(workload.module.modules())
    return (
        workload.user_steps >= STEPS_THAT_REPAY_COMPILING
        and workload.precision != "float32"
        and not workload.is_personal  # a row's next user would need a start of their own
        and any(isinstance(part, nn.Conv2d) for part in parts)
        and not any(isinstance(part, nn.RNNBase) for part in parts)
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
