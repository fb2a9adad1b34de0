"""The run folder. One process holds it at a time, and a run in it is never overwritten."""

import re
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import torch
from filelock import FileLock, Timeout
from safetensors.torch import save

from fedrobust._util.files import SCRATCH_PREFIX, read_json, write_bytes, write_json
from fedrobust.errors import InputError
from fedrobust.results.checkpoint import (
    FORMAT,
    Failure,
    RunState,
    read_checkpoint,
    require_format,
    write_checkpoint,
)
from fedrobust.results.csv_files import write_csv
from fedrobust.results.result import Result
from fedrobust.results.resume import SETTINGS_IN_FORMAT_1, Config, merged, saved_rule
from fedrobust.results.state_store import prune

CONFIG, CHECKPOINT, HISTORY, LOCK = "config.json", "checkpoint.npz", "history.csv", "lock"
RUNS, LOGS, STATES = "runs", "tensorboard", "states.sqlite"
_OURS = (CONFIG, RUNS, LOGS, "summary.json", "users.csv", "histogram.png", "report.html")


class RunFiles:
    """One run's own folder."""

    def __init__(self, root: Path, name: str, shards: int) -> None:
        self.name, self.path, self.shards = name, root / name, shards
        self.states = self.path / STATES

    def load(self) -> RunState:
        path = self.path / CHECKPOINT
        return read_checkpoint(path) if path.exists() else RunState()

    @property
    def was_finished(self) -> bool:
        return (self.path / HISTORY).exists()

    def rounds_done(self) -> int | None:
        """Return None for a run that has not begun. A finished one may have lost its checkpoint."""
        has_begun = (self.path / CHECKPOINT).exists() or self.was_finished
        return self.load().rounds_done if has_begun else None

    def save(self, state: RunState) -> None:
        write_checkpoint(self.path / CHECKPOINT, state)
        # Only now, since the checkpoint before this one needed the older states.
        if self.states.exists():
            prune(self.states, state.rounds_done, state.earlier.rounds_done if state.earlier else 0)

    def publish(self, result: Result) -> None:
        if result.has_trained_model:
            self._publish_model(result)
        write_csv(self.path / HISTORY, [result.history])
        if result.weights:
            write_csv(self.path / "weights.csv", [result.weights])

    def _publish_model(self, result: Result) -> None:
        dataset = result.summary["dataset"]
        model = {key: value.clone().contiguous() for key, value in result.saved_tensors().items()}
        scaling = {key: torch.from_numpy(value) for key, value in result.scaling._asdict().items()}
        for name, tensors in (("model", model), ("scaling", scaling)):
            write_bytes(self.path / f"{name}.safetensors", save(tensors, {"dataset": dataset}))
        interface = {"dataset": dataset, "interface": asdict(result.signature)}
        interface["sample_outputs"] = result.sample_outputs()
        write_json(self.path / "interface.json", interface)


