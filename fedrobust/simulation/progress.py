"""What a person sees while runs are under way."""

import numpy as np
from rich.progress import MofNCompleteColumn, TaskID

from fedrobust._util.terminal import notices, progress_bar
from fedrobust.results.checkpoint import RunState
from fedrobust.simulation.plan import RunSpec


class Progress:
    """A bar for each run, and notices. Warnings are shown even if it is not `visible`."""

    def __init__(self, visible: bool) -> None:
        self._visible, self._said = visible, set[str]()
        self.start_afresh()

    def start_afresh(self) -> None:
        """Leave the bars so far on the screen as they are."""
        self.bars = progress_bar(MofNCompleteColumn(), visible=self._visible)
        self._lines: dict[str, TaskID] = {}

    def say_once(self, subject: str, text: str, is_warning: bool = False) -> None:
        if subject not in self._said and (self._visible or is_warning):
            notices.print(f"{subject}: {text}", style="yellow" if is_warning else None)
        self._said.add(subject)

    def show(self, run: RunSpec, rounds: int) -> None:
        if run.name not in self._lines:
            total = run.settings.rounds
            self._lines[run.name] = self.bars.add_task(run.name, total=total, completed=rounds)
        self.bars.update(self._lines[run.name], completed=rounds)

    def finish(self, run: RunSpec, state: RunState) -> None:
        if failures := int(np.sum(state.history["users_failed"])):
            message = f"{run.name}: left out {failures:,} NaN or infinite losses or updates"
            notices.print(message, style="yellow")
        idle = int(np.sum(state.history["users_trained"] == 0))
        if idle and not run.settings.is_private:  # whose noise changes the model all the same
            notices.print(f"{run.name}: {idle:,} rounds changed nothing", style="yellow")
