"""Tables for other programs to read."""

import csv
import gzip
from collections.abc import Iterable
from pathlib import Path
from typing import TextIO

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from torch import Tensor

from fpsloss.twotower.errors import InputError
from fpsloss.twotower.files import PARQUET
from fpsloss.twotower.storage import atomic

_SEPARATORS = {".csv": ",", ".txt": ",", "": ",", ".tsv": "\t"}
_NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"


def _as_text(cells: "pd.Series[str]") -> "pd.Series[str]":
    """An apostrophe before whatever a spreadsheet would run as a formula."""
    formula = cells.str.match(r"[=+\-@\t\r]") & ~cells.str.fullmatch(_NUMBER)
    return cells.mask(formula, "'" + cells)


def write_csv(parts: Iterable[pd.DataFrame], file: TextIO, sep: str = ",") -> None:
    for index, part in enumerate(parts):
        texts = [name for name in part.columns if isinstance(part[name].dtype, pd.StringDtype)]
        safe = {name: _as_text(part[name]) for name in texts}
        # A spreadsheet may also start a cell after one of these, which csv would leave unquoted.
        breaks = any(cells.str.contains(r"[\r\t,;]").any() for cells in safe.values())
        part.assign(**safe).to_csv(
            file,
            sep=sep,
            header=index == 0,
            index=False,
            lineterminator="\n",
            quoting=csv.QUOTE_NONNUMERIC if breaks else csv.QUOTE_MINIMAL,
        )


def write_table(parts: Iterable[pd.DataFrame], path: Path) -> None:
    """Parquet, or CSV or TSV that may be gzipped, by the name. Parquet holds every id exactly."""
    zipped, parquet = path.suffix.lower() == ".gz", path.suffix.lower() in PARQUET
    sep = _SEPARATORS.get((path.with_suffix("") if zipped else path).suffix.lower())
    if sep is None and not parquet:
        raise InputError(f"cannot write {path}: name it .csv, .tsv, .csv.gz or .parquet")
    with atomic(path) as scratch:
        if sep:
            with (gzip.open if zipped else open)(
                scratch, "wt", encoding="utf-8", newline=""
            ) as file:
                write_csv(parts, file, sep)
            return
        tables = (pa.Table.from_pandas(part, preserve_index=False) for part in parts)
        first = next(tables)
        with pq.ParquetWriter(scratch, first.schema) as writer:
            writer.write_table(first)
            for table in tables:
                writer.write_table(table)


def write_vectors(ids: "pd.Index[str]", vectors: Tensor, path: Path) -> None:
    cells = pa.FixedSizeListArray.from_arrays(vectors.cpu().numpy().ravel(), vectors.shape[1])
    with atomic(path) as scratch:
        pq.write_table(pa.table({"id": pa.array(ids, pa.string()), "vector": cells}), scratch)
