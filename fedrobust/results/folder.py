"""The run folder. It is whole after every finished run, and an existing one is never reused."""

import csv
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save

from fedrobust.errors import InputError
from fedrobust.files import replacing
from fedrobust.results.result import Columns, Result

FORMAT = 1
RUNS = "runs"
# A spreadsheet runs a cell that starts with one of these as a formula.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class RunFolder:
    """Claims `path` for the length of a `with` block, and gives it back if nothing was added."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.results: list[Result] = []

    def __enter__(self) -> "RunFolder":
        self._existed = self.path.exists()
        try:
            for name in ("summary.json", "users.csv", "histogram.png"):
                if (self.path / name).exists():
                    raise FileExistsError
            (self.path / RUNS).mkdir(parents=True)  # of two processes, only one gets past this
        except FileExistsError:
            raise InputError(f"{self.path} already holds a run; choose another folder") from None
        except OSError as error:
            raise InputError(f"cannot create {self.path}: {error.strerror}") from error
        return self

    def __exit__(self, *_: object) -> None:
        if not any((self.path / RUNS).iterdir()):
            (self.path / RUNS).rmdir()
            if not self._existed and not any(self.path.iterdir()):
                self.path.rmdir()

    def add(self, result: Result, provenance: dict[str, Any]) -> None:
        from fedrobust.results.histogram import draw_histogram

        self.results.append(result)
        dataset, folder = (
            result.summary["dataset"],
            self.path / self._run_name(len(self.results) - 1),
        )
        tensors = {
            name: value.clone().contiguous() for name, value in result.model.state_dict().items()
        }
        scaling = {
            name: torch.from_numpy(value) for name, value in result.scaling._asdict().items()
        }
        for name, content in (("model", tensors), ("scaling", scaling)):
            with replacing(folder / f"{name}.safetensors") as scratch:
                scratch.write_bytes(save(content, {"dataset": dataset}))
        _write_csv(folder / "history.csv", [result.history])
        _write_csv(self.path / "users.csv", (run.users for run in self.results))
        runs = [run.summary | {"folder": self._run_name(i)} for i, run in enumerate(self.results)]
        summary = {"format": FORMAT, "dataset": dataset, **provenance, "runs": runs}
        with replacing(self.path / "summary.json") as scratch:
            scratch.write_text(json.dumps(summary, indent=2) + "\n")
        with replacing(self.path / "histogram.png") as scratch:
            draw_histogram(self.results, scratch)

    def _run_name(self, index: int) -> str:
        summary = self.results[index].summary
        strategy = re.sub(r"[^A-Za-z0-9.]+", "-", summary["strategy"])[-60:].strip("-")
        return f"{RUNS}/{index + 1:02}-{strategy}-seed{summary['seed']}"


def _write_csv(path: Path, tables: Iterable[Columns]) -> None:
    with replacing(path) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        for index, columns in enumerate(tables):
            if not index:
                writer.writerow(columns)
            cells = (map(_as_text, column.tolist()) for column in columns.values())
            writer.writerows(zip(*cells, strict=True))


def _as_text(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell
