"""Every setting of a run. None means "work it out from the data"."""

import json
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from fpsloss.twotower.errors import InputError

Side = Literal["query", "doc"]
SIDES: tuple[Side, Side] = "query", "doc"
Count = Annotated[int, Field(ge=1)]
LARGEST = 1e30  # within fp32
Positive = Annotated[float, Field(gt=0, le=LARGEST)]
NotNegative = Annotated[float, Field(ge=0, le=LARGEST)]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class DataConfig(_Section):
    query_col: str | None = None
    doc_col: str | None = None
    time_col: str | None = None  # "" ignores a column with a usual name
    relevance_col: str | None = None
    sep: str | None = None
    header: bool | None = None
    decimal: Literal[".", ","] | None = None
    time_format: str | None = None


class TowerConfig(_Section):
    tower: Literal["id", "features", "text", "custom"] = "id"
    id: bool | None = None  # adds an id embedding to another kind of tower
    table: str | None = None
    id_col: str | None = None
    title_col: str | None = None
    categorical: tuple[str, ...] = ()
    multi: tuple[str, ...] = ()
    numeric: tuple[str, ...] = ()
    multi_sep: Annotated[str, Field(min_length=1)] = "|"
    text_col: str | None = None
    encoder: str = "sentence-transformers/all-MiniLM-L6-v2"
    max_tokens: Annotated[int, Field(ge=3)] = 128
    hidden: Count = 256

    @property
    def features(self) -> tuple[str, ...]:
        return self.categorical + self.multi + self.numeric

    @model_validator(mode="after")
    def _has_inputs(self) -> Self:
        if self.tower == "features" and not self.features:
            raise ValueError("a features tower needs categorical, multi or numeric columns")
        if self.features and self.tower in ("id", "text"):
            raise ValueError(f'the {self.tower} tower reads no features; set tower = "features"')
        if self.tower == "id" and self.id is False:
            raise ValueError("an id tower has nothing to read with id = false")
        if self.text_col and self.tower != "text":
            raise ValueError('text_col needs tower = "text"')
        return self


class QueryConfig(TowerConfig):
    tower: Literal["history", "transformer", "id", "features", "text", "custom"] = "history"  # type: ignore[assignment]
    share: bool | None = None  # read the history, or the text, with the doc tower
    id_weight: Positive | None = None
    history: Count | None = None
    periods: Annotated[int, Field(ge=0)] | None = None
    layers: Count = 2
    heads: Count = 2
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.3

    @property
    def reads_history(self) -> bool:
        return self.tower in ("history", "transformer")


class LossConfig(_Section):
    name: Literal["fps", "sigmoid", "softmax", "pair_ce", "triplet", "cosine"] = "fps"
    similarity: Literal["cosine", "dot"] = "cosine"
    scale: Positive | None = None
    learnable_scale: bool = False
    prior: NotNegative | None = None  # times a doc's log-popularity, added to the similarity
    norm_penalty: NotNegative | None = None
    margin: Positive = 0.4
    negatives: Annotated[int, Field(ge=0)] | None = None
    sampling: Literal["uniform", "popularity", "mixed"] | None = None
    log_q: bool = True
    mask_duplicates: bool = True

    @property
    def in_batch(self) -> bool:
        return self.name in ("fps", "sigmoid")

    @model_validator(mode="after")
    def _fits_the_loss(self) -> Self:
        if self.name == "cosine" and self.similarity == "dot":
            raise ValueError("the cosine loss has no dot-product form")
        if self.name == "cosine" and self.prior:
            raise ValueError("the cosine loss takes no popularity prior; set loss.prior = 0")
        if self.negatives == 0 and not self.in_batch and self.name != "cosine":
            raise ValueError(f"the {self.name} loss needs at least one negative")
        if self.learnable_scale and self.name in ("triplet", "cosine"):
            raise ValueError(f"the {self.name} loss has no scale to learn")
        return self


class ValidationConfig(_Section):
    split: Literal["time", "last", "random"] | None = None
    share: Annotated[float, Field(ge=0, lt=1)] = 0.1
    k: Count = 20
    queries: Count = 5000
    patience: Count = 3
    final_share: NotNegative | None = None


class Config(_Section):
    dim: Count = 64
    epochs: Count | None = None
    batch_size: Annotated[int, Field(ge=2)] | None = None
    table_optimizer: Literal["rmsprop", "adagrad"] = "rmsprop"
    table_lr: Positive = 0.03
    lr: Positive = 2e-3
    encoder_lr: Positive = 1e-4
    weight_decay: NotNegative = 0.01
    inherited_rate: NotNegative = 0.3
    freeze: Side | None = None
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    device: str | None = None
    precision: Literal["fp32", "tf32", "bf16", "fp16"] | None = None
    chunk_size: Count | None = None
    checkpoint_minutes: NotNegative = 10.0
    data: DataConfig = DataConfig()
    query: QueryConfig = QueryConfig()
    doc: TowerConfig = TowerConfig()
    loss: LossConfig = LossConfig()
    validation: ValidationConfig = ValidationConfig()

    @model_validator(mode="after")
    def _towers_agree(self) -> Self:
        query = self.query
        if query.tower == "transformer" and self.dim % query.heads:
            raise ValueError(f"dim, {self.dim}, must be a multiple of query.heads, {query.heads}")
        if query.share and not query.reads_history and {query.tower, self.doc.tower} != {"text"}:
            raise ValueError("query.share needs a history tower, or two text towers")
        return self

    @property
    def leaves_out_seen(self) -> bool:
        """A query that is only a text has no past: asked again, it wants the same docs."""
        return self.query.tower != "text" or self.query.text_col is not None

    def side(self, side: Side) -> TowerConfig:
        return self.query if side == "query" else self.doc

    def updated(self, *layers: Mapping[str, Any]) -> "Config":
        """With each layer on top. A key may be dotted: {"loss.scale": 5}."""
        merged = self.model_dump()
        for layer in layers:
            for key, value in flatten(layer).items():
                section, _, name = key.partition(".")
                if name and isinstance(merged.get(section), dict):
                    merged[section][name] = value
                else:
                    merged[key] = value
        try:
            return Config(**merged)
        except ValidationError as error:
            raise InputError("bad config: " + "; ".join(map(_explain, error.errors()))) from None


def _explain(error: Any) -> str:
    where = ".".join(map(str, error["loc"]))
    if error["type"] == "extra_forbidden":
        section = Config() if len(error["loc"]) == 1 else getattr(Config(), error["loc"][0])
        return f"no setting {where}; there are {', '.join(type(section).model_fields)}"
    if error["type"] == "value_error":
        return f"{where}: {error['ctx']['error']}" if where else str(error["ctx"]["error"])
    return f"{where}: {error['msg'].lower()}; got {error['input']!r}"


def flatten(settings: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, Mapping):
            flat |= {f"{key}.{name}": inner for name, inner in flatten(value).items()}
        else:
            flat[key] = value
    return flat


def read_settings(path: Path) -> dict[str, Any]:
    """A TOML file, or a run's config.json. A side table's path is relative to the file."""
    try:
        text = path.read_text("utf-8-sig")
        settings = json.loads(text) if path.suffix == ".json" else tomllib.loads(text)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the config {path}: {error}") from None
    if not isinstance(settings, dict):
        raise InputError(f"cannot read the config {path}: it is not a table of settings")
    settings = flatten(settings)
    for side in SIDES:
        if isinstance(table := settings.get(f"{side}.table"), str):
            settings[f"{side}.table"] = str(path.parent / Path(table).expanduser())
    return settings
