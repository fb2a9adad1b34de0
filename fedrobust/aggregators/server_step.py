"""The server's step from users' own changes. It knows nothing of messages or named arrays."""

from fedrobust.aggregators.base import Cohort, Updates, Vector
from fedrobust.aggregators.running_rule import RunningRule


def combined_change(
    rule: RunningRule, updates: Updates, buffer_changes: Vector, weights: Vector, cohort: Cohort
) -> tuple[Updates, Vector]:
    """Return the change to the parameters and to the buffers, from a row of each per user."""
    update = rule.combine(updates, weights, cohort) if updates.size else updates[0]
    if rule.needs_updates and buffer_changes.size:
        return update, rule.combine_buffers(buffer_changes, weights, cohort)
    return update, weights @ buffer_changes / weights.sum()
