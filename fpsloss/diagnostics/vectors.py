"""Files of embeddings, and of counts."""

import re
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from torch import Tensor

from fpsloss.diagnostics import cells
from fpsloss.twotower.catalog import TITLES, text_index
from fpsloss.twotower.config import DataConfig, Side
from fpsloss.twotower.data import NAMES
from fpsloss.twotower.errors import InputError, count, log
from fpsloss.twotower.files import Table

VECTOR = "vector", "embedding", "embeddings", "emb", "factors"
COUNT = "count", "counts", "popularity", "frequency", "freq", "interactions", "n"
# What pandas and R leave above an index that has no name.
INDEX = "column0", "Unnamed: 0", "__index_level_0__"


@dataclass(frozen=True)
class Layout:
    """Columns that the user has named."""

    id_col: str | None = None
    vector_cols: tuple[str, ...] = ()
    count_col: str | None = None
    dialect: DataConfig = field(default_factory=DataConfig)


@dataclass(frozen=True)
class Rows:
    """What a file says of each id. Without an id column, the ids are row numbers, from 0."""

    ids: "pd.Index[str]"
    numbered: bool
    vectors: Tensor | None = None
    counts: Tensor | None = None
    titles: list[str] | None = None


def _numbered(n: int) -> "pd.Index[str]":
    return text_index(pa.array(np.arange(n)).cast(pa.string()))


def _array(path: Path, ndim: int) -> Tensor:
    try:
        with path.open("rb") as file:
            array = np.lib.format.read_array(file, allow_pickle=False)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {error}") from None
    if array.ndim != ndim or not array.size or array.dtype.kind not in "fiu":
        shape = "[N, D]" if ndim == 2 else "[N]"
        raise InputError(f"{path} must be {shape} numbers; got {array.dtype} {list(array.shape)}")
    return torch.from_numpy(array.astype(np.float32 if ndim == 2 else np.float64, copy=False))


def _vector_columns(table: Table, layout: Layout, taken: list[int | None]) -> list[int]:
    if layout.vector_cols:
        return [table.require(name) for name in layout.vector_cols]
    if (column := table.find(VECTOR, taken)) is not None:
        return [column]
    # Only columns numbered alike, or a price beside them would become a dimension.
    families: dict[str, dict[int, int]] = {}
    for column, name in enumerate(table.columns):
        if column not in taken and (match := re.fullmatch(r"(\D*)(\d+)", name)):
            family = families.setdefault(re.sub(r"[\W_]", "", match[1].casefold()), {})
            if family.setdefault(int(match[2]), column) != column:
                raise InputError(f"{table.name} has 2 columns named like {name!r}")
    families.pop("column", None)  # these have no header
    found = [family for family in families.values() if len(family) > 1]
    if len(found) != 1 or max(found[0]) - min(found[0]) >= len(found[0]):
        raise table.lacks(
            "column of vectors, nor just one set of numbered columns such as d0, d1",
            "Name them with --vector-col, or give --no-header if these are data",
        )
    return [found[0][number] for number in sorted(found[0])]


def read_rows(path: Path, layout: Layout, side: Side = "doc", only_counts: bool = False) -> Rows:
    """A .npy array or a table: its vectors and any counts, or `only_counts`."""
    if path.suffix.lower() == ".npy":
        array = _array(path, 1 if only_counts else 2)
        vectors, counts = (None, array) if only_counts else (array, None)
        return Rows(_numbered(len(array)), True, vectors, counts)
    if path.suffix.lower() in (".npz", ".pt", ".pth", ".pkl", ".safetensors", ".bin"):
        raise InputError(f"cannot read {path}: save it as .npy, Parquet or CSV")

    # A header such as id,0,1,2 looks like data, so it is never guessed.
    header = layout.dialect.header is not False
    table = Table(path, layout.dialect.model_copy(update={"header": header}))
    if not table.has_header:
        return _read_bare(table, only_counts)
    if layout.id_col and side == "doc" and not only_counts:
        table.require(layout.id_col)  # the other files may have a name of their own
    key = table.find([*filter(None, [layout.id_col]), "id", *NAMES[side], *INDEX])
    tally = table.find([layout.count_col] if layout.count_col else COUNT, [key])
    if only_counts and tally is None:
        advice = "Name it with --count-col, or give --no-header. A log goes in --train"
        raise table.lacks("count column", advice)
    title = table.find(TITLES, [key])
    columns = [] if only_counts else _vector_columns(table, layout, [key, tally, title])
    if key is None and len(table.columns) > len({*columns, tally, title} - {None}):
        advice = "Name it with --id-col, or give --no-header if these are data"
        raise table.lacks("id column with a usual name", advice)
    return _read(table, key, columns, tally, title)


