"""One optimizer step, and the state that it depends on."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from fpsloss.grad_cache import cached_embed
from fpsloss.twotower import ranks
from fpsloss.twotower.batches import Batch
from fpsloss.twotower.errors import InputError
from fpsloss.twotower.model import TwoTower
from fpsloss.twotower.objective import Objective
from fpsloss.twotower.tables import RowAdagrad, RowRmsprop

WARMUP_STEPS = 50
_HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@contextmanager
def _tf32(device: torch.device) -> Iterator[None]:
    matmul: Any = (torch.backends.mkldnn if device.type == "cpu" else torch.backends.cuda).matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        yield
    finally:
        matmul.fp32_precision = before


class Trainer:
    def __init__(self, model: TwoTower, inherited: Mapping[str, int] | None = None) -> None:
        """`inherited`: how many rows of each weight come from an earlier run."""
        self.model, self.config, self.steps = model, model.config, 0
        self.objective = Objective(self.config.loss).to(model.device)
        self.frozen = getattr(model, self.config.freeze) if self.config.freeze else nn.Module()
        # The vectors of a frozen doc tower may already be indexed, and its prior is part of them.
        self.fixed_priors = (inherited or {}).get("prior", 0) if self.config.freeze == "doc" else 0
        self.scaler = torch.amp.GradScaler(
            model.device.type, enabled=self.config.precision == "fp16"
        )

        lookups = (m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
        sparse = {id(m.weight) for m in lookups if m.sparse}
        frozen = set(map(id, self.frozen.parameters()))
        old_rows = {id(p): (inherited or {}).get(name, 0) for name, p in model.named_parameters()}
        for p in self.frozen.parameters():
            # A frozen table still learns the ids that the earlier run did not know.
            p.requires_grad_(id(p) in sparse and old_rows[id(p)] < len(p))
        learning = [p for p in model.parameters() if p.requires_grad]
        if not learning:
            raise InputError(f"freezing the {self.config.freeze} tower leaves nothing to train")
        self.tables = [p for p in learning if id(p) in sparse]
        self.dense = [p for p in learning if id(p) not in sparse] + list(
            self.objective.parameters()
        )

        self.optimizers: dict[str, torch.optim.Optimizer] = {}
        if self.tables:
            kind = {"rmsprop": RowRmsprop, "adagrad": RowAdagrad}[self.config.table_optimizer]
            self.optimizers["tables"] = row_wise = kind(self.tables, self.config.table_lr)
            for table in self.tables:
                if rows := old_rows[id(table)]:
                    row_wise.slow(
                        table, rows, self.config.inherited_rate * (id(table) not in frozen)
                    )
        if self.dense:
            self.optimizers["dense"] = self._adam()
        for optimizer in self.optimizers.values():
            for group in optimizer.param_groups:
                group["peak_lr"] = group["lr"]

    def _adam(self) -> torch.optim.Optimizer:
        config = self.config
        pretrained = {id(p) for r in self.model.readers.values() for p in r.encoder.parameters()}
        groups: dict[tuple[float, float], list[Tensor]] = {}
        for p in self.dense:
            lr = config.encoder_lr if id(p) in pretrained else config.lr
            groups.setdefault((lr, config.weight_decay * (p.ndim > 1)), []).append(p)
        settings = [{"params": ps, "lr": lr, "weight_decay": wd} for (lr, wd), ps in groups.items()]
        return torch.optim.AdamW(settings, fused=True)

    def autocast(self) -> AbstractContextManager[Any]:
        half = _HALVES.get(self.config.precision or "")
        return torch.autocast(self.model.device.type, half, enabled=half is not None)

    def _embed(self, batch: Batch) -> tuple[Tensor, ...]:
        model, size = self.model, self.config.chunk_size
        if size is None:
            return model.query(batch.inputs), model.doc(batch.docs)
        rows_each = batch.inputs["ids"][0].numel()  # a packed row holds many examples
        sizes = max(size // rows_each, 1), size
        return cached_embed((model.query, batch.inputs), (model.doc, batch.docs), chunk_size=sizes)

    def backward(self, batch: Batch) -> Tensor:
        with self.autocast():
            query, doc = self._embed(batch)
            with _tf32(doc.device) if self.config.precision == "tf32" else nullcontext():
                loss: Tensor = self.objective(query, doc, batch, self.model)
        self.scaler.scale(loss).backward()
        return loss.detach()

    def step(self, batch: Batch, rate: float = 1.0) -> Tensor:
        """`rate` multiplies the learning rates. Returns this rank's loss."""
        if not self.model.training:
            self.model.train()
            self.frozen.eval()
        loss = self.backward(batch.to(self.model.device))
        ranks.average_gradients(self.dense, self.tables)
        self.steps += 1
        for name, optimizer in self.optimizers.items():
            warmup = min(self.steps / WARMUP_STEPS, 1) if name == "dense" else 1
            for group in optimizer.param_groups:
                group["lr"] = group["peak_lr"] * rate * warmup
            self.scaler.step(optimizer)
            optimizer.zero_grad()
        self.scaler.update()
        return loss

    def weights(self) -> dict[str, Tensor]:
        """The model's and the loss's, not copied."""
        return self.model.weights() | self.objective.state_dict(prefix="objective.")

    def state_dict(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Tensors, and what fits JSON."""
        tensors = self.weights()
        for name, optimizer in self.optimizers.items():
            for index, state in optimizer.state_dict()["state"].items():
                tensors |= {f"optimizer.{name}.{index}.{key}": x for key, x in state.items()}
        return tensors, {"steps": self.steps, "scaler": self.scaler.state_dict()}

    def load_state_dict(self, tensors: Mapping[str, Tensor], rest: Mapping[str, Any]) -> None:
        load_weights(self.weights(), tensors)
        for name, optimizer in self.optimizers.items():
            saved: dict[str, Any] = optimizer.state_dict() | {"state": {}}
            for key, tensor in tensors.items():
                if key.startswith(f"optimizer.{name}."):
                    _, _, index, part = key.split(".")
                    saved["state"].setdefault(int(index), {})[part] = tensor.clone()
            optimizer.load_state_dict(saved)
        self.steps = rest["steps"]
        self.scaler.load_state_dict(rest["scaler"])


def load_weights(weights: Mapping[str, Tensor], saved: Mapping[str, Tensor]) -> None:
    for name, weight in weights.items():
        if name not in saved or saved[name].shape != weight.shape:
            raise InputError(f"the run has no weight {name} of shape {list(weight.shape)}")
        weight.copy_(saved[name])


def inherit(weights: Mapping[str, Tensor], saved: Mapping[str, Tensor]) -> dict[str, int]:
    """Copies an earlier run's weights, into the first rows of tables that have grown since."""
    rows = {}
    for name, weight in weights.items():
        if (old := saved.get(name)) is None:
            continue
        old, weight = torch.atleast_1d(old, weight)
        if old.shape[1:] != weight.shape[1:] or len(old) > len(weight):
            raise InputError(
                f"the earlier run's {name} has shape {list(old.shape)}, and this config needs "
                f"{list(weight.shape)}; keep its dim and its towers' settings"
            )
        weight[: len(old)], rows[name] = old, len(old)
    return rows
