"""`fpsloss experiments`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from fpsloss.cli import movielens, options
from fpsloss.cli.guard import guarded
from fpsloss.cli.output import console, fail, remarks, table


def experiments(
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="The folder for the plots and results.json.")
    ],
    data: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Interactions for 8 and on; MovieLens by default."),
    ] = None,
    query_col: options.QueryCol = None,
    doc_col: options.DocCol = None,
    relevance_col: options.RelevanceCol = None,
    sep: options.Sep = None,
    header: options.Header = None,
    decimal: options.Decimal = None,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1)] = 0,
) -> None:
    """Measure when embeddings move orthogonally, and when their norms follow popularity."""
    if out.exists() and not out.is_dir():
        fail(f"{out} is a file; --out names a folder")
    with guarded("train" if data else "demo"):
        from fpsloss.diagnostics.experiments import run_experiments, share
        from fpsloss.twotower.data import read_log

        layout = options.layout(query_col, doc_col, relevance_col, sep, header, decimal)
        log, _ = read_log(data or movielens.ratings()[["userId", "movieId"]], layout)
        source = data or movielens.CREDIT
        remarks.print(f"8 and on train on {len(log):,} rows of {source}")
        results = run_experiments(
            log, out, seed, lambda found: remarks.print(f"ran {found['number']}: {found['name']}")
        )

    def side(found: dict[str, Any]) -> str:
        failed = "".join(f" ({n})" for n in found["failed_conditions"])
        return f"{share(found['orthogonal']):>6}{failed}"

    console.print("\nMoves that were orthogonal, and (conditions that fail):")
    rows = (
        [
            str(found["number"]),
            found["name"],
            side(found["query"]),
            side(found["doc"]),
            "" if found.get("pearson") is None else f"{found['pearson']:5.2f}",
        ]
        for found in results
    )
    table(("#", "setup", "query", "doc", "Pearson"), rows)
    wrong = [f"{found['number']} {cell}" for found in results for cell in found["disagrees"]]
    verdict = f"Against the theory: {', '.join(wrong)}" if wrong else "1 to 9 agree with the theory"
    console.print(f"\n{verdict}. The plots and results.json are in {out}", soft_wrap=True)
