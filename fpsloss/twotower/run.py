"""A trained model with its data: evaluate, recommend, embed."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from fpsloss.twotower import ann, storage
from fpsloss.twotower.catalog import Catalog, text_index
from fpsloss.twotower.config import SIDES, Config, DataConfig, Side
from fpsloss.twotower.data import Interactions, read_log
from fpsloss.twotower.defaults import choose_device
from fpsloss.twotower.errors import InputError, count, log
from fpsloss.twotower.evaluation import popularity, ranking_metrics
from fpsloss.twotower.exam import Exam, can_answer, set_exam
from fpsloss.twotower.files import Source
from fpsloss.twotower.model import Custom, TwoTower
from fpsloss.twotower.ragged import Ragged
from fpsloss.twotower.search import top_k
from fpsloss.twotower.training import load_weights

PART_ROWS = 1 << 20


def read_saved(folder: Path) -> tuple[Config, dict[Side, Catalog], Interactions, dict[str, Tensor]]:
    """A run's config, catalogs, rows and weights."""
    # Not config.json, which invites editing for the next run.
    config = Config().updated(storage.read_manifest(folder)["config"])
    if (folder / storage.MODEL).exists():
        weights, _ = storage.read_tensors(folder / storage.MODEL)
    elif (folder / storage.CHECKPOINT).exists():
        log.warning(
            f"{folder} is unfinished, so this uses its last checkpoint; train --resume finishes it"
        )
        weights, _ = storage.read_tensors(folder / storage.CHECKPOINT)
    else:
        raise InputError(f"{folder} stopped before its first checkpoint; train it with --resume")
    saved = storage.read_json(folder / storage.CATALOGS)
    catalogs = {side: Catalog.from_json(saved[side]) for side in SIDES}
    rows, _ = storage.read_tensors(folder / storage.DATA)
    columns = rows["queries"].long(), rows["docs"].long(), rows["positive"], None
    return (
        config,
        catalogs,
        Interactions(*columns, catalogs["query"].ids, catalogs["doc"].ids),
        weights,
    )


def _no_lists(n: int) -> Ragged:
    return Ragged.from_lengths(torch.zeros(0, dtype=torch.int64), torch.zeros(n, dtype=torch.int64))


def _ids(given: Iterable[object], name: str) -> "pd.Index[str]":
    ids = text_index([given] if isinstance(given, str) else [str(x) for x in given]).str.strip()
    if ids.empty:
        raise InputError(f"{name} is empty")
    return ids


