"""`fpsloss evaluate`, `recommend` and `embed`: what to do with a run."""

import json
import sys
from collections.abc import Generator, Iterable
from contextlib import closing
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fpsloss.cli import options
from fpsloss.cli.guard import guarded
from fpsloss.cli.output import bars, fail, remarks, scores

if TYPE_CHECKING:
    import pandas as pd


class Side(StrEnum):
    doc = "doc"
    query = "query"


def evaluate(
    run: options.Run,
    file: Annotated[Path, typer.Argument(help="Held-out rows, laid out like the training log.")],
    k: options.K = 20,
    query_col: options.QueryCol = None,
    doc_col: options.DocCol = None,
    relevance_col: options.RelevanceCol = None,
    sep: options.Sep = None,
    header: options.Header = None,
    decimal: options.Decimal = None,
    keep_seen: options.KeepSeen = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    device: options.Device = None,
) -> None:
    """Measure Recall, NDCG, MRR and coverage over all docs, beside popularity."""
    with guarded():
        from fpsloss.twotower import Run

        layout = options.layout(query_col, doc_col, relevance_col, sep, header, decimal)
        loaded = Run.load(run, device)
        found = loaded.evaluate(loaded.read(file, layout), k, keep_seen)
    if as_json:
        typer.echo(json.dumps(found, indent=2))
    else:
        scores(str(file), found)


def recommend(
    run: options.Run,
    k: options.K = 20,
    out: Annotated[
        Path | None, typer.Option(help="CSV, TSV or Parquet. Printed if not given.")
    ] = None,
    query: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="Only this query; repeatable.")
    ] = None,
    queries: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Only the queries in this table.")
    ] = None,
    history: Annotated[
        list[str] | None,
        typer.Option(metavar="IDS", help="A new query's docs, oldest first: a,b,c, or repeated."),
    ] = None,
    text: Annotated[list[str] | None, typer.Option(help="A new query's text; repeatable.")] = None,
    keep_seen: options.KeepSeen = False,
    ann: Annotated[
        bool, typer.Option("--ann", help="Search a faiss index, and report its recall.")
    ] = False,
    save_index: Annotated[
        Path | None, typer.Option(metavar="FILE", help="As --ann, and write the index.")
    ] = None,
    device: options.Device = None,
) -> None:
    """Write each query's best unseen docs: query_id, doc_id, rank, score."""
    with guarded():
        from fpsloss.twotower import Run, export
        from fpsloss.twotower.data import read_queries

        loaded, index = Run.load(run, device), None
        if queries:
            query = [*(query or []), *read_queries(queries, loaded.config.data)]
        if history:
            known = loaded.ids("doc")  # an id may itself hold a comma
            history = [
                doc for ids in history for doc in ([ids] if ids in known else ids.split(","))
            ]
        if ann or save_index:
            index, recall = loaded.index(k)
            remarks.print(f"The index finds {recall:.1%} of the exact top {k} (its recall)")
            if save_index:
                index.save(save_index)
        parts = loaded.recommend_in_parts(
            k, query or None, history or None, text or None, keep_seen, index
        )
        if out:
            asked = query or text or (["new"] if history else loaded.ids("query"))
            with closing(_counted(parts, len(asked))) as counted:
                export.write_table(counted, out)
            remarks.print(f"Wrote {out}")
        else:
            export.write_csv(parts, sys.stdout)


def _counted(
    parts: Iterable["pd.DataFrame"], queries: int
) -> Generator["pd.DataFrame", None, None]:
    with bars() as bar:
        task = bar.add_task("queries", total=queries)
        for part in parts:
            yield part
            bar.advance(task, int((part["rank"] == 1).sum()))


def embed(
    run: options.Run,
    out: Annotated[
        Path | None, typer.Option(help="A Parquet file. By default, both sides go into the run.")
    ] = None,
    side: Annotated[Side | None, typer.Option(help="With --out, doc by default.")] = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="The towers' own vectors: no normalization or prior.")
    ] = False,
    device: options.Device = None,
) -> None:
    """Write vectors with their ids as Parquet. Their dot products are the model's scores."""
    with guarded():
        from fpsloss.twotower import Run, export, files, storage

        if out and out.suffix.lower() not in files.PARQUET:
            fail(f"--out must end in .parquet; got {out}")
        loaded = Run.load(run, device)
        for one in [side or Side.doc] if side or out else Side:
            path = out or run / storage.VECTORS[one]
            export.write_vectors(loaded.ids(one.value), loaded.vectors(one.value, raw), path)
            remarks.print(f"Wrote {len(loaded.ids(one.value)):,} {one} vectors to {path}")
