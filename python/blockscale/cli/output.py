"""Tables go to standard output, and progress to standard error. Text is never read as markup."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Column, Table

T = TypeVar("T")

console = Console(markup=False, highlight=False, emoji=False)


def print_table(headers: Sequence[str], rows: Sequence[Sequence[str]], *, labels: int = 1) -> None:
    """The first `labels` columns are text, and the rest are numbers."""
    columns = [Column(h, justify="left" if i < labels else "right", overflow="fold") for i, h in enumerate(headers)]
    table = Table(*columns, box=box.SIMPLE_HEAD, collapse_padding=True)
    for row in rows:
        table.add_row(*row)
    console.print(table)


def with_progress(description: str, items: Sequence[T]) -> Iterator[T]:
    # Redrawn only between items: a thread that redraws would disturb timings.
    with Progress(console=Console(stderr=True), auto_refresh=False, transient=True) as progress:
        task = progress.add_task(description, total=len(items))
        for item in items:
            progress.refresh()
            yield item
            progress.advance(task)
