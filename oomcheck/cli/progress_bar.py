"""What a terminal shows while a check runs. It is gone when the report is printed."""

from collections.abc import Iterable
from datetime import timedelta
from typing import TYPE_CHECKING, TextIO

from rich import progress as bars
from rich.console import Console, RenderableType
from rich.text import Text

from oomcheck.report.wording import printable

if TYPE_CHECKING:
    from oomcheck.result import Result


class _TimeLeft(bars.ProgressColumn):
    def render(self, task: bars.Task) -> Text:
        return Text(f"{timedelta(seconds=task.time_remaining)} left" if task.time_remaining else "")


class ProgressBar(bars.Progress):
    def __init__(self, terminal: TextIO, title: str) -> None:
        console = Console(file=terminal)
        self._prefix, self._verdict = f"{printable(title)}: " if title else "", list[Text]()
        super().__init__(
            bars.SpinnerColumn("line" if console.options.ascii_only else "dots"),
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(bar_width=20),
            bars.TextColumn("{task.fields[count]}"),
            _TimeLeft(),
            console=console,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self.add_task(f"{self._prefix}Starting", total=None, count="")

    def __call__(self, stage: str, done: int, total: int | None) -> None:
        task = self.tasks[0]
        if task.description != self._prefix + stage or done < task.completed:
            self.reset(task.id, completed=done)  # the last stage's speed says nothing of this one's
        task.total, task.finished_time = total, None  # `update` cannot take a total away again
        count = f"{done:,}/{total:,}" if total else ""
        self.update(task.id, description=self._prefix + stage, completed=done, count=count)

    def show_verdict(self, result: "Result") -> None:
        """It stays above the bar while the searches and remedies run."""
        self._verdict = [Text.assemble((result.verdict.upper(), "bold"), "  ", printable(result.reason))]
        self.refresh()

    def get_renderables(self) -> Iterable[RenderableType]:
        return [*self._verdict, *super().get_renderables()]
