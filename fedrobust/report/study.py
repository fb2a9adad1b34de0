"""The finished runs of one or more run folders, grouped by strategy."""

import csv
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedrobust._util.arrays import Arrays
from fedrobust._util.errors import reading
from fedrobust._util.files import read_json
from fedrobust.data.split import TEST
from fedrobust.errors import InputError
from fedrobust.metrics.summary import defined_statistics
from fedrobust.results.checkpoint import require_format
from fedrobust.results.csv_files import unescaped
from fedrobust.results.measures import Measure, measures_of, metric_names
from fedrobust.results.rows import SHARED, is_baseline, shared_column, shown_name
from fedrobust.results.units import Unit
from fedrobust.settings import FEW_USERS

IMAGES = "worst_users.npz"
# Format 1 saved the images of any data unasked. Only those of these sets may be shown.
_PUBLIC_IMAGES = ("femnist", "mnist", "fashion-mnist", "generated-glyphs")


@dataclass(frozen=True, eq=False)
class Record:
    """One run. `users`, `sizes` and each metric's `values` cover its test users.

    Where `values` are those of personal models, `shared_values` are the shared model's.
    """

    summary: dict[str, Any]
    users: NDArray[np.str_]
    sizes: NDArray[np.int64]
    values: Arrays
    history: Arrays
    weights: Arrays
    shared_values: Arrays

    @property
    def shared(self) -> "Record":
        return replace(self, values=self.shared_values)


@dataclass(frozen=True, eq=False)
class Study:
    """`runs` goes by a strategy's shown name and then by seed. `images` goes by user id.

    `measures` are the metrics that all runs have, with the leading one first.
    """

    runs: dict[str, dict[int, Record]]
    facts: dict[str, Any]
    failures: list[dict[str, Any]]
    images: dict[str, NDArray[np.uint8]]
    measures: list[Measure]

    @cached_property
    def baseline(self) -> str:
        """FedAvg if it is there, and else the first strategy, or the first federated one."""
        return self._candidates[0]

    @cached_property
    def _candidates(self) -> list[str]:
        """For the baseline. Corrupt, private and personal runs come after plain ones."""
        federated = [name for name in self.runs if not is_baseline(self.summary(name))]
        return sorted(
            self._fedavgs or federated or self.runs,
            key=lambda name: [key in self.summary(name) for key in ("corrupt", "privacy", SHARED)],
        )

    @cached_property
    def _fedavgs(self) -> list[str]:
        return [
            name
            for name in self.runs
            if self.summary(name)["aggregator"] == "fedavg:weighting=size"
            and not self.summary(name)["settings"]["proximal_mu"]
        ]

    def baseline_for(self, strategy: str) -> str:
        """Return another FedAvg with the same settings, or else a baseline as corrupt as this.

        That one is itself set against the clean baseline, which shows what the corruption costs.
        """
        settings = self.summary(strategy)["settings"] | {"seed": 0}
        for name in self._fedavgs:
            if name != strategy and self.summary(name)["settings"] | {"seed": 0} == settings:
                return name
        for name in self._candidates:
            if self.summary(name)["settings"].get("corrupt") == settings.get("corrupt"):
                return self.baseline if name == strategy else name
        return self.baseline

    def summary(self, strategy: str) -> dict[str, Any]:
        return next(iter(self.runs[strategy].values())).summary

    @property
    def first(self) -> Record:
        return next(iter(self.runs[self.baseline].values()))

    @property
    def leading(self) -> Measure:
        return self.measures[0]

    @property
    def unit(self) -> Unit:
        return self.leading.unit

    @cached_property
    def summaries(self) -> dict[str, list[dict[str, Any]]]:
        return {name: [run.summary for run in runs.values()] for name, runs in self.runs.items()}

    @property
    def has_few_users(self) -> bool:
        return len(self.first.users) < FEW_USERS

    def values(self, strategy: str, statistic: str) -> NDArray[np.float64]:
        return np.array([run.summary[statistic] for run in self.runs[strategy].values()])

    def scores(self, run: Record) -> NDArray[np.float64]:
        """Return each test user's value of the leading metric."""
        return run.values[self.leading.name]

    def statistic(self, runs: Iterable[Record], key: str) -> NDArray[np.float64]:
        """Return a statistic of the leading metric for each run, or NaN if no user has a value."""
        higher_is_better = self.leading.higher_is_better
        return np.array([defined_statistics(self.scores(it), higher_is_better)[key] for it in runs])

    def paired_scores(self, pairs: Iterable[tuple[Record, Record]]) -> NDArray[np.float64]:
        """Return a row for each side of the pairs, of the users who have a value on both."""
        scores = np.hstack([[self.scores(base), self.scores(ours)] for base, ours in pairs])
        return scores[:, ~np.isnan(scores).any(axis=0)]

    def pairs(self, strategy: str, baseline: str | None = None) -> list[tuple[Record, Record]]:
        """Return the baseline's and this strategy's runs on the same seed and test users."""
        theirs = self.runs[strategy]
        return [
            (run, theirs[seed])
            for seed, run in self.runs[baseline or self.baseline].items()
            if seed in theirs and np.array_equal(run.users, theirs[seed].users)
        ]


