"""The score that picks the best epoch."""

import torch
from torch import Tensor

from fpsloss.twotower.config import Config
from fpsloss.twotower.data import Interactions
from fpsloss.twotower.evaluation import popularity, ranking_metrics
from fpsloss.twotower.model import TwoTower


def answerable(config: Config, train: Interactions) -> Tensor:
    """[queries] bool: those that the query tower can say anything about after these rows."""
    if config.query.tower in ("features", "text", "custom") or config.query.features:
        return torch.ones(len(train.query_ids), dtype=torch.bool)
    return train.positives().by_query().lengths() > 0


class Validation:
    """A fixed sample of the queries that have held-out docs which could be recommended."""

    def __init__(self, config: Config, train: Interactions, held: Interactions) -> None:
        self.k, held = config.validation.k, held.positives()
        held = held[answerable(config, train)[held.queries]]
        if config.leaves_out_seen:
            held = held[~torch.isin(held.pairs(), train.pairs())]
        queries = held.queries.unique()
        order = torch.randperm(len(queries), generator=torch.Generator().manual_seed(config.seed))
        self.queries = queries[order[: config.validation.queries]]
        self.wanted = held.by_query()[self.queries]
        self.seen = train.by_query()[self.queries] if config.leaves_out_seen else None
        self.history = train.positives().by_query()[self.queries]
        self.counts = train.positives().doc_counts()

    def __len__(self) -> int:
        return len(self.queries)

    def score(self, model: TwoTower, doc: Tensor) -> dict[str, float]:
        query = model.scoring("query", model.embed_queries(self.queries, self.history))
        return ranking_metrics(query, model.scoring("doc", doc), self.k, self.seen, self.wanted)

    def baseline(self) -> dict[str, float]:
        return ranking_metrics(*popularity(self.counts, len(self)), self.k, self.seen, self.wanted)
