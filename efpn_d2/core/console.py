"""Progress bars and tables on the terminal."""

from collections.abc import Iterable, Iterator, Sequence

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

# No markup: class and file names are users' text.
console = Console(markup=False, highlight=False, emoji=False)


def progress_bar(visible: bool = True) -> Progress:
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        console=console,
        transient=True,
        refresh_per_second=2,
        speed_estimate_period=120,
        disable=not (visible and console.is_terminal),
    )


def track[T](items: Iterable[T], description: str, total: int | None = None, visible: bool = True) -> Iterator[T]:
    with progress_bar(visible) as bar:
        yield from bar.track(items, total=total, description=description)


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A table with its first column aligned left and the others right."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for index, name in enumerate(header):
        table.add_column(name, justify="right" if index else "left")
    for row in rows:
        table.add_row(*map(str, row))
    renderer = Console(markup=False, emoji=False, highlight=False, color_system=None, width=200)
    with renderer.capture() as captured:
        renderer.print(table)
    return captured.get().rstrip("\n")
