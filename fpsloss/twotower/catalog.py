"""What is known about one side's ids, from the log and from a side table."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fpsloss.twotower.config import DataConfig, Side, TowerConfig
from fpsloss.twotower.data import NAMES, extended
from fpsloss.twotower.errors import InputError, count, log
from fpsloss.twotower.files import Source, Table
from fpsloss.twotower.ragged import Ragged

TITLE = " title"  # no file's column is named so, as headers are trimmed
TITLES = "title", "name", "description"


def text_index(values: Any) -> "pd.Index[str]":
    index: pd.Index[str] = pd.Index(values, dtype=pd.StringDtype("pyarrow"))
    return index


@dataclass(frozen=True)
class Catalog:
    """Ids and category values only ever gain entries at the end, so trained rows keep theirs."""

    frame: pd.DataFrame  # the side table's cells, indexed by id
    values: dict[str, list[str]] = field(default_factory=dict)  # of each categorical column
    moments: dict[str, list[float]] = field(default_factory=dict)  # mean and std of each numeric

    @staticmethod
    def of(ids: Any) -> "Catalog":
        return Catalog(pd.DataFrame(index=text_index(ids)))

    @property
    def ids(self) -> "pd.Index[str]":
        return self.frame.index

    @property
    def titles(self) -> list[str] | None:
        return self.frame[TITLE].fillna("").tolist() if TITLE in self.frame else None

    def texts(self, config: TowerConfig) -> list[str]:
        texts = self.frame[config.text_col].fillna("") if config.text_col else self.ids
        return texts.tolist()

    def _cells(self, column: str, config: TowerConfig) -> "pd.Series[str]":
        """One value a row, indexed by the position of its id."""
        cells = self.frame[column].reset_index(drop=True).dropna().astype("string")
        if column in config.multi:
            cells = (
                cells.str.split(config.multi_sep, regex=False)
                .explode()
                .astype("string")
                .str.strip()
            )
        return cells[cells != ""]

    def tokens(self, column: str, config: TowerConfig) -> Ragged:
        """Each id's positions in `values[column]`."""
        cells = self._cells(column, config)
        tokens = torch.tensor(text_index(self.values[column]).get_indexer(text_index(cells)))
        return Ragged.group(torch.tensor(cells.index.to_numpy(np.int64)), tokens, len(self.ids))

    def _squashed(self, column: str) -> Tensor:
        # Prices and counts have long tails.
        return torch.tensor(self.frame[column].to_numpy(np.float64, na_value=np.nan)).asinh()

    def numbers(self, config: TowerConfig) -> Tensor:
        """[ids, 2 x columns]: each standardized, and whether it is missing."""
        columns = [torch.zeros(len(self.ids), 0)]
        for column in config.numeric:
            mean, std = self.moments[column]
            x = (self._squashed(column) - mean) / std
            columns.append(torch.stack([x.nan_to_num(), x.isnan()], 1).float())
        return torch.cat(columns, 1)

    def grown(
        self, ids: "pd.Index[str]", table: pd.DataFrame | None, config: TowerConfig
    ) -> "Catalog":
        """With the log's `ids`, and the table's cells over those it had."""
        ids = extended(self.ids, text_index(ids))
        frame = self.frame.reindex(ids)
        if table is not None:
            if config.features or config.text_col:  # these can embed what the log never names
                ids = extended(ids, table.index.sort_values())
            frame = table.combine_first(frame).reindex(ids)
        grown = Catalog(frame, dict(self.values), dict(self.moments))
        for column in (*config.features, *filter(None, [config.text_col])):
            if column not in frame:
                raise InputError(f"the column {column!r} needs a side table; set the tower's table")
        for column in config.categorical + config.multi:
            found = text_index(grown._cells(column, config).unique()).sort_values()
            grown.values[column] = extended(text_index(self.values.get(column, [])), found).tolist()
        for column in config.numeric:
            x = grown._squashed(column)
            mean = x.nanmean().nan_to_num()
            std = (x - mean).square().nanmean().nan_to_num().sqrt()
            grown.moments.setdefault(column, [float(mean), float(std) or 1.0])
        return grown

    def to_json(self) -> dict[str, Any]:
        cells = self.frame.astype(object).where(self.frame.notna(), None).to_dict("list")
        return {
            "ids": self.ids.tolist(),
            "cells": cells,
            "values": self.values,
            "moments": self.moments,
        }

    @staticmethod
    def from_json(saved: dict[str, Any]) -> "Catalog":
        frame = pd.DataFrame(saved["cells"], index=text_index(saved["ids"]))
        return Catalog(frame, saved["values"], saved["moments"])


def read_side_table(
    source: Source, side: Side, config: TowerConfig, data: DataConfig, ids: "pd.Index[str]"
) -> pd.DataFrame:
    """The columns that `config` names, indexed by id. `ids` are the log's."""
    texts = (*config.categorical, *config.multi, *filter(None, [config.text_col]))
    if both := set(texts) & set(config.numeric):
        raise InputError(f"the {side} column {min(both)!r} is listed both as numeric and as text")
    table = Table(source, DataConfig(header=True, decimal=data.decimal))
    if config.id_col:
        key: int | None = table.require(config.id_col)
    else:
        key = table.find([getattr(data, f"{side}_col"), "id", *NAMES[side]])
    if key is None:
        raise table.lacks("id column with a usual name", f"Name it with {side}.id_col")
    cells: dict[str, Any] = {c: table.numbers(table.require(c)) for c in config.numeric}
    for column in texts:
        cells[column] = table.text(table.require(column), config.multi_sep)
    title = table.require(config.title_col) if config.title_col else table.find(TITLES, [key])
    if title is not None:
        cells[TITLE] = table.text(title)

    keys = table.ids(key)
    frame = pd.DataFrame(cells, index=keys.index)[keys.notna()]
    if dropped := len(keys) - len(frame):
        log.warning(f"{table.name}: dropped {count(dropped, 'row')} with no {keys.name}")
    frame.index = text_index(keys.dropna()).rename(None)
    frame = frame[~frame.reset_index(names=" id").duplicated().to_numpy()]
    if frame.index.has_duplicates:
        twice = frame.index[frame.index.duplicated()][0]
        raise InputError(f"{table.name} has different rows for the id {twice!r}; keep one")
    absent = int((frame.index.get_indexer(ids) < 0).sum())
    if absent == len(ids):
        raise InputError(
            f"column {keys.name!r} of {table.name} has none of the log's ids, such as {ids[0]!r}. "
            f"If they are in another column, name it with {side}.id_col"
        )
    if absent:
        log.warning(f"{table.name} has no row for {absent:,} of the log's {len(ids):,} {side} ids")
    if texts or config.numeric:
        extra = frame.index[ids.get_indexer(frame.index) < 0]
        if len(extra):
            some = count(len(extra), f"{side} id")
            log.info(f"{table.name} has {some} that the log does not name, such as {extra[0]!r}")
    return frame
