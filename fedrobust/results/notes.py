"""The sentences that the terminal and the report put under their tables."""

import math

import numpy as np

from fedrobust.metrics.summary import TOLERANCE
from fedrobust.results.measures import Measure, Summary, measures_of
from fedrobust.results.rows import SHARED, Runs, count_text, is_constant, parts_at
from fedrobust.results.units import UNDEFINED


def personal_note(runs: Runs) -> str:
    if not any(SHARED in summaries[0] for summaries in runs.values()):
        return ""
    return (
        "Where a strategy also lists its shared model, its own scores are those of personal "
        "models on their owners' held-out rows, and the shared model is scored on the same rows"
    )


def privacy_note(runs: Runs) -> str:
    spent = (it for summaries in runs.values() for it in parts_at(["privacy"], summaries))
    if all(it["secret_noise"] for it in spent):
        return ""
    return "A simulation's seeded noise and per-user scores study privacy, and do not provide it"


def notes_of(runs: Runs) -> list[str]:
    """The lines under a terminal's or a notebook's tables."""
    return [
        *no_better_than_constant(runs),
        *filter(None, [personal_note(runs), privacy_note(runs)]),
    ]


def undefined_note(runs: Runs, measure: Measure) -> str:
    """Say how many test users have no value, if any."""
    each = [measure.statistics(summary) for summaries in runs.values() for summary in summaries]
    counts = [it.get(UNDEFINED, 0) for it in each]
    if not any(counts):
        return ""
    if not any(it.get("users", 1) for it in each):
        return f"{measure.name} is {UNDEFINED} for every test user"
    count = count_text(counts)
    return f"{measure.name} is {UNDEFINED} for {count} of the test users, who are left out"


def no_better_than_constant(runs: Runs) -> list[str]:
    """Say in a line for each strategy which of its runs do not beat the constant's mean."""
    if not runs:
        return []
    measure = measures_of([summary for summaries in runs.values() for summary in summaries])[0]
    unit, lines = measure.unit, []
    for name, summaries in runs.items():
        pairs = [_with_constant(it, measure) for it in summaries if not is_constant(it)]
        beaten = [
            (ours, theirs)
            for ours, theirs in pairs
            if measure.sign * (ours - theirs) >= -TOLERANCE * abs(theirs)
        ]
        if beaten:
            ours, theirs = np.mean(beaten, axis=0)
            seeds = f" in {len(beaten)} of {len(summaries)} seeds" if len(summaries) > 1 else ""
            lines.append(
                f"{name} is no better than a constant prediction{seeds}: "
                f"its {unit.name} is {unit(ours)}, and the constant's {unit(theirs)}"
            )
    return lines


def _with_constant(summary: Summary, measure: Measure) -> tuple[float, float]:
    """Return the run's mean and the constant's, which is NaN if it was not measured."""
    constant = measure.statistics(summary["constant"]) if summary.get("constant") else {}
    return measure.statistics(summary)["mean"], constant.get("mean", math.nan)
