"""The two towers that a config describes. Neither sees the other's input."""

from collections.abc import Callable, Mapping
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor, nn

from fpsloss.losses.linear import rows
from fpsloss.twotower.catalog import Catalog
from fpsloss.twotower.config import Config, Side
from fpsloss.twotower.errors import InputError
from fpsloss.twotower.history import PooledHistory, TransformerHistory
from fpsloss.twotower.ragged import Ragged, by_length
from fpsloss.twotower.search import with_prior
from fpsloss.twotower.text import TextEncoder, TextTower
from fpsloss.twotower.towers import FeatureTower, IdTower, once_each

# A module from [B] positions to [B, D], or a function that makes one for the side's ids.
Custom = nn.Module | Callable[["pd.Index[str]"], nn.Module]
EMBED_IDS, EMBED_CELLS = 2048, 1 << 14
RARE = 0.5  # counts below this share of the mean are mostly noise


class Parts(nn.ModuleDict):
    """The sum of several towers over the same positions."""

    def forward(self, ids: Tensor) -> Tensor:
        first, *others = (once_each(part, ids) for part in self.values())
        return sum(others, first)


class QueryTower(nn.Module):
    """The sum of what the query is, what it has seen, and when it asks."""

    def __init__(self, own: Parts, history: nn.Module | None, periods: IdTower | None) -> None:
        super().__init__()
        self.own, self.history, self.periods = own, history, periods

    def forward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """`ids` and `ages` are [B], or [B, L] where a row of `history` packs several queries."""
        vectors, ids = [], inputs.get("ids")
        if self.history is not None:
            owners = [ids] if ids is not None and ids.ndim == 2 else []
            vectors.append(self.history(inputs["history"], *owners))
        if ids is not None and len(self.own):
            vectors.append(self.own(ids))
        if self.periods is not None:
            now = self.periods.weight[0]  # ages count back from the log's newest period
            vectors.append(self.periods(inputs["ages"]) if "ages" in inputs else now)
        total: Tensor = sum(vectors[1:], vectors[0])
        return total


