"""Whether a command may carry on with the runs that a folder already holds."""

from dataclasses import asdict
from typing import Any

from fedrobust.errors import InputError
from fedrobust.settings import Settings

Config = dict[str, Any]
# What a folder that was begun before these existed is taken to say.
SHARED_IN_FORMAT_1 = {
    "scaling": "auto",
    "task": None,
    "transform": None,
    "metrics": ["error"],
    "user_groups": None,
}
SETTINGS_IN_FORMAT_1 = asdict(Settings(buffers="mean"))
RULE_IN_FORMAT_1 = {"outliers": "None"}


def merged(saved: Config, wanted: Config, rounds_done: dict[str, int]) -> Config:
    """Return `wanted`, with the folder and shards of each run that has a checkpoint.

    Runs may be added, and their length changed. Any other difference is refused, by name.
    """
    begun = [run for run in saved["runs"] if run["folder"] in rounds_done]
    if begun:
        _require_same(SHARED_IN_FORMAT_1 | saved["shared"], wanted["shared"], "")
    runs = {(run["strategy"], run["seed"]): run for run in wanted["runs"]}
    for old in begun:
        key, name = (old["strategy"], old["seed"]), f"{old['strategy']}, seed {old['seed']}"
        if key not in runs:
            asked = "; ".join(f"{strategy}, seed {seed}" for strategy, seed in runs)
            raise InputError(f"it holds {name}, which is not among the runs asked for: {asked}")
        new, before = runs[key], SETTINGS_IN_FORMAT_1 | old["settings"]
        rounds = new["settings"]["rounds"]
        _require_same(saved_rule(old, new), new["rule"], f" of {name}")
        if rounds != before["rounds"] and rounds >= rounds_done[old["folder"]]:
            if not Settings(**before).can_be_extended:
                raise InputError(
                    f"rounds of {name} was {before['rounds']} and is now {rounds}, but a cosine "
                    "schedule, averaging or dp_epsilon ties every round to the total"
                )
            before = before | {"rounds": rounds}
        _require_same(before, new["settings"], f" of {name}")
        runs[key] = new | {"folder": old["folder"], "shards": old["shards"]}
    return wanted | {"runs": list(runs.values())}


def saved_rule(old: Config, new: Config) -> Config:
    """Return a saved run's rule, with the parameters that its kind has gained since."""
    return {key: it for key, it in RULE_IN_FORMAT_1.items() if key in new["rule"]} | old["rule"]


def _require_same(before: Config, now: Config, owner: str) -> None:
    changes = [
        f"{key}{owner} was {value} and is now {now.get(key)}"
        for key, value in before.items()
        if now.get(key) != value
    ]
    if changes:
        raise InputError("; ".join(changes))
