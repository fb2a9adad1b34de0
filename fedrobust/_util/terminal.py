"""Progress bars and notices. They go to standard error, which leaves standard output to results."""

from rich.console import Console
from rich.progress import BarColumn, Progress, ProgressColumn, TextColumn, TimeRemainingColumn

# Without markup, so that file names and user ids stay text.
notices = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def progress_bar(amount: ProgressColumn, *, visible: bool = True) -> Progress:
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        amount,
        TimeRemainingColumn(elapsed_when_finished=True),
        console=notices,
        refresh_per_second=4,
        disable=not visible,
    )
