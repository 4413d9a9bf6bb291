"""`fpsloss diagnose`."""

import json
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fpsloss.cli import options
from fpsloss.cli.guard import guarded
from fpsloss.cli.output import console, fail, remarks, table

if TYPE_CHECKING:
    from fpsloss.diagnostics import BiasReport


class Similarity(StrEnum):
    cosine = "cosine"
    dot = "dot"


def _for_files(text: str, metavar: str | None = "FILE") -> Any:
    return typer.Option(help=text, metavar=metavar, rich_help_panel="For a file of embeddings")


def diagnose(
    source: Annotated[
        Path,
        typer.Argument(help="A run, or docs' embeddings: Parquet, CSV, JSON Lines or .npy."),
    ],
    out: Annotated[
        Path | None, typer.Option(help="The HTML page. By default in the run, or beside the file.")
    ] = None,
    test: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Held-out rows, to compare recall.")
    ] = None,
    k: options.K = 20,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    keep_seen: options.KeepSeen = False,
    query_col: options.QueryCol = None,
    doc_col: options.DocCol = None,
    relevance_col: options.RelevanceCol = None,
    sep: options.Sep = None,
    header: options.Header = None,
    decimal: options.Decimal = None,
    device: options.Device = None,
    counts: Annotated[Path | None, _for_files("Ids and counts, or a .npy of counts.")] = None,
    train: Annotated[Path | None, _for_files("The training log: counts and seen docs.")] = None,
    queries: Annotated[Path | None, _for_files("Queries' embeddings; else docs ask.")] = None,
    id_col: Annotated[str | None, _for_files("The column of ids.", "C")] = None,
    vector_col: Annotated[
        list[str] | None, _for_files("A column of lists, or repeated for each dimension.", "C")
    ] = None,
    count_col: Annotated[str | None, _for_files("The column of counts.", "C")] = None,
    similarity: Annotated[Similarity | None, _for_files("What training used.", None)] = None,
) -> None:
    """Find out whether embedding norms follow popularity, and what that does to the top k."""
    is_run = source.is_dir()
    if out and out.suffix.lower() not in (".html", ".htm"):
        fail(f"--out must end in .html; got {out}")
    if is_run and any([counts, train, queries, id_col, vector_col, count_col, similarity]):
        fail(f"{source} is a run, so it takes none of the options for a file of embeddings")
    with guarded():
        from fpsloss.diagnostics import sources
        from fpsloss.diagnostics.page import write_page
        from fpsloss.diagnostics.vectors import Layout
        from fpsloss.twotower import Run, storage

        out = out or (source / storage.DIAGNOSIS if is_run else storage.diagnosis_of(source))
        logs = options.layout(query_col, doc_col, relevance_col, sep, header, decimal)
        if is_run:
            run = Run.load(source, device)
            subject = sources.from_run(run, run.read(test, logs) if test else None, keep_seen)
        else:
            subject = sources.from_files(
                source,
                Layout(id_col, tuple(vector_col or ()), count_col, logs),
                logs,
                counts=counts,
                train=train,
                queries=queries,
                test=test,
                keep_seen=keep_seen,
                similarity=None if similarity is None else similarity.value,
            )
        report = subject.report(k)
        write_page(report, out, source.resolve().name, subject.ids.tolist(), subject.titles)
    if as_json:
        typer.echo(json.dumps(report.to_json(), indent=2))
    else:
        _summary(report)
    remarks.print(f"Wrote {out}")


def _summary(report: "BiasReport") -> None:
    serving, first, last = report.serving, report.buckets[0], report.buckets[-1]
    console.print(report.verdict)
    if report.fit:
        console.print(
            f"The median norm is {first.median:.3g} at a count of {first.label}, and "
            f"{last.median:.3g} at {last.label}.\n"
            f"A line through norm^4 against count has R^2 {report.fit.r2:.2f}."
        )
    asking = "docs as queries" if serving.docs_as_queries else "queries"
    console.print(
        f"\nThe top {serving.k} of {serving.queries:,} {asking}. The head is {serving.head_docs:,} "
        f"of {report.docs:,} docs, with {serving.head_interactions:.0%} of the interactions."
    )
    rows = (
        [
            name,
            f"{one.head_share:.1%}",
            f"{one.coverage:.1%}",
            "needs --test" if one.recall is None else f"{one.recall:.4f}",
        ]
        for name, one in (("dot", serving.dot), ("cosine", serving.cosine))
    )
    table(("", "head share", "coverage", "recall"), rows)
    console.print()
    for step in report.advice:
        console.print(f"- {step}")