def read_study(folders: Sequence[Path]) -> Study:
    """Runs of one strategy are pooled across folders, unless they were set up differently."""
    summaries = {folder: read_json(folder / "summary.json") for folder in folders}
    found: dict[str, dict[str, list[tuple[Path, Record]]]] = defaultdict(lambda: defaultdict(list))
    images: dict[str, NDArray[np.uint8]] = {}
    for folder, summary in summaries.items():
        require_format(folder, summary.get("format"))
        if summary.get("data_fingerprint") != summaries[folders[0]].get("data_fingerprint"):
            raise InputError(f"{folder} and {folders[0]} were run on different data")
        rules = _rules(folder)
        for record in _records(folder, summary["runs"]):
            setup = _setup(summary, record.summary, rules.get(record.summary["folder"], {}))
            found[record.summary["strategy"]][setup].append((folder, record))
        images |= _images(folder / IMAGES, summary["dataset"])
    if not found:
        raise InputError(f"{folders[0]} holds no finished run")

    runs: dict[str, dict[int, Record]] = defaultdict(dict)
    for strategy, setups in found.items():
        for entries in setups.values():
            are_other_seeds = len({it.summary["seed"] for _, it in entries}) == len(entries)
            together = ", ".join(dict.fromkeys(str(folder) for folder, _ in entries))
            for folder, record in entries:
                name = f"{strategy} ({together if are_other_seeds else folder})"
                is_alone = are_other_seeds and len(setups) == 1
                runs[strategy if is_alone else name][record.summary["seed"]] = record
    failures = [failure for summary in summaries.values() for failure in summary["failed"]]
    models = ", ".join(dict.fromkeys(summary["model"] for summary in summaries.values()))
    facts = summaries[folders[0]] | {"model": models}
    measures = measures_of([run for summary in summaries.values() for run in summary["runs"]])
    shown = {
        shown_name(name, (it.summary for it in own.values())): own for name, own in runs.items()
    }
    return Study(shown, facts, failures, images, measures)


def _rules(folder: Path) -> dict[str, dict[str, Any]]:
    """Return the parameters and code of each run's rule, by the run's folder."""
    path = folder / "config.json"
    return {run["folder"]: run["rule"] for run in read_json(path)["runs"]} if path.exists() else {}


def _setup(shared: dict[str, Any], run: dict[str, Any], rule: dict[str, Any]) -> str:
    """Return text that is equal for two runs only if they differ in nothing but the seed."""
    keys = "model", "initial_model", "model_code", "loss", "loss_code"
    parts = run["settings"] | {"seed": None}, rule, {key: shared.get(key) for key in keys}
    return repr([sorted(it for it in part.items() if it[1] is not None) for part in parts])


def _images(path: Path, dataset: str) -> dict[str, NDArray[np.uint8]]:
    if not path.exists():
        return {}
    with reading(path), np.load(path, allow_pickle=False) as saved:
        if "allowed" not in saved and dataset not in _PUBLIC_IMAGES:
            return {}
        owners, pixels = saved["users"], saved["images"]
    return {user: pixels[owners == user] for user in np.unique(owners).tolist()}


def _records(folder: Path, runs: list[dict[str, Any]]) -> Iterable[Record]:
    rows: dict[tuple[str, int], list[list[str]]] = defaultdict(list)
    path, head = folder / "users.csv", []
    if runs:
        with reading(path), path.open(encoding="utf-8", newline="") as file:
            reader = csv.reader(file)
            head = next(reader, [])[2:]
            for strategy, seed, user, split, *cells in reader:
                if split == TEST:
                    rows[unescaped(strategy), int(seed)].append([unescaped(user), split, *cells])
    for run in runs:
        strategy, seed, metrics = run["strategy"], run["seed"], metric_names(run)
        if (strategy, seed) not in rows:
            raise InputError(f"{path} has no test users of {strategy}, seed {seed}")
        shared = {name: shared_column(name) for name in metrics if SHARED in run}
        if missing := {"user", "examples", *metrics, *shared.values()} - set(head):
            raise InputError(f"{path} has no column {min(missing)}")
        with reading(path):
            columns = dict(zip(head, zip(*rows[strategy, seed], strict=True), strict=True))
            users, sizes = np.array(columns["user"]), np.array(columns["examples"], int)
            values = {name: _floats(columns[name]) for name in metrics}
            shared_values = {name: _floats(columns[column]) for name, column in shared.items()}
        history = _numbers(folder / run["folder"] / "history.csv")
        weights = _numbers(folder / run["folder"] / "weights.csv")
        yield Record(run, users, sizes, values, history, weights, shared_values)


def _numbers(path: Path) -> Arrays:
    """Read all columns but the first, which is text. A file that is not there has none."""
    if not path.exists():
        return {}
    with reading(path), path.open(encoding="utf-8", newline="") as file:
        _, *columns = zip(*csv.reader(file), strict=True)
        return {name: _floats(cells) for name, *cells in columns}


def _floats(cells: Iterable[str]) -> NDArray[np.float64]:
    return np.array([cell or "nan" for cell in cells], float)
