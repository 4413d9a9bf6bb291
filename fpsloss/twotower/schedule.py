"""The epochs of a run, resumable at any step.

The search trains at a constant rate without the validation rows, until they stop improving.
The final phase goes back to the best epoch and trains on all rows while the rate falls to zero.
"""

import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fpsloss.twotower import ranks, storage
from fpsloss.twotower.batches import Batches
from fpsloss.twotower.data import Interactions
from fpsloss.twotower.errors import log
from fpsloss.twotower.evaluation import pearson
from fpsloss.twotower.training import Trainer, load_weights
from fpsloss.twotower.validation import Validation

CHECK_STEPS = 20  # reading the loss waits for the device


class Progress(NamedTuple):
    phase: str  # "search" or "final"
    epoch: int
    step: int
    steps: int
    record: dict[str, Any] | None  # the entry for metrics.json, once the epoch is over


@dataclass
class _Position:
    phase: str
    epoch: int = 0  # finished in this phase
    step: int = 0  # finished in this epoch
    loss: float = 0.0  # their sum
    seconds: float = 0.0
    best_epoch: int = 0
    records: list[dict[str, Any]] = field(default_factory=list)


def seed_from(*numbers: int) -> None:
    """Every step seeds itself, so a checkpoint needs no random state."""
    torch.manual_seed(hash(numbers) % 2**63)


