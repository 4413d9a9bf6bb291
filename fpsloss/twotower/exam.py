"""Held-out rows as queries to ask, and the docs that each should get."""

from collections.abc import Callable
from typing import NamedTuple

import pandas as pd
import torch
from torch import Tensor

from fpsloss.twotower.config import Config
from fpsloss.twotower.data import Interactions
from fpsloss.twotower.errors import InputError, count, log
from fpsloss.twotower.ragged import Ragged
from fpsloss.twotower.validation import answerable


class Exam(NamedTuple):
    query: Tensor  # [queries, D] raw vectors
    seen: Ragged | None
    wanted: Ragged  # a doc that the model does not know has a place past those it does
    unknown: int  # queries left out


def can_answer(config: Config, trained: Interactions, names: "pd.Index[str]") -> Tensor:
    """[names] bool: the queries that a model of these rows can say anything about."""
    if not config.leaves_out_seen:  # the names are the texts
        return torch.ones(len(names), dtype=torch.bool)
    rows = torch.tensor(trained.query_ids.get_indexer(names))
    return (rows >= 0) & answerable(config, trained)[rows]


def askable(test: Interactions, known: Tensor) -> tuple["pd.Index[str]", int]:
    """The `known` of `test.query_ids` that want a doc, and how many others want one."""
    asking = test.queries[test.positive].unique()
    names = test.query_ids[asking[known[asking]].numpy()]
    if names.empty:
        first = test.query_ids[int(asking[0])]
        raise InputError(f"the model knows none of the held-out queries, such as {first!r}")
    return names, len(asking) - len(names)


def set_exam(
    test: Interactions,
    known: Tensor,
    docs: "pd.Index[str]",
    embed: Callable[["pd.Index[str]"], tuple[Tensor, Ragged | None]],
) -> Exam:
    """`embed` gives known queries' vectors and seen docs. What cannot be found is said aloud."""
    names, unknown = askable(test, known)
    wanted, (query, seen) = test.positives().lists(names, docs), embed(names)
    if unknown:
        log.warning(f"left out {count(unknown, 'query', 'queries')} that the model does not know")
    if new := int((wanted.values >= len(docs)).sum()):
        log.warning(
            f"counted as misses: {count(new, 'row')} with a doc that the model does not know"
        )
    if seen is not None:
        pairs = [(x.owners() * len(docs) + x.values)[x.values < len(docs)] for x in (wanted, seen)]
        if repeats := int(torch.isin(pairs[0], pairs[1]).sum()):
            log.warning(
                f"counted as misses: {count(repeats, 'row')} seen in training; see --keep-seen"
            )
    return Exam(query, seen, wanted, unknown)
