"""A log of interactions as tensors of row numbers."""

from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
import torch
from torch import Tensor


@dataclass(frozen=True)
class Interactions:
    """Positive (query, doc) pairs, oldest first."""

    queries: Tensor  # [rows] positions in query_ids
    docs: Tensor  # [rows] positions in doc_ids
    query_ids: "pd.Index[Any]"
    doc_ids: "pd.Index[Any]"

    @staticmethod
    def from_frame(frame: pd.DataFrame, query: str, doc: str, time: str) -> "Interactions":
        for column in query, doc, time:
            if column not in frame:
                raise ValueError(f"no column {column!r}; found {', '.join(map(str, frame))}")
            if missing := int(frame[column].isna().sum()):
                raise ValueError(f"column {column!r} is empty in {missing} rows")
        frame = frame.sort_values(time, kind="stable")
        queries, query_ids = pd.factorize(frame[query], sort=True)
        docs, doc_ids = pd.factorize(frame[doc], sort=True)
        return Interactions(torch.tensor(queries), torch.tensor(docs), query_ids, doc_ids)

    def __len__(self) -> int:
        return len(self.queries)

    def __getitem__(self, rows: Tensor) -> "Interactions":
        return replace(self, queries=self.queries[rows], docs=self.docs[rows])

    def doc_counts(self) -> Tensor:
        return torch.bincount(self.docs, minlength=len(self.doc_ids))

    def hold_out(self, share: float) -> tuple["Interactions", "Interactions"]:
        """Splits off the newest `share` of each query's rows, rounded down."""
        order = self.queries.argsort(stable=True)
        counts = torch.bincount(self.queries)
        from_end = counts.cumsum(0)[self.queries[order]] - torch.arange(len(self))
        held = torch.empty(len(self), dtype=torch.bool)
        held[order] = from_end <= counts[self.queries[order]].double() * share
        return self[~held], self[held]
