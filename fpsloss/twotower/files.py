"""Users' tables, read through DuckDB. Every cell is text until its column is asked for."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fpsloss.twotower.config import DataConfig
from fpsloss.twotower.errors import InputError, count, log

Source = str | Path | pd.DataFrame

_TITLE_ROWS = 20
PARQUET = ".parquet", ".pq"
_DECIMAL_ADVICE = "Say which mark is decimal, with --decimal ',' or --decimal '.'"
_GROUPED = r"[-+]?[1-9]\d{0,2}(,\d{2,3})*,\d{3}(\.\d*)?"
_FLOAT_BITS = {"DOUBLE": 53, "FLOAT": 24}
_CLOCKS = [
    "",
    *(
        f"{gap}{clock}"
        for gap in (" ", ", ", "T")
        for clock in ("%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%I:%M %p", "%I:%M:%S %p")
    ),
]
_NAMED = ["%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%d-%b-%y", "%d-%b-%Y"]
_YEAR_FIRST = ["%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d"]
_EITHER_WAY = ["%d.%m.%y", "%d.%m.%Y", *_NAMED]
# %y comes before %Y, which would read "24" as a year in the first century.
_DAY_FIRST = ["%d/%m/%y", "%d/%m/%Y", "%d-%m-%y", "%d-%m-%Y"]
_MONTH_FIRST = ["%m/%d/%y", "%m/%d/%Y", "%m-%d-%y", "%m-%d-%Y"]


def _plain(name: str) -> str:
    """`User ID`, `userId` and `user_id` are one name."""
    return re.sub(r"[\W_]", "", name.casefold())


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


class Table:
    """A file or a data frame. A column is addressed by its position in `columns`."""

    def __init__(self, source: Source, options: DataConfig | None = None) -> None:
        self.options = options or DataConfig()
        self.has_header = True
        self.columns: list[str] = []
        self._stored_numbers: set[int] = set()  # columns that no decimal mark applies to
        self._semicolons = False
        self._db = duckdb.connect(config={"autoinstall_known_extensions": False})
        self._db.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
        self._rows: pd.DataFrame | duckdb.DuckDBPyRelation
        if isinstance(source, pd.DataFrame):
            if source.columns.empty:
                raise InputError("the data frame has no columns")
            self.name, self._rows = "the data frame", source
            self.columns = [str(name) for name in source.columns]
            self.has_header = not isinstance(source.columns, pd.RangeIndex)
            # From a sample, DuckDB would take a column of mostly ints for ints, and "007" for 7.
            self._db.execute(f"SET pandas_analyze_sample = {len(source) + 1}")
        elif isinstance(source, str | os.PathLike):
            self.name = str(source)
            with self._errors():
                self._rows = rows = self._open(Path(source))
            self.columns = self.columns or rows.columns
        else:
            raise InputError(f"give a path or a pandas data frame; got a {type(source).__name__}")

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except duckdb.Error as error:
            # What follows the cause is advice on DuckDB's own options.
            cause = re.split(r"Possible|The search space|LINE \d|Try ", str(error))[0]
            cause = re.sub(r"(?<=^.{250}).+(?=.{250}$)", " ... ", " ".join(cause.split()))
            if "state machine" in cause:
                cause = "it is not valid CSV"
            if "sniffing" in cause or "valid CSV" in cause:
                cause += ". Check for rows of different lengths, open quotes and mixed line ends"
            raise InputError(f"cannot read {self.name}: {cause}") from None

    def _open(self, path: Path) -> duckdb.DuckDBPyRelation:
        if not path.is_file():
            raise InputError(f"{path} is {'not a file' if path.exists() else 'missing'}")
        if not path.stat().st_size:
            raise InputError(f"{path} is empty")
        name = glob.escape(str(path.absolute()))
        kind = Path(path.name.lower().removesuffix(".gz")).suffix
        if kind in PARQUET:
            return self._db.read_parquet(name, hive_partitioning=False)
        if kind in (".jsonl", ".ndjson", ".json"):
            found = self._db.read_json(name, sample_size=-1, hive_partitioning=False)
            types = ("VARCHAR[]" if str(t).endswith("[]") else "VARCHAR" for t in found.types)
            self._stored_numbers = {i for i, t in enumerate(found.types) if str(t) == "DOUBLE"}
            columns = dict(zip(found.columns, types, strict=True))
            return self._db.read_json(name, columns=columns, hive_partitioning=False)
        if kind in (".xlsx", ".xls", ".ods", ".zip"):
            raise InputError(f"cannot read {path}: save it as CSV, Parquet or JSON Lines")
        return self._open_csv(name)

    def _open_csv(self, name: str) -> duckdb.DuckDBPyRelation:
        sep = "\t" if self.options.sep in ("\\t", "tab") else self.options.sep
        # The sniffer would otherwise take an id that starts with # for a comment.
        dialect = "comment = '', escape = '\"', quote = '\"'" + (", sep = $sep" if sep else "")
        values = {"file": name} | ({"sep": sep} if sep else {})
        sniff = f"SELECT SkipRows, HasHeader, Delimiter FROM sniff_csv($file, {dialect})"
        ((skipped, header, delimiter),) = self._db.execute(sniff, values).fetchall()
        self._semicolons = delimiter == ";"
        read = f"read_csv($file, {dialect}, header = false, all_varchar = true"
        self._db.execute(f"CREATE TABLE cells AS FROM {read}, hive_partitioning = false)", values)

        top = self._db.execute(f"FROM cells LIMIT {_TITLE_ROWS}").fetchall()
        if not top:
            raise InputError(f"{self.name} is empty")
        # A spreadsheet pads a title to the table's width, so to the sniffer it is a row.
        wide = (i for i, row in enumerate(top) if sum(cell is not None for cell in row) > 1)
        first = next(wide, 0)
        given = self.options.header
        self.has_header = bool(header or first) if given is None else given
        if skipped and not self.has_header and given is None:
            raise InputError(
                f"cannot read {self.name}: line {skipped + 1} has more columns than the lines "
                f"above it and is no header. Fix those lines, or skip them with --no-header"
            )
        if above := skipped + first * self.has_header:
            log.warning(f"{self.name}: skipped {count(above, 'line')} above the table")
        if not self.has_header:
            return self._db.table("cells")
        self.columns = [(cell or f"column{i}").strip() for i, cell in enumerate(top[first])]
        return self._db.sql(f"FROM cells WHERE rowid > {first}")

    def find(self, names: Sequence[str], taken: Sequence[int | None] = ()) -> int | None:
        """The column with the first of these names, whatever its case and punctuation."""
        for name in names:
            free = [(i, c) for i, c in enumerate(self.columns) if i not in taken]
            found = [i for i, c in free if c == name] or [
                i for i, c in free if _plain(c) == _plain(name)
            ]
            if len(found) > 1:
                raise InputError(f"{self.name} has {len(found)} columns named {name!r}")
            if found:
                return found[0]
        return None

    def require(self, name: str) -> int:
        if (column := self.find([name])) is None:
            raise self.lacks(f"column {name!r}")
        return column

    def lacks(self, what: str, advice: str = "") -> InputError:
        found = ", ".join(map(repr, self.columns))
        if len(self.columns) == 1:
            advice = (
                "If that is several columns, some line has more or fewer cells than the others "
                "(a line of spaces has one), a quote is left open, or the separator needs --sep"
            )
        return InputError(f"{self.name} has no {what}; its columns are {found}. {advice}".strip())

    def _column(self, column: int) -> duckdb.DuckDBPyRelation:
        """Alone and named x, so that a frame's other columns may be of any type."""
        with self._errors():
            if isinstance(self._rows, pd.DataFrame):
                return self._db.from_df(self._rows.iloc[:, column].to_frame("x"))
            return self._rows.project(f"{_quoted(self._rows.columns[column])} AS x")

    def _kind(self, column: int) -> str:
        return str(self._column(column).types[0])

    def _cells(self, column: int, list_sep: str = "|") -> duckdb.DuckDBPyRelation:
        """Each cell `x` as trimmed text, NULL if empty."""
        cells, text = self._column(column), "x::VARCHAR"
        if (kind := str(cells.types[0])).endswith("]"):
            text = f"array_to_string(x, {duckdb.ConstantExpression(list_sep)})"
        elif kind in _FLOAT_BITS:  # pandas turns whole numbers into floats beside a gap
            text = f"nullif(regexp_replace({text}, '\\.0$', ''), 'nan')"
        return cells.project(f"nullif(trim({text}, ' \t\u00a0'), '') AS x")

    def text(self, column: int, list_sep: str = "|") -> "pd.Series[str]":
        with self._errors():
            cells = self._cells(column, list_sep).to_arrow_table()
        values: pd.Series[str] = cells[0].to_pandas(
            types_mapper=lambda _: pd.StringDtype("pyarrow")
        )
        return values.rename(self.columns[column])

    def ids(self, column: int) -> "pd.Series[str]":
        """`text`, of a column that has kept each id whole and apart."""
        if (kind := self._kind(column)).endswith("]"):
            name = self.columns[column]
            raise InputError(f"{self.name}: column {name!r} holds lists; give each id a row")
        if bits := _FLOAT_BITS.get(kind):
            values, _ = self._cast(column, "x")
            if len(rounded := np.flatnonzero(np.abs(values) >= 2**bits)):
                reason = "is a float, which has lost the id's last digits; store ids as text"
                raise self._refuse(column, rounded[0], reason)
        return self.text(column)

    def _cast(self, column: int, sql: str) -> tuple[NDArray[np.float64], int | None]:
        """`sql` of each cell `x`, NaN if empty, and the first row that it fails on."""
        with self._errors():
            cast = f"coalesce(({sql})::DOUBLE, 'nan') AS y, x IS NOT NULL AS filled"
            found: dict[str, Any] = self._cells(column).project(cast).fetchnumpy()
        bad = np.flatnonzero(found["filled"] & ~np.isfinite(found["y"]))
        return found["y"], int(bad[0]) if len(bad) else None

    def _refuse(self, column: int, row: int, reason: str) -> InputError:
        value = self.text(column).iloc[row]
        where = f"row {row + 1} of column {self.columns[column]!r}"
        return InputError(f"{self.name}: {value!r}, in {where}, {reason}")

    def _may_be_grouped(self, column: int, mark: str) -> int | None:
        """The first row with this mark, if every one of them could be setting off thousands."""
        cells = self.text(column)
        marked = cells[cells.str.contains(mark, regex=False, na=False)]
        grouped = marked.str.fullmatch(rf"[-+]?[1-9]\d{{0,2}}[{mark}]\d{{3}}")
        return int(marked.index[0]) if len(marked) and grouped.all() else None

    def _numbers(self, column: int) -> tuple[NDArray[np.float64], int | None]:
        plain = "try_cast(x AS DOUBLE)"
        if column in self._stored_numbers or self._kind(column).startswith(
            (*_FLOAT_BITS, "DECIMAL")
        ):
            return self._cast(column, plain)
        if self.options.decimal:
            # Only a mark between thousands is dropped: 1.5 is not 15, nor 13.02.2024 a number.
            x = "x" if self.options.decimal == "." else "translate(x, '.,', ',.')"
            bare = f"CASE WHEN {x} SIMILAR TO '{_GROUPED}' THEN replace({x}, ',', '') ELSE {x} END"
            return self._cast(column, f"try_cast({bare} AS DOUBLE)")
        doubt = f"or a thousands separator. {_DECIMAL_ADVICE}"
        values, bad = self._cast(column, plain)
        if bad is None:
            # Where a spreadsheet saves semicolons, it also writes a thousand as 1.000.
            if self._semicolons and (row := self._may_be_grouped(column, ".")) is not None:
                raise self._refuse(column, row, f"may have a decimal point {doubt}")
            return values, None
        swapped, still_bad = self._cast(column, "try_cast(replace(x, ',', '.') AS DOUBLE)")
        if still_bad is not None:
            return values, still_bad
        points = self.text(column).str.contains(".", regex=False).any()
        if points or self._may_be_grouped(column, ",") is not None:
            raise self._refuse(column, bad, f"may have a decimal comma {doubt}")
        return swapped, None

    def numbers(self, column: int) -> NDArray[np.float64]:
        """NaN where a cell is empty. True and false are 1 and 0."""
        values, bad = self._numbers(column)
        if bad is not None:
            values, not_flag = self._cast(column, "try_cast(x AS BOOLEAN)")
            if not_flag is not None:
                advice = ""
                if re.fullmatch(r"[-+]?[\d.,]+", self.text(column).iloc[bad]):
                    mark = self.options.decimal
                    advice = f" with the decimal mark {mark!r}" if mark else f". {_DECIMAL_ADVICE}"
                raise self._refuse(column, bad, f"is not a finite number{advice}")
        return values

    def times(self, column: int) -> NDArray[np.float64]:
        """Numbers as they are, dates as seconds since 1970, and NaN where a cell is empty."""
        if given := self.options.time_format:
            values, bad = self._cast(column, _parsed([given]))
            if bad is not None:
                raise self._refuse(column, bad, f"does not fit the time format {given!r}")
            return values
        number, not_number = self._numbers(column)
        if not_number is None:
            return number
        values, bad = self._cast(column, _date([]))
        if bad is None:
            return values
        day, not_day = self._cast(column, _date(_DAY_FIRST + _EITHER_WAY))
        month, not_month = self._cast(column, _date(_MONTH_FIRST + _EITHER_WAY))
        advice = "Give its format, as in --time-format '%d/%m/%Y'"
        if not_day is not None and not_month is not None:
            raise self._refuse(
                column,
                max(not_number, not_day, not_month),
                f"is not a time like the others. {advice}",
            )
        differ = np.flatnonzero(np.abs(day - month) > 0)
        if not_day is None and not_month is None and len(differ):
            raise self._refuse(column, differ[0], f"may start with the day or the month. {advice}")
        return day if not_day is None else month


def _parsed(formats: list[str]) -> str:
    listed = ", ".join(str(duckdb.ConstantExpression(form)) for form in formats)
    return f"epoch(try_strptime(x, [{listed}]))"


def _date(spellings: list[str]) -> str:
    """A plain cast takes the first number for the year, so it is kept to those of four digits."""
    year_first, other = (
        _parsed([date + clock for date in dates for clock in _CLOCKS]) if dates else "NULL"
        for dates in (_YEAR_FIRST, spellings)
    )
    iso = f"coalesce(epoch(try_cast(x AS TIMESTAMPTZ)), {year_first})"
    return f"CASE WHEN x SIMILAR TO '\\d{{4}}\\D.*' THEN {iso} ELSE {other} END"
