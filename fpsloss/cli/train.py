"""`fpsloss train`."""

import tomllib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fpsloss.cli import options
from fpsloss.cli.guard import guarded
from fpsloss.cli.output import bars, console, fail, is_first_rank, remarks, scores

if TYPE_CHECKING:
    from fpsloss.twotower import schedule


def _option(text: str, metavar: str | None = None, *names: str) -> Any:
    return typer.Option(*names, help=text, metavar=metavar, show_default=False)


def train(
    data: Annotated[Path, typer.Argument(help="CSV, TSV, Parquet or JSON Lines; may be gzipped.")],
    out: Annotated[Path, _option("The folder to write the run to.", "RUN")],
    test: Annotated[Path | None, _option("Rows to evaluate the final model on.", "FILE")] = None,
    query_col: options.QueryCol = None,
    doc_col: options.DocCol = None,
    time_col: Annotated[str | None, _option("When a row happened; '' for none.", "C")] = None,
    relevance_col: options.RelevanceCol = None,
    sep: options.Sep = None,
    header: options.Header = None,
    decimal: options.Decimal = None,
    time_format: Annotated[str | None, _option("As for strptime: '%d/%m/%Y'.", "F")] = None,
    epochs: Annotated[int | None, _option("The most that validation picks from.", "N")] = None,
    batch_size: Annotated[int | None, _option("Rows a step, over all ranks.", "N")] = None,
    query_tower: Annotated[
        str | None, _option("history (the default), transformer, id, features or text.", "KIND")
    ] = None,
    doc_tower: Annotated[str | None, _option("id (the default), features or text.", "KIND")] = None,
    loss: Annotated[
        str | None,
        _option("fps (the default), sigmoid, softmax, pair_ce, triplet or cosine.", "NAME"),
    ] = None,
    k: Annotated[int | None, _option("The cut-off of the metrics.", "K", "-k")] = None,
    seed: Annotated[int | None, _option("0 by default.", "N")] = None,
    device: options.Device = None,
    config: Annotated[Path | None, _option("A TOML file; flags go on top of it.", "FILE")] = None,
    assignments: Annotated[
        list[str] | None, _option("Any setting, as in loss.scale=8.", "KEY=VALUE", "--set")
    ] = None,
    init_from: Annotated[Path | None, _option("A run to fine-tune.", "RUN")] = None,
    freeze: Annotated[str | None, _option("With --init-from: query or doc.", "SIDE")] = None,
    resume: Annotated[bool, _option("Continue a stopped run.", None, "--resume")] = False,
    overwrite: Annotated[bool, _option("Replace the run in --out.", None, "--overwrite")] = False,
) -> None:
    """Train a two-tower model on a log of interactions or text pairs."""
    flags = {
        "data.query_col": query_col,
        "data.doc_col": doc_col,
        "data.time_col": time_col,
        "data.relevance_col": relevance_col,
        "data.sep": sep,
        "data.header": header,
        "data.decimal": decimal and decimal.value,
        "data.time_format": time_format,
        "epochs": epochs,
        "batch_size": batch_size,
        "query.tower": query_tower,
        "doc.tower": doc_tower,
        "loss.name": loss,
        "validation.k": k,
        "seed": seed,
        "device": device,
        "freeze": freeze,
    }
    with guarded(), progress_bar() as show:
        from fpsloss import twotower
        from fpsloss.twotower.config import read_settings

        settings = read_settings(config) if config else {}
        settings |= dict(map(_assignment, assignments or []))
        settings |= {key: value for key, value in flags.items() if value is not None}
        run = twotower.train(
            data,
            out,
            settings,
            test=test,
            init_from=init_from,
            resume=resume,
            overwrite=overwrite,
            on_progress=show,
        )
    if not is_first_rank():
        return
    if run.metrics["validation"]:
        scores(f"\nValidation, epoch {run.metrics['best_epoch']}", run.metrics["validation"])
    if test:
        scores("\nTest", run.metrics["test"])
    console.print(f"\nThe run is in {out}", soft_wrap=True)


def _assignment(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        fail(f"--set takes KEY=VALUE, as in loss.scale=8; got {text!r}")
    try:
        return key.strip(), tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return key.strip(), value


@contextmanager
def progress_bar() -> Iterator[Callable[["schedule.Progress"], None]]:
    """A bar for the epoch in hand, and a line for each finished one."""
    with bars() as bar:
        task = bar.add_task("reading", total=None)

        def show(at: "schedule.Progress") -> None:
            label = f"epoch {at.epoch:2}" + (" on all rows" if at.phase == "final" else "")
            if at.step == 1:
                bar.reset(task)
            bar.update(task, description=label, completed=at.step, total=at.steps)
            if at.record and is_first_rank():
                found = at.record.get("validation")
                recall = f"  validation recall {found['recall']:.4f}" if found else ""
                remarks.print(f"{label}  loss {at.record['loss']:.4f}{recall}")

        yield show