class Schedule:
    def __init__(
        self,
        trainer: Trainer,
        data: Interactions,
        held: Tensor,
        old: int,
        folder: Path | None,
        report: Callable[[Progress], None],
    ) -> None:
        """`held` marks the validation rows. The first `old` rows are history only."""
        self.trainer, self.config, self.folder, self.report = (
            trainer,
            trainer.config,
            folder,
            report,
        )
        self.data, self.old = data, old
        self.validation = Validation(self.config, data[~held], data[held])
        if self.config.validation.share and not len(self.validation):
            log.warning("too few rows to validate on, so every epoch runs and none is picked")
        self.at = _Position("search" if len(self.validation) else "final")
        # Built now, so that data which cannot be trained on is refused before anything is written.
        self._learn_from(data[~held] if len(self.validation) else data)
        self.best: dict[str, Tensor] = {}
        self.baseline = self.validation.baseline() if len(self.validation) else None
        self.saved_at = time.monotonic()

    def _learn_from(self, rows: Interactions) -> None:
        self.batches = Batches(rows, self.config, self.old, ranks.size())
        counts = torch.bincount(self.batches.history.values, minlength=len(rows.doc_ids))
        self.trainer.model.set_prior(counts, self.trainer.fixed_priors)

    def run(self) -> None:
        config, at, most = self.config, self.at, self.config.epochs or 1
        if at.phase == "search":
            while at.epoch < min(most, at.best_epoch + config.validation.patience):
                self._epoch(None)
            load_weights(self.trainer.weights(), self.best)
            at.phase, at.epoch, self.best = "final", 0, {}
        epochs = most
        if at.best_epoch:
            epochs = min(math.ceil((config.validation.final_share or 0) * at.best_epoch), most)
            self._learn_from(self.data)
        while at.epoch < epochs:
            self._epoch(epochs)

    def _epoch(self, decay_epochs: int | None) -> None:
        at, final, batches = self.at, self.at.phase == "final", self.batches
        number, started = at.epoch + 1 + final * at.best_epoch, time.monotonic() - at.seconds
        seed_from(self.config.seed, final, at.epoch)
        shares, losses = batches.epoch(), []
        for step in range(at.step, len(shares)):
            seed_from(self.config.seed, final, at.epoch, step, ranks.rank())
            batch = batches.batch(shares[step].of_rank(ranks.rank(), ranks.size()))
            rate = 1 - (at.epoch + step / len(shares)) / decay_epochs if decay_epochs else 1
            losses.append(self.trainer.step(batch, rate))
            at.step = step + 1
            self.report(Progress(at.phase, number, at.step, len(shares), None))
            if at.step % CHECK_STEPS == 0 or at.step == len(shares):
                at.loss += float(ranks.mean(torch.stack(losses).sum()))
                at.seconds, losses = time.monotonic() - started, []
                if not math.isfinite(at.loss):
                    raise self._diverged(f"the loss became {at.loss} in epoch {number}")
                if at.step < len(shares) and ranks.on_first(self._checkpoint_due):
                    self._save()

        record = {"epoch": number, "phase": at.phase, "loss": at.loss / len(shares)}
        record |= {"examples": len(batches.targets), "seconds": round(at.seconds, 3)}
        record |= ranks.on_first(lambda: self._measure(batches))
        at.records.append(record)
        at.epoch, at.step, at.loss, at.seconds = at.epoch + 1, 0, 0.0, 0.0
        if not final and (
            not at.best_epoch or _merit(record) > _merit(at.records[at.best_epoch - 1])
        ):
            at.best_epoch = at.epoch
            self.best = {name: x.to("cpu", copy=True) for name, x in self.trainer.weights().items()}
        self._save()
        self.report(Progress(at.phase, number, len(shares), len(shares), record))

    def _measure(self, batches: Batches) -> dict[str, Any]:
        model = self.trainer.model
        doc = model.embed_docs()
        counts = torch.bincount(batches.history.values[batches.targets], minlength=len(doc))
        found: dict[str, Any] = {"norm_count_pearson": pearson(doc.norm(dim=1), counts)}
        if self.at.phase == "search":
            found["validation"] = self.validation.score(model, doc)
        return found

    def _diverged(self, what: str) -> FloatingPointError:
        kept = self.folder and (self.folder / storage.CHECKPOINT).exists()
        note = f" The last good checkpoint is kept in {self.folder}." if kept else ""
        return FloatingPointError(f"{what}; lower the learning rates or the scale.{note}")

    def _checkpoint_due(self) -> bool:
        return time.monotonic() - self.saved_at >= 60 * self.config.checkpoint_minutes

    def metrics(self) -> dict[str, Any]:
        at, found = self.at, {"format": storage.FORMAT, "best_epoch": self.at.best_epoch or None}
        validation = at.best_epoch and {
            "k": self.validation.k,
            "queries": len(self.validation),
            "model": at.records[at.best_epoch - 1]["validation"],
            "popularity": self.baseline,
        }
        return {**found, "validation": validation or None, "epochs": at.records}

    def _save(self) -> None:
        # A step's loss is from before its update, so it does not vouch for the weights.
        for name, weight in self.trainer.weights().items():
            if (
                weight.is_floating_point()
                and weight.numel()
                and not torch.stack(weight.aminmax()).isfinite().all()
            ):
                raise self._diverged(f"the weight {name} is no longer finite")
        self.saved_at = time.monotonic()
        if folder := self.folder:
            ranks.on_first(lambda: self._write(folder))

    def _write(self, folder: Path) -> None:
        tensors, rest = self.trainer.state_dict()
        if self.at.step or self.at.epoch != self.at.best_epoch:  # otherwise they are the weights
            tensors |= {f"best.{name}": x for name, x in self.best.items()}
        storage.write_tensors(folder / storage.CHECKPOINT, tensors, rest | {"at": asdict(self.at)})
        storage.write_json(folder / storage.METRICS, self.metrics())

    def restore(self, checkpoint: Path) -> None:
        tensors, rest = storage.read_tensors(checkpoint)
        self.trainer.load_state_dict(tensors, rest)
        self.at = _Position(**rest["at"])
        if self.at.phase == "search":
            names = self.trainer.weights()
            self.best = {name: tensors.get(f"best.{name}", tensors[name]).clone() for name in names}


def _merit(record: dict[str, Any]) -> float:
    """Recall alone saturates when there are few docs."""
    return float(record["validation"]["recall"] + record["validation"]["ndcg"])
