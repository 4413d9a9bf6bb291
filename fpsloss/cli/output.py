"""Terminal output that the commands share."""

from collections.abc import Iterable, Sequence
from typing import NoReturn

import typer
from rich.console import Console
from rich.table import Table

# Titles and error messages hold brackets and colons, and must stay text.
console = Console(markup=False, emoji=False, highlight=False)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    shown = Table(*header, box=None, pad_edge=False)
    for row in rows:
        shown.add_row(*row)
    console.print(shown)


def fail(message: str) -> NoReturn:
    typer.echo(f"fpsloss: {message}", err=True)
    raise typer.Exit(1)
