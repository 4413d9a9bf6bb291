"""A table's columns as vectors and as counts."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from fpsloss.twotower.errors import InputError, count
from fpsloss.twotower.files import PARQUET, Table


def refuse(table: Table, column: int, bad: NDArray[np.bool_], reason: str) -> None:
    if bad.any():
        where = f"row {int(bad.argmax()) + 1} of column {table.columns[column]!r}"
        raise InputError(f"{table.name}: {where} {reason}")


def _stored(table: Table, column: int) -> pa.ChunkedArray | None:
    """A Parquet column of floats, or of lists of them, without the slow way round through text."""
    if Path(table.name).suffix.lower() not in PARQUET:
        return None
    with pq.ParquetFile(table.name) as file:
        field = file.schema_arrow.field(column)
        floats = pa.types.is_floating(getattr(field.type, "value_type", field.type))
        return file.read([field.name])[0] if floats else None


def _split(table: Table, column: int) -> pa.ChunkedArray:
    """Cells such as [1, 2], (1; 2) or [1 2], as lists of text."""
    cells = table.text(column, ",").str.strip("[](){} ")
    first = next(iter(cells.dropna()), "")
    sep = next((mark for mark in ";|," if mark in first), None)
    return (
        pc.split_pattern(pa.array(cells), sep)
        if sep
        else pc.ascii_split_whitespace(pa.array(cells))
    )


def _lists(table: Table, column: int) -> NDArray[np.float32]:
    lists = _stored(table, column)
    if lists is None or not pa.types.is_nested(lists.type):
        lists = _split(table, column)
    sizes = pc.list_value_length(lists).fill_null(0).to_numpy()
    filled = sizes > 0
    dim = int(np.bincount(sizes[filled], minlength=1).argmax()) or 1
    reason = f"does not have {count(dim, 'number')}, as most do"
    refuse(table, column, filled & (sizes != dim), reason)
    values = pc.list_flatten(lists)
    try:
        values = values if pa.types.is_floating(values.type) else pc.ascii_trim_whitespace(values)
        values = values.cast(pa.float32())
    except pa.ArrowInvalid as error:
        name = table.columns[column]
        raise InputError(f"{table.name}: {name!r} is not lists of numbers: {error}") from None
    found = np.full((len(filled), dim), np.nan, np.float32)
    found[filled] = np.asarray(values).reshape(-1, dim)
    return found


def vectors(table: Table, columns: list[int]) -> NDArray[np.float32]:
    """[rows, D] from one column of lists, or from a column for each dimension. A gap is NaN."""
    if len(columns) == 1:
        return _lists(table, columns[0])
    found = []
    for column in columns:
        cells = _stored(table, column)
        plain = cells is not None and not pa.types.is_nested(cells.type)
        found.append(np.asarray(cells if plain else table.numbers(column), np.float32))
    return np.stack(found, 1)


def counts(table: Table, column: int) -> NDArray[np.float64]:
    """A gap is NaN."""
    found = table.numbers(column)
    if table.options.decimal is None:
        grouped = table.text(column).str.fullmatch(r"[1-9]\d{0,2}\.\d{3}", na=False)
        reason = "may have a decimal point or a thousands separator; give --decimal"
        refuse(table, column, grouped.to_numpy(bool), reason)
    refuse(table, column, (found < 0) | (found % 1 > 0), "is not a whole number, 0 or more")
    return found
