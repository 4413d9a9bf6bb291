"""Trains a two-tower model with Full Product Softmax."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from fpsloss.losses.fps import FPSLoss
from fpsloss.twotower.data import Interactions
from fpsloss.twotower.towers import IdTower, TwoTower


@dataclass(frozen=True)
class TrainConfig:
    dim: int = 64
    batch_size: int = 2048
    epochs: int = 20
    learning_rate: float = 0.01
    scale: float = 5.0
    seed: int = 0


class Trainer:
    def __init__(self, data: Interactions, config: TrainConfig) -> None:
        self.data, self.config = data, config
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(config.seed)
            towers = (IdTower(len(ids), config.dim) for ids in (data.query_ids, data.doc_ids))
            self.model = TwoTower(*towers)
        self.loss = FPSLoss(scale=config.scale)
        self.optimizer = torch.optim.Adam(self.model.parameters(), config.learning_rate, fused=True)
        self.shuffle = torch.Generator().manual_seed(config.seed)
        # A doc is a negative as often as it is popular; log_q takes that penalty back out.
        self.log_q = (data.doc_counts() / len(data)).log()

    def step(self, queries: Tensor, docs: Tensor) -> Tensor:
        query, doc = self.model(queries, docs)
        loss: Tensor = self.loss(
            query, doc, log_q=self.log_q[docs], doc_ids=docs, query_ids=queries
        )
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def epochs(self) -> Iterator[float]:
        """Trains, and yields each epoch's mean loss."""
        for epoch in range(self.config.epochs):
            order = torch.randperm(len(self.data), generator=self.shuffle)
            total = torch.zeros(())
            for rows in order.split(self.config.batch_size):
                total += self.step(self.data.queries[rows], self.data.docs[rows]) * len(rows)
            if not total.isfinite():
                raise FloatingPointError(f"the loss became {float(total)} in epoch {epoch + 1}")
            yield float(total) / len(self.data)

    def embed(self) -> tuple[Tensor, Tensor]:
        """Vectors of all queries and all docs."""
        counts = len(self.data.query_ids), len(self.data.doc_ids)
        return self.model.embed(*map(torch.arange, counts))
