"""Arguments that several commands take."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from fpsloss.twotower.config import DataConfig


class Mark(StrEnum):
    point = "."
    comma = ","


Run = Annotated[Path, typer.Argument(help="A folder that `fpsloss train` wrote.")]
K = Annotated[int, typer.Option("-k", "--k", min=1, help="Docs for each query.")]
QueryCol = Annotated[str | None, typer.Option(metavar="C", help="Users, or texts that ask.")]
DocCol = Annotated[str | None, typer.Option(metavar="C", help="Items, or texts that answer.")]
RelevanceCol = Annotated[
    str | None, typer.Option(metavar="C", help="A row is positive if this is above 0; '' for none.")
]
Sep = Annotated[str | None, typer.Option(metavar="S", help="The separator, if it is not found.")]
Header = Annotated[
    bool | None,
    typer.Option("--header/--no-header", help="Without one, the first columns are query and doc."),
]
Decimal = Annotated[Mark | None, typer.Option(help="The decimal mark; the other groups thousands.")]
Device = Annotated[str | None, typer.Option(help="By default the GPU, if there is one.")]
KeepSeen = Annotated[bool, typer.Option("--keep-seen", help="Also rank a query's training docs.")]


def layout(
    query_col: QueryCol,
    doc_col: DocCol,
    relevance_col: RelevanceCol,
    sep: Sep,
    header: Header,
    decimal: Decimal,
) -> "DataConfig":
    """How to read a log whose times play no part."""
    from fpsloss.twotower.config import DataConfig

    return DataConfig(
        query_col=query_col,
        doc_col=doc_col,
        time_col="",
        relevance_col=relevance_col,
        sep=sep,
        header=header,
        decimal=None if decimal is None else decimal.value,
    )
