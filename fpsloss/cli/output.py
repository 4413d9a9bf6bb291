"""Terminal output that the commands share."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn
from rich.table import Table

# Titles and error messages hold brackets and colons, and must stay text.
console = Console(markup=False, emoji=False, highlight=False)
remarks = Console(markup=False, emoji=False, highlight=False, stderr=True, soft_wrap=True)


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def bars() -> Progress:
    columns = "{task.description}", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    hidden = not (is_first_rank() and remarks.is_terminal)
    return Progress(*columns, console=remarks, transient=True, disable=hidden)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    shown = Table(*header, box=None, pad_edge=False)
    for row in rows:
        shown.add_row(*row)
    console.print(shown)


def scores(title: str, found: Mapping[str, Any]) -> None:
    """What `Run.evaluate` returns."""
    console.print(f"{title}: {found['queries']:,} queries", soft_wrap=True)
    header = "", *(f"{name}@{found['k']}" for name in ("Recall", "NDCG", "MRR")), "coverage"
    names = "model", "popularity"
    table(header, ([name, *(f"{x:.4f}" for x in found[name].values())] for name in names))


def fail(message: str) -> NoReturn:
    typer.echo(f"fpsloss: {message}", err=True)
    raise typer.Exit(1)