class TwoTower(nn.Module):
    def __init__(
        self,
        config: Config,
        catalogs: Mapping[Side, Catalog],
        custom: Mapping[Side, Custom | None],
        saved: Path | None = None,
    ) -> None:
        """`saved` is a run whose weights will be loaded, so that no encoder is downloaded."""
        super().__init__()
        self.config, self.doc_count = config, len(catalogs["doc"].ids)
        self.readers: dict[Side, TextEncoder] = {}
        self.doc = self._parts("doc", catalogs["doc"], custom.get("doc"), saved)
        own = self._parts("query", catalogs["query"], custom.get("query"), saved)
        periods = None
        if config.query.periods:
            periods = IdTower(config.query.periods, config.dim, sparse=True)
            nn.init.zeros_(periods.weight)
        self.query = QueryTower(own, self._history(), periods)
        self.prior: Tensor | None  # [docs], added to each one's similarity
        self.register_buffer("prior", torch.zeros(self.doc_count) if config.loss.prior else None)

    def _parts(
        self, side: Side, catalog: Catalog, custom: Custom | None, saved: Path | None
    ) -> Parts:
        config, dim, parts = self.config.side(side), self.config.dim, Parts()
        if config.id:
            parts["id"] = table = IdTower(len(catalog.ids), dim, sparse=True)
            table.gain = (side == "query" and self.config.query.id_weight) or 1.0
        if config.features:
            columns = config.categorical + config.multi
            tokens = [catalog.tokens(column, config) for column in columns]
            sizes = [max(len(catalog.values[column]), 1) for column in columns]
            parts["features"] = FeatureTower(
                tokens, sizes, catalog.numbers(config), config.hidden, dim
            )
        if config.tower == "text":
            if side == "query" and self.config.query.share:
                self.readers[side] = self.readers["doc"]
            else:
                folder = saved and encoder_folder(saved, side)
                self.readers[side] = TextEncoder(
                    config, dim, folder if folder and folder.is_dir() else None
                )
            parts["text"] = TextTower(self.readers[side], catalog.texts(config))
        if config.tower == "custom":
            if custom is None:
                raise InputError(
                    f"the {side} tower is your own module: pass it as {side}_tower=, from Python"
                )
            parts["custom"] = custom if isinstance(custom, nn.Module) else custom(catalog.ids)
        return parts

    def _history(self) -> nn.Module | None:
        config, dim = self.config.query, self.config.dim
        if not config.reads_history:
            return None
        items: nn.Module = self.doc["id"] if list(self.doc) == ["id"] else self.doc
        items = items if config.share else IdTower(self.doc_count, dim, sparse=True)
        if config.tower == "history":
            return PooledHistory(items)
        return TransformerHistory(items, dim, config.layers, config.heads, config.dropout)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def weights(self) -> dict[str, Tensor]:
        """The `state_dict`, with a tensor that the towers share under its first name only."""
        first: dict[int, tuple[str, Tensor]] = {}
        for name, tensor in self.state_dict(keep_vars=True).items():
            first.setdefault(id(tensor), (name, tensor.detach()))
        return dict(first.values())

    def scoring(self, side: Side, vectors: Tensor, docs: Tensor | slice = slice(None)) -> Tensor:
        """Vectors whose dot product is the similarity that training used.

        A prior takes one more entry. `docs` says whose the doc side's vectors are.
        """
        vectors = rows(vectors, self.config.loss.similarity == "cosine", torch.float32)
        if self.prior is None:
            return vectors
        return with_prior(vectors, self.prior[docs] if side == "doc" else None)

    def scoring_docs(self) -> Tensor:
        return self.scoring("doc", self.embed_docs())

    def set_prior(self, counts: Tensor, first: int = 0) -> None:
        """From how many positive rows each doc has. Docs before `first` keep theirs."""
        if self.prior is not None:
            popularity = (counts / counts.double().mean() + RARE).log()
            self.prior[first:] = popularity[first:] * (self.config.loss.prior or 0)

    @torch.no_grad()
    def embed_docs(self) -> Tensor:
        self.eval()
        every = torch.arange(self.doc_count, device=self.device)
        return torch.cat([self.doc(ids).float() for ids in every.split(EMBED_IDS)])

    @torch.no_grad()
    def embed_queries(self, ids: Tensor | None, history: Ragged) -> Tensor:
        """Raw vectors, one for each list of `history`. Without `ids`, of the history alone."""
        self.eval()
        config = self.config.query
        limit = config.history if config.tower == "transformer" else None
        groups = list(torch.arange(len(history)).split(EMBED_IDS))
        if config.reads_history:
            lengths = history.lengths()
            groups = by_length(lengths.clamp(max=limit) if limit else lengths, EMBED_CELLS)
        vectors = torch.empty(len(history), self.config.dim, device=self.device)
        query = self.query
        if config.tower == "history" and config.share and len(history.values) > self.doc_count:
            # The doc tower runs once, not for each group.
            items = IdTower.from_pretrained(self.embed_docs())
            query = QueryTower(query.own, PooledHistory(items), query.periods)
        for group in groups:
            inputs = {} if ids is None else {"ids": ids[group]}
            if config.reads_history:
                inputs["history"] = history[group].padded(limit)
            vectors[group] = query({k: v.to(self.device) for k, v in inputs.items()}).float()
        return vectors

    @torch.no_grad()
    def embed_texts(self, texts: list[str]) -> Tensor:
        """Raw vectors of queries that are known only by their text."""
        self.eval()
        tower = TextTower(self.readers["query"], texts)
        every = torch.arange(len(texts))
        vectors = torch.cat([tower(ids).float() for ids in every.split(EMBED_IDS)])
        return vectors if self.query.periods is None else vectors + self.query.periods.weight[0]


def encoder_folder(run: Path, side: Side) -> Path:
    return run / f"{side}-encoder"
