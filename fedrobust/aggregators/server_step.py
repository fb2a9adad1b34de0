"""From users' changes to the next model, in simulations and in ordinary Flower apps alike."""

from fedrobust._util.arrays import ModelState
from fedrobust._util.devices import like
from fedrobust.aggregators.base import Cohort, Vector
from fedrobust.aggregators.running_rule import RunningRule
from fedrobust.aggregators.server_optimizers import ServerOptimizer

# This many rounds in a row without a usable update end a run.
MAX_FAILED_ROUNDS = 5


def combine(
    rule: RunningRule,
    changes: ModelState,
    weights: Vector,
    cohort: Cohort,
    mean_of_buffers: bool = False,
) -> ModelState:
    """Return one change, from a row for each user or from the nodes' weighted sum."""
    parameters, buffers, total = changes.parameters, changes.buffers, float(weights.sum())
    if parameters.ndim == 1:
        return ModelState(parameters / total, buffers / total)
    update = rule.combine(parameters, weights, cohort) if parameters.shape[1] else parameters[0]
    if rule.needs_updates and buffers.shape[1] and not mean_of_buffers:
        return ModelState(update, rule.combine_buffers(buffers, weights, cohort))
    return ModelState(update, like(weights, buffers) @ buffers / total)


def step(
    optimizer: ServerOptimizer, model: ModelState, change: ModelState, decay: float = 1.0
) -> ModelState | None:
    """Return the next model, unless it is not finite. Buffers bypass the optimiser."""
    parameters = optimizer.step(like(model.parameters, change.parameters), change.parameters, decay)
    if parameters is None:
        return None
    return ModelState(parameters, like(model.buffers, change.buffers) + change.buffers)
