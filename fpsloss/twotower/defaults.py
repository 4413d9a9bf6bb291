"""Fills in the settings that depend on the data, the towers or the machine."""

import math
from typing import Any

import torch

from fpsloss.twotower.config import SIDES, Config, flatten
from fpsloss.twotower.data import Interactions
from fpsloss.twotower.errors import InputError
from fpsloss.twotower.splits import natural_split

STEPS_AN_EPOCH = 100
PERIODS, PERIOD_ROWS = 32, 1000
PRIOR = 0.6  # in logits
TRUSTED_HISTORY = 20


def choose_device(name: str | None) -> torch.device:
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        probe = torch.zeros(1, device=name)
        probe.item()  # "meta" holds no numbers
        return probe.device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"cannot use the device {name}: {str(error).splitlines()[0]}") from None


def resolve(config: Config, data: Interactions) -> Config:
    query, loss, rows = config.query, config.loss, int(data.positive.sum())
    text = any(config.side(side).tower == "text" for side in SIDES)
    transformer, cosine = query.tower == "transformer", loss.similarity == "cosine"
    device = choose_device(config.device)
    half = "bf16" if device.type == "cuda" and torch.cuda.is_bf16_supported(False) else "fp16"

    largest = 64 if text else 1024 if transformer else 4096
    batch_size = config.batch_size or min(
        max(1 << (rows // STEPS_AN_EPOCH).bit_length() >> 1, 32), largest
    )
    sampled = {"softmax": 20, "cosine": 0}.get(loss.name, 4)
    split = config.validation.split or natural_split(data, transformer)
    periods = min(PERIODS, rows // PERIOD_ROWS) if split == "time" and query.reads_history else 0
    median = int(data.positives().by_query().lengths().median())
    # A vector of its own lets a query memorize its past, which does not help with its future.
    own_id = query.tower == "id" or (query.tower == "history" and split == "random")
    own_id = own_id if query.id is None else query.id
    # The logits must span more as the docs grow; a softer softmax holds back the memorizing.
    scale = round(max(math.log(len(data.doc_ids)) * (0.85 if own_id else 1), 5.0), 1)
    # One direction holds both a doc's topic and its popularity badly. Where there are times, the
    # periods' vectors hold the popularity, as it changes.
    pooled = query.tower == "history"
    counted = pooled and split == "random" and config.doc.tower == "id"
    prior = PRIOR / (loss.scale or scale) if counted and cosine and loss.name == "fps" else 0.0
    # A short history says too little for a query's own vector to be trusted.
    trust = median / (median + TRUSTED_HISTORY) if own_id and pooled and median else 1.0
    found: dict[str, Any] = {
        "epochs": 3 if text else 20,
        "batch_size": batch_size,
        "device": device.type,
        "precision": half if device.type == "cuda" else "fp32" if text else "tf32",
        "query.id": own_id,
        "query.id_weight": round(trust, 2),
        "doc.id": config.doc.tower == "id",
        "query.share": transformer or (query.tower == "history" and config.doc.tower != "id"),
        "query.history": 50 if transformer else 8 if median < 24 else 16 if median < 64 else 32,
        "query.periods": periods,
        "loss.scale": (20.0 if text else scale) if cosine else 1.0,
        "loss.prior": round(prior, 4),
        "loss.norm_penalty": 0.0 if cosine else 3e-3,
        "loss.negatives": batch_size // 2 if loss.in_batch else sampled,
        "loss.sampling": "mixed" if loss.name == "softmax" else "uniform",
        "validation.split": split,
        # The newest rows matter most, and only the final phase sees them.
        "validation.final_share": {"time": 2.0, "last": 1.0, "random": 0.5}[split],
    }
    given = flatten(config.model_dump())
    return config.updated({key: value for key, value in found.items() if given[key] is None})