def _read_bare(table: Table, only_counts: bool) -> Rows:
    """Without a header: an id, unless the first column has fractions, then the numbers."""
    width = len(table.columns)
    fractions = table.text(0).str.fullmatch(r"[-+]?\d*[.,]\d+([eE][-+]?\d+)?").any()
    key = None if fractions or width == 1 else 0
    rest = [column for column in range(width) if column != key]
    if not only_counts:
        ids = "no ids" if key is None else "ids in column 1"
        log.warning(f"{table.name}: {ids}, and a vector in {count(len(rest), 'column')}")
        return _read(table, key, rest, None, None)
    if len(rest) > 1:
        raise InputError(f"{table.name} needs a header, or just an id and a count in each row")
    return _read(table, key, [], rest[0], None)


def _read(
    table: Table, key: int | None, columns: list[int], tally: int | None, title: int | None
) -> Rows:
    vectors = cells.vectors(table, columns) if columns else None
    counts = None if tally is None else cells.counts(table, tally)
    names = None if key is None else table.ids(key)
    gaps = [
        np.isnan(x).reshape(len(x), -1).all(1)
        for x in (vectors, counts)
        if x is not None and len(x)
    ]
    # Where the place of a row is its id, a blank one cannot be passed over.
    kept = ~(np.all(gaps, 0) & (False if names is None else names.isna().to_numpy()))
    if names is not None and counts is not None:
        named = names.str.contains(r"(?i)\b(?:total|sum)\b", na=False).to_numpy(bool)
        if (total := named & (2 * counts == np.nansum(counts))).any():
            log.warning(f"{table.name}: left out row {total.argmax() + 1}, the total of the others")
            kept &= ~total
    if not gaps or not kept.any():
        raise InputError(f"{table.name} has no rows")

    if vectors is not None:
        bad = ~np.isfinite(vectors) & kept[:, None]
        column = columns[min(int(bad.any(0).argmax()), len(columns) - 1)]
        bad = bad.any(1) if len(columns) == 1 else bad[:, columns.index(column)]
        cells.refuse(table, column, bad, "is empty or not finite")
    if counts is not None and tally is not None:
        cells.refuse(table, tally, kept & np.isnan(counts), "is empty")
    ids = _numbered(len(kept))
    if names is not None and key is not None:
        cells.refuse(table, key, kept & names.isna().to_numpy(), "is empty")
        cells.refuse(table, key, kept & names.duplicated().to_numpy(), "repeats an earlier id")
        ids = text_index(names[kept])
    return Rows(
        ids,
        key is None,
        None if vectors is None else torch.from_numpy(vectors[kept]),
        None if counts is None else torch.from_numpy(counts[kept]),
        None if title is None else table.text(title).fillna("")[kept].tolist(),
    )


def places_in(ids: "pd.Index[str]", others: "pd.Index[str]", source: Path, what: str) -> Tensor:
    """Where each of `others`, the ids in `source`, is among `ids`, or -1."""
    places = torch.tensor(ids.get_indexer(others))
    if (places < 0).all():
        raise InputError(
            f"no {what} in {source} has a vector: its ids look like {others[0]!r}, "
            f"and the vectors' like {ids[0]!r}"
        )
    if unknown := int((places < 0).sum()):
        log.warning(f"{source}: no vector for {count(unknown, f'{what} id')}")
    return places