@dataclass
class Run:
    model: TwoTower
    catalogs: Mapping[Side, Catalog]
    data: Interactions  # every row that the model has seen
    metrics: dict[str, Any]

    @staticmethod
    def load(
        folder: str | Path,
        device: str | None = None,
        *,
        query_tower: Custom | None = None,
        doc_tower: Custom | None = None,
    ) -> "Run":
        """A run holds no code, so a tower of your own is passed again, untrained."""
        folder = Path(folder)
        config, catalogs, data, weights = read_saved(folder)
        with torch.random.fork_rng(devices=[]):
            model = TwoTower(config, catalogs, {"query": query_tower, "doc": doc_tower}, folder)
        load_weights(model.weights(), weights)
        metrics = (
            storage.read_json(folder / storage.METRICS)
            if (folder / storage.METRICS).exists()
            else {}
        )
        return Run(model.to(choose_device(device)), catalogs, data, metrics)

    @property
    def config(self) -> Config:
        return self.model.config

    def ids(self, side: Side) -> "pd.Index[str]":
        return self.catalogs[side].ids

    def titles(self, side: Side) -> list[str] | None:
        return self.catalogs[side].titles

    def counts(self, side: Side) -> Tensor:
        """How many positive rows each id has."""
        return self._history.lengths() if side == "query" else self.data.positives().doc_counts()

    @cached_property
    def seen(self) -> Ragged:
        """Each query's docs, whatever their relevance."""
        return self.data.by_query()

    @cached_property
    def _history(self) -> Ragged:
        return self.data.positives().by_query()

    def vectors(self, side: Side, raw: bool = False) -> Tensor:
        """[ids, D], whose dot products are the model's scores. `raw` gives the tower's own."""
        if side not in SIDES:
            raise InputError(f"the side must be 'query' or 'doc'; got {side!r}")
        if side == "doc":
            vectors = self.model.embed_docs()
        else:
            vectors = self.model.embed_queries(torch.arange(len(self._history)), self._history)
        return (vectors if raw else self.model.scoring(side, vectors)).cpu()

    def embed(self, side: Side = "doc", raw: bool = False) -> pd.DataFrame:
        """`vectors`, indexed by id."""
        return pd.DataFrame(self.vectors(side, raw).numpy(), index=self.ids(side).rename("id"))

    def _embed_named(self, names: "pd.Index[str]", keep_seen: bool) -> tuple[Tensor, Ragged]:
        """Raw vectors and seen docs of the run's queries, or of texts."""
        rows = torch.tensor(self.ids("query").get_indexer(names))
        leave_out = self.config.leaves_out_seen and not keep_seen
        seen = self.seen[rows] if leave_out else _no_lists(len(rows))
        known, parts = rows >= 0, []
        if known.any():
            parts.append(self.model.embed_queries(rows[known], self._history[rows[known]]))
        if not known.all():
            parts.append(self.model.embed_texts(names[~known.numpy()].tolist()))
        return torch.cat(parts)[(~known).argsort(stable=True).argsort()], seen

    def read(self, source: Source, options: DataConfig | None = None) -> Interactions:
        """Another log, read with the training log's columns where it has them."""
        return read_like(source, self.config.data, options)

    def exam(self, source: Source | Interactions, keep_seen: bool = False) -> Exam:
        test = source if isinstance(source, Interactions) else self.read(source)
        known = can_answer(self.config, self.data, test.query_ids)
        return set_exam(test, known, self.ids("doc"), lambda x: self._embed_named(x, keep_seen))

    def evaluate(
        self, source: Source | Interactions, k: int = 20, keep_seen: bool = False
    ) -> dict[str, Any]:
        """Recall, NDCG, MRR and coverage at k on these rows, beside those of popularity."""
        _check_k(k)
        query, seen, wanted, unknown = self.exam(source, keep_seen)
        query, doc = self.model.scoring("query", query), self.model.scoring_docs()
        return {
            "k": k,
            "queries": len(query),
            "unknown_queries": unknown,
            "model": ranking_metrics(query, doc, k, seen, wanted),
            "popularity": ranking_metrics(
                *popularity(self.counts("doc"), len(query)), k, seen, wanted
            ),
        }

    def recommend(
        self,
        k: int = 20,
        *,
        queries: Iterable[object] | None = None,
        history: Iterable[object] | None = None,
        texts: Sequence[str] | None = None,
        keep_seen: bool = False,
        index: ann.Index | None = None,
    ) -> pd.DataFrame:
        """Columns query_id, doc_id, rank and score: for all known queries, for `queries`, for one
        new `history` of doc ids, oldest first, or for new `texts`.
        """
        parts = self.recommend_in_parts(k, queries, history, texts, keep_seen, index)
        return pd.concat(parts, ignore_index=True)

    def recommend_in_parts(
        self,
        k: int = 20,
        queries: Iterable[object] | None = None,
        history: Iterable[object] | None = None,
        texts: Sequence[str] | None = None,
        keep_seen: bool = False,
        index: ann.Index | None = None,
    ) -> Iterator[pd.DataFrame]:
        """`recommend`'s rows a part at a time, so that memory does not grow with their number."""
        _check_k(k)
        if sum(x is not None for x in (queries, history, texts)) > 1:
            raise InputError("give queries, a history or texts, not several of them")
        k = min(k, len(self.ids("doc")))
        if history is not None:
            parts: Iterable[Any] = [self._new_history(_ids(history, "the history"), keep_seen)]
        elif texts is not None:
            if "query" not in self.model.readers:
                raise InputError("this run's query tower does not read text")
            names = _ids(texts, "the list of texts")
            parts = [(names, self.model.embed_texts(names.tolist()), _no_lists(len(names)))]
        else:
            names = self.ids("query") if queries is None else self._known(queries)
            if len(blank := names[~can_answer(self.config, self.data, names).numpy()]):
                some = count(len(blank), "query", "queries")
                log.warning(f"no positive row guides the docs of {some}, such as {blank[0]!r}")
            size = max(PART_ROWS // k, 1)
            chunks = (names[first : first + size] for first in range(0, len(names), size))
            parts = ((chunk, *self._embed_named(chunk, keep_seen)) for chunk in chunks)
        doc = self.model.scoring_docs() if index is None else index.doc
        for names, query, seen in parts:
            query = self.model.scoring("query", query)
            scores, docs = (
                top_k(query, doc, k, seen) if index is None else index.top_k(query, k, seen)
            )
            rows, places = (docs >= 0).nonzero(as_tuple=True)
            yield pd.DataFrame(
                {
                    "query_id": names.take(rows.numpy()),
                    "doc_id": self.ids("doc").take(docs[rows, places].numpy()),
                    "rank": places.numpy() + 1,
                    "score": scores[rows, places].numpy(),
                }
            )

    def _known(self, queries: Iterable[object]) -> "pd.Index[str]":
        names = _ids(queries, "the list of queries").unique()
        unknown = names[self.ids("query").get_indexer(names) < 0]
        if len(unknown) and self.config.leaves_out_seen:
            some = count(len(unknown), "query", "queries")
            raise InputError(f"the run does not know {some}, such as {unknown[0]!r}")
        return names

    def _new_history(
        self, docs: "pd.Index[str]", keep_seen: bool
    ) -> tuple["pd.Index[str]", Tensor, Ragged]:
        if not self.config.query.reads_history:
            raise InputError("this run's query tower does not read a history")
        rows = torch.tensor(self.ids("doc").get_indexer(docs))
        unknown, rows = docs[(rows < 0).numpy()], rows[rows >= 0]
        if not len(rows):
            raise InputError(f"the run knows no doc of this history, such as {unknown[0]!r}")
        if len(unknown):
            log.warning(f"left out {count(len(unknown), 'unknown doc')}, such as {unknown[0]!r}")
        history = Ragged.from_lengths(rows, torch.tensor([len(rows)]))
        seen = _no_lists(1) if keep_seen else history
        return text_index(["new"]), self.model.embed_queries(None, history), seen

    def index(self, k: int = 20) -> tuple[ann.Index, float]:
        """A faiss index for `recommend`, and the share of the exact top k that it finds."""
        _check_k(k)
        index, k = ann.Index(self.vectors("doc")), min(k, len(self.ids("doc")))
        order = torch.randperm(len(self.seen), generator=torch.Generator().manual_seed(0))
        query, seen = self._embed_named(self.ids("query")[order[: ann.SAMPLE].numpy()], False)
        return index, index.tune(self.model.scoring("query", query), k, seen)


def read_like(
    source: Source, trained: DataConfig, options: DataConfig | None = None
) -> Interactions:
    """Rows to evaluate on, laid out as the training log was. Their times are not read."""
    layout = trained.model_dump(include={"sep", "header", "decimal"})
    layout |= options.model_dump(exclude_none=True) if options else {}
    return read_log(source, DataConfig(**layout), trained.model_copy(update={"time_col": ""}))[0]


def _check_k(k: int) -> None:
    if k < 1:
        raise InputError(f"k must be at least 1; got {k}")
