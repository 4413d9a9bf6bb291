"""What `fpsloss diagnose` looks at: a run, or files from any model."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor

from fpsloss.diagnostics.bias import BiasReport, Similarity, bias_report
from fpsloss.diagnostics.vectors import Layout, Rows, places_in, read_rows
from fpsloss.twotower import Run
from fpsloss.twotower.config import DataConfig
from fpsloss.twotower.data import Interactions, read_log
from fpsloss.twotower.errors import InputError, count, log
from fpsloss.twotower.exam import can_answer, set_exam
from fpsloss.twotower.ragged import Ragged


@dataclass(frozen=True)
class Subject:
    ids: "pd.Index[str]"
    titles: list[str] | None
    doc: Tensor
    counts: Tensor
    query: Tensor | None = None
    seen: Ragged | None = None
    wanted: Ragged | None = None
    similarity: Similarity | None = None
    prior: Tensor | None = None

    def report(self, k: int) -> BiasReport:
        return bias_report(
            self.doc,
            self.counts,
            query=self.query,
            seen=self.seen,
            wanted=self.wanted,
            k=k,
            similarity=self.similarity,
            prior=self.prior,
        )


def from_run(run: Run, test: Interactions | None = None, keep_seen: bool = False) -> Subject:
    wanted = None
    if test is not None:
        query, seen, wanted, _ = run.exam(test, keep_seen)
    else:
        (usable,) = can_answer(run.config, run.data, run.ids("query")).nonzero(as_tuple=True)
        query = run.vectors("query", raw=True)[usable]
        seen = run.seen[usable] if run.config.leaves_out_seen and not keep_seen else None
    docs, doc, similarity = run.ids("doc"), run.vectors("doc", raw=True), run.config.loss.similarity
    about = run.titles("doc"), doc, run.counts("doc")
    return Subject(docs, *about, query, seen, wanted, similarity, run.model.prior)


def _asking(
    queries: Rows, docs: Rows, history: Interactions | None, test: Interactions | None
) -> tuple[Tensor, Ragged | None, Ragged | None]:
    """The vectors of all queries, or of those in `test`, with their seen and wanted docs."""

    def embed(names: "pd.Index[str]") -> tuple[Tensor, Ragged | None]:
        assert queries.vectors is not None
        seen = None if history is None else history.lists(names, docs.ids)
        return queries.vectors[torch.tensor(queries.ids.get_indexer(names))], seen

    if test is None:
        return *embed(queries.ids), None
    known = torch.tensor(queries.ids.get_indexer(test.query_ids) >= 0)
    return set_exam(test, known, docs.ids, embed)[:3]


def _counts_for(docs: Rows, ids: "pd.Index[str]", counts: Tensor, source: Path) -> Tensor:
    places = places_in(docs.ids, ids, source, "doc")
    known = places >= 0
    if absent := len(docs.ids) - int(known.sum()):
        log.warning(f"{source} leaves out {count(absent, 'doc')}, taken to have a count of 0")
    return counts.new_zeros(len(docs.ids)).index_put_((places[known],), counts[known])


def from_files(
    path: Path,
    layout: Layout,
    logs: DataConfig,
    *,
    counts: Path | None = None,
    train: Path | None = None,
    queries: Path | None = None,
    test: Path | None = None,
    keep_seen: bool = False,
    similarity: Similarity | None = None,
) -> Subject:
    """The counts are those of `counts`, of `train`, or of a column beside the vectors."""
    if test and not queries:
        raise InputError("--test needs the queries' vectors too; give them with --queries")
    docs = read_rows(path, layout)
    history = read_log(train, logs)[0] if train else None
    if docs.numbered and (counts or train):
        log.warning(f"{path} has no ids, so a doc's id is its row number, from 0")
    tally, titles = docs.counts, docs.titles
    if counts:
        listed = read_rows(counts, layout, only_counts=True)
        assert listed.counts is not None
        if listed.numbered and len(listed.ids) != len(docs.ids):
            raise InputError(
                f"{counts} has no ids, so it needs a row for each of the {len(docs.ids):,} "
                f"vectors; it has {len(listed.ids):,}"
            )
        ids = docs.ids if listed.numbered else listed.ids
        tally = _counts_for(docs, ids, listed.counts, counts)
        if titles is None and listed.titles is not None:
            titles = pd.Series(listed.titles, ids).reindex(docs.ids, fill_value="").tolist()
    elif train and history is not None:
        tally = _counts_for(docs, history.doc_ids, history.positives().doc_counts(), train)
    if tally is None:
        raise InputError(
            f"{path} has no count column. Name it with --count-col, or give a table of ids and "
            "counts with --counts, or the training log with --train"
        )

    query = seen = wanted = None
    if queries:
        asking = read_rows(queries, layout, "query")
        history = None if keep_seen else history
        if train and history is not None:
            places_in(asking.ids, history.query_ids, train, "query")
        held = read_log(test, logs)[0] if test else None
        query, seen, wanted = _asking(asking, docs, history, held)
    assert docs.vectors is not None
    return Subject(docs.ids, titles, docs.vectors, tally, query, seen, wanted, similarity)