class RunFolder:
    """Claims `path` for the length of a `with` block, and gives it back if no run was saved."""

    def __init__(self, path: Path, resume: bool = False) -> None:
        self.path, self._resume = path.expanduser(), resume

    def __enter__(self) -> Self:
        self._existed = self.path.exists()
        self._lock = FileLock(self.path / LOCK, blocking=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._require_free()
            self._lock.acquire()
        except Timeout:
            raise InputError(f"another process is writing to {self.path}") from None
        except OSError as error:
            raise InputError(f"cannot create {self.path}: {error.strerror}") from error
        try:
            self._require_free()  # another process may have come and gone since the first look
        except InputError:
            self._lock.release()
            raise
        self._was_empty = not (self.path / CONFIG).exists()
        for pattern in ("", f"{RUNS}/*/"):
            for scratch in self.path.glob(f"{pattern}{SCRATCH_PREFIX}*"):
                scratch.unlink()
        return self

    def __exit__(self, *_: object) -> None:
        try:
            if self._was_empty and not self.has_checkpoints:
                for name in (RUNS, LOGS):
                    shutil.rmtree(self.path / name, ignore_errors=True)
                for name in (CONFIG, LOCK):
                    (self.path / name).unlink(missing_ok=True)
                if not self._existed and not any(self.path.iterdir()):
                    self.path.rmdir()
        finally:
            self._lock.release()

    @property
    def has_checkpoints(self) -> bool:
        return any(self.path.glob(f"{RUNS}/*/{CHECKPOINT}"))

    @property
    def begun(self) -> Config | None:
        """The saved configuration, if any run in it has a checkpoint or a result."""
        has_runs = self.has_checkpoints or any(self.path.glob(f"{RUNS}/*/{HISTORY}"))
        exists = (self.path / CONFIG).exists() and has_runs
        return read_json(self.path / CONFIG) if exists else None

    def saved_names(self, runs: list[Config]) -> dict[str, str]:
        """Find the strategies that the folder holds under another name, as after a file's move."""
        saved = (self.begun or {}).get("runs", [])
        wanted = {run["strategy"]: run for run in runs}
        known = {run["strategy"]: run for run in saved}
        names: dict[str, str] = {}
        for old in (run for name, run in known.items() if name not in wanted):
            for name, new in wanted.items():
                if name not in known and name not in names and _is_same_method(old, new):
                    names[name] = old["strategy"]
                    break
        return names

    def adopt(self, shared: Config, runs: list[Config]) -> list[RunFiles]:
        """Record what is to be run, if it agrees with what the folder holds."""
        # A folder keeps the format that it was begun in, which decides its runs' defaults.
        format = (self.begun or {}).get("format", FORMAT)
        config: Config = {"format": format, "shared": shared, "runs": runs}
        if (self.path / CONFIG).exists():
            saved = read_json(self.path / CONFIG)
            require_format(self.path, saved.get("format"))
            begun = (RunFiles(self.path, run["folder"], 0) for run in saved["runs"])
            progress = {files.name: files.rounds_done() for files in begun}
            done = {name: rounds for name, rounds in progress.items() if rounds is not None}
            try:
                config = merged(saved, config, done)
            except InputError as error:
                raise InputError(f"cannot resume {self.path}: {error}") from None
        new = [run for run in config["runs"] if "folder" not in run]
        numbered = (re.match(r"\d+", path.name) for path in self.path.glob(f"{RUNS}/*"))
        taken = [int(match[0]) for match in numbered if match]
        for number, run in enumerate(new, max(taken, default=0) + 1):
            strategy = re.sub(r"[^A-Za-z0-9.]+", "-", run["strategy"])[-60:].strip("-")
            run["folder"] = f"{RUNS}/{number:02}-{strategy}-seed{run['seed']}"
        for run in config["runs"]:
            if not re.fullmatch(rf"{RUNS}/\d[\w.-]+", run["folder"]):
                raise InputError(f"{self.path / CONFIG} names a folder outside it: {run['folder']}")
        self._config = config
        return [RunFiles(self.path, run["folder"], run["shards"]) for run in config["runs"]]

    def commit(self) -> None:
        write_json(self.path / CONFIG, self._config)

    def summarize(
        self, results: dict[str, Result], failures: list[Failure], provenance: dict[str, Any]
    ) -> None:
        """Write the files that cover all finished runs, which are given by their folders."""
        if results:
            write_csv(self.path / "users.csv", [result.users for result in results.values()])
        summary = {"format": FORMAT} | self._config["shared"] | provenance
        summary["runs"] = [result.summary | {"folder": name} for name, result in results.items()]
        summary["failed"] = [failure._asdict() for failure in failures]
        write_json(self.path / "summary.json", summary)

    def _require_free(self) -> None:
        resumable = (self.path / CONFIG).exists()
        if any((self.path / name).exists() for name in _OURS) and not (self._resume and resumable):
            way_on = ", or resume it" if resumable else ""
            raise InputError(f"{self.path} already holds a run; choose another folder{way_on}")


def _is_same_method(old: Config, new: Config) -> bool:
    same_rule = all(new["rule"].get(key) == it for key, it in saved_rule(old, new).items())
    settings = SETTINGS_IN_FORMAT_1 | old["settings"]
    keys = settings.keys() - {"seed", "rounds"}
    return same_rule and all(new["settings"].get(key) == settings[key] for key in keys)
