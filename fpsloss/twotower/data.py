"""A log of interactions as tensors of row numbers."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fpsloss.twotower.config import DataConfig
from fpsloss.twotower.errors import InputError, count, log
from fpsloss.twotower.files import Source, Table
from fpsloss.twotower.ragged import Ragged


def _with_id(names: str) -> list[str]:
    return [name + suffix for suffix in ("_id", "") for name in names.split()]


# Usual column names, the likeliest first. Case and punctuation do not matter.
NAMES = {
    "query": [
        *_with_id("query user customer visitor client member reviewer account session"),
        *("uid", "question", "anchor", "text"),
    ],
    "doc": [
        *_with_id("doc document item product movie article book track song video artist business"),
        *("iid", "sku", "asin", "isbn", "stock_code", "answer", "positive", "passage", "intent"),
        "category",
    ],
    "time": [
        *("timestamp", "time", "ts", "datetime", "date", "event_time", "event_date", "created_at"),
        *("invoice_date", "order_date", "purchase_date", "unix_review_time"),
    ],
    "relevance": ["relevance", "label", "rating", "clicked"],
}


@dataclass(frozen=True)
class Interactions:
    """(query, doc) pairs, oldest first."""

    queries: Tensor  # [rows] positions in query_ids
    docs: Tensor  # [rows] positions in doc_ids
    positive: Tensor  # [rows] bool: relevance > 0
    times: Tensor | None  # [rows] fp64
    query_ids: "pd.Index[str]"
    doc_ids: "pd.Index[str]"

    def __len__(self) -> int:
        return len(self.queries)

    def __getitem__(self, rows: Tensor | slice) -> "Interactions":
        times = None if self.times is None else self.times[rows]
        columns = self.queries[rows], self.docs[rows], self.positive[rows], times
        return Interactions(*columns, self.query_ids, self.doc_ids)

    def positives(self) -> "Interactions":
        return self[self.positive]

    def doc_counts(self) -> Tensor:
        return torch.bincount(self.docs, minlength=len(self.doc_ids))

    def by_query(self) -> Ragged:
        """Each query's docs, oldest first."""
        return Ragged.group(self.queries, self.docs, len(self.query_ids))

    def pairs(self) -> Tensor:
        """[rows] a number for each distinct (query, doc)."""
        return self.queries * len(self.doc_ids) + self.docs

    def over(self, query_ids: "pd.Index[str]", doc_ids: "pd.Index[str]") -> "Interactions":
        """The same rows as positions in other ids, which must include these."""
        queries = torch.tensor(query_ids.get_indexer(self.query_ids))[self.queries]
        docs = torch.tensor(doc_ids.get_indexer(self.doc_ids))[self.docs]
        return replace(self, queries=queries, docs=docs, query_ids=query_ids, doc_ids=doc_ids)

    def lists(self, queries: "pd.Index[str]", docs: "pd.Index[str]") -> Ragged:
        """The docs of each of `queries`. One that is not in `docs` gets a place past them."""
        rows = self.over(extended(queries, self.query_ids), extended(docs, self.doc_ids))
        return rows.by_query()[torch.arange(len(queries))]

    def after(self, older: "Interactions") -> "Interactions":
        """With older rows over the same ids in front. Two logs' clocks need not agree."""
        return replace(
            self,
            queries=torch.cat([older.queries, self.queries]),
            docs=torch.cat([older.docs, self.docs]),
            positive=torch.cat([older.positive, self.positive]),
            times=None,
        )


def extended(ids: "pd.Index[str]", more: "pd.Index[str]") -> "pd.Index[str]":
    """`ids` in their places, then those of `more` that are new."""
    return ids.append(more[ids.get_indexer(more) < 0])


def choose_columns(table: Table, options: DataConfig, likely: DataConfig) -> dict[str, int]:
    """Each role's column: the one named in `options`, in `likely`, or with a usual name."""
    given = {role: getattr(options, f"{role}_col") for role in NAMES}
    columns = {role: table.require(name) for role, name in given.items() if name}
    if len(set(columns.values())) < len(columns):
        raise InputError(f"one column of {table.name} is given two roles")
    for role, names in NAMES.items():
        hint = getattr(likely, f"{role}_col")
        if given[role] is None and hint != "":
            found = table.find([hint, *names] if hint else names, list(columns.values()))
            columns |= {} if found is None else {role: found}
    if not table.has_header:
        free = (i for i in range(len(table.columns)) if i not in columns.values())
        for role in "query", "doc":
            if role not in columns and (found := next(free, None)) is not None:
                columns[role] = found
    for role in "query", "doc":
        if role not in columns:
            advice = f"Name it with --{role}-col, or give --no-header if these are data"
            raise table.lacks(f"{role} column with a usual name", advice)
    if not table.has_header:
        query, doc = columns["query"] + 1, columns["doc"] + 1
        log.warning(f"{table.name} has no header: column {query} is the query and {doc} the doc")
    return columns


def read_log(
    source: Source, options: DataConfig | None = None, likely: DataConfig | None = None
) -> tuple[Interactions, DataConfig]:
    """A file's or frame's rows, with ids sorted as text, and `options` with the columns used."""
    options = options or DataConfig()
    table = Table(source, options)
    columns = choose_columns(table, options, likely or DataConfig())
    readers = {"time": table.times, "relevance": table.numbers}
    cells: dict[str, Any] = {
        role: readers.get(role, table.ids)(column) for role, column in columns.items()
    }
    frame = pd.DataFrame(cells)
    gaps = frame.isna()
    if gaps.any(axis=None):
        blank = gaps.all(axis=1)
        causes = {"blank": blank.sum()}
        for role, column in columns.items():
            causes[f"with no {table.columns[column]}"] = (gaps[role] & ~blank).sum()
        frame = frame.dropna()
        said = ", ".join(f"{n:,} {cause}" for cause, n in causes.items() if n)
        log.warning(f"{table.name}: dropped {count(len(gaps) - len(frame), 'row')} ({said})")
    if frame.empty:
        raise InputError(f"{table.name} has no usable rows")

    queries, query_ids = pd.factorize(frame["query"], sort=True)
    docs, doc_ids = pd.factorize(frame["doc"], sort=True)
    positive = (
        frame["relevance"].to_numpy() > 0 if "relevance" in frame else np.ones(len(frame), bool)
    )
    if not positive.any():
        name = table.columns[columns["relevance"]]
        raise InputError(f"no row of {table.name} has a positive {name!r}")
    times = torch.tensor(frame["time"].to_numpy()) if "time" in frame else None
    rows = Interactions(
        torch.tensor(queries), torch.tensor(docs), torch.tensor(positive), times, query_ids, doc_ids
    )
    used = {f"{role}_col": table.columns[column] for role, column in columns.items()}
    return rows if times is None else rows[times.argsort(stable=True)], options.model_copy(
        update=used
    )


def read_queries(source: Source, trained: DataConfig) -> list[str]:
    """The query column of a table, or a bare list, whose first line is then a query too."""
    table = Table(source)
    column = table.find([*filter(None, [trained.query_col]), *NAMES["query"], "id"])
    if column is None and table.has_header:
        if len(table.columns) > 1:
            advice = "In a bare list, put quotes around a query that has a comma"
            raise table.lacks(f"column {trained.query_col!r}", advice)
        table = Table(source, DataConfig(header=False))
    if not (queries := table.ids(column or 0).dropna().tolist()):
        raise InputError(f"{table.name} lists no queries")
    return queries
