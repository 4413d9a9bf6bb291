"""`train`: from a log and a config to a run."""

import hashlib
import json
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import fpsloss
from fpsloss.twotower import curves, defaults, ranks, splits, storage
from fpsloss.twotower.catalog import Catalog, read_side_table
from fpsloss.twotower.config import SIDES, Config, Side, flatten, read_settings
from fpsloss.twotower.data import NAMES, Interactions, read_log
from fpsloss.twotower.errors import InputError, count, log
from fpsloss.twotower.exam import askable, can_answer
from fpsloss.twotower.files import Source
from fpsloss.twotower.model import Custom, TwoTower, encoder_folder
from fpsloss.twotower.run import Run, read_like, read_saved
from fpsloss.twotower.schedule import Progress, Schedule, seed_from
from fpsloss.twotower.training import Trainer, inherit

# These may differ when a run is resumed.
_MACHINE = "device", "chunk_size", "checkpoint_minutes", "query.table", "doc.table"


@dataclass
class _Prepared:
    config: Config
    catalogs: dict[Side, Catalog]
    data: Interactions
    held: Tensor  # [rows] bool
    old: int  # rows of an earlier run, in front
    weights: dict[str, Tensor]  # of that run


def train(
    source: Source,
    out: str | Path | None = None,
    config: Config | Mapping[str, Any] | str | Path | None = None,
    *,
    test: Source | None = None,
    init_from: str | Path | None = None,
    resume: bool = False,
    overwrite: bool = False,
    query_table: Source | None = None,
    doc_table: Source | None = None,
    query_tower: Custom | None = None,
    doc_tower: Custom | None = None,
    on_progress: Callable[[Progress], None] = lambda _: None,
    **settings: Any,
) -> Run:
    """Trains on a file or a data frame.

    Args:
        out: the run's folder. Without one, nothing is written.
        config: a `Config`, its settings as a mapping, or a TOML file.
        test: rows to evaluate the finished model on, into `metrics["test"]`.
        init_from: a run to fine-tune.
        query_table, doc_table: side tables, in place of the config's paths.
        query_tower, doc_tower: your own module, from [B] positions in the side's ids to [B, dim],
            or a function from those ids to such a module.
        settings: on top of `config`, as in `epochs=5, data={"query_col": "who"}`.
    """
    folder, base = (None if path is None else Path(path) for path in (out, init_from))
    custom: dict[Side, Custom | None] = {"query": query_tower, "doc": doc_tower}
    if isinstance(config, Config):
        config = config.model_dump(exclude_unset=True)
    layers = [
        read_settings(Path(config)) if isinstance(config, str | Path) else config or {},
        settings,
    ]
    layers.append({f"{side}.tower": "custom" for side in SIDES if custom[side] is not None})
    given = {key: value for layer in layers for key, value in flatten(layer).items()}

    device = Config().updated({"device": given.get("device")}).device
    cuda = defaults.choose_device(device).type == "cuda"
    with ranks.joined(cuda), ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([torch.cuda.current_device()] if cuda else []))
        manifest = ranks.on_first(lambda: _claim(folder, base, resume, overwrite, stack))
        if manifest:
            given = manifest["settings"] | given
            base = base or (manifest["init_from"] and Path(manifest["init_from"]))
        job = _prepare(source, given, base, {"query": query_table, "doc": doc_table})
        rows = None
        if test is not None:  # read now, so that a bad file costs no training
            rows = read_like(test, job.config.data)
            askable(rows, can_answer(job.config, job.data, rows.query_ids))
        if folder and manifest:
            _check_same(folder, manifest, job)

        if folder and manifest and (folder / storage.MODEL).exists():
            log.info(f"{folder} is already finished")
            ranks.on_first(lambda: storage.tidy(folder))
            run = Run.load(folder, job.config.device, query_tower=query_tower, doc_tower=doc_tower)
        else:
            checkpoint = folder and manifest and (folder / storage.CHECKPOINT).exists()
            if resume and not checkpoint:
                log.info(f"{folder} has no checkpoint, so training starts from the beginning")
            run = _fit(job, custom, folder, base, given, bool(checkpoint), on_progress)
        if rows is not None:
            run.metrics["test"] = ranks.on_first(
                lambda: run.evaluate(rows, run.config.validation.k)
            )
            if folder:
                ranks.on_first(lambda: storage.write_json(folder / storage.METRICS, run.metrics))
    return run


def _claim(
    folder: Path | None, base: Path | None, resume: bool, overwrite: bool, stack: ExitStack
) -> dict[str, Any] | None:
    """Takes the folder until `stack` closes. Returns the manifest of a run to resume."""
    if resume and (overwrite or folder is None):
        raise InputError("--resume needs --out, and cannot go with --overwrite")
    if folder is None:
        return None
    if base and base.resolve() == folder.resolve():
        raise InputError("--out must differ from --init-from, which is kept as it is")
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file; --out names a folder")
    stack.enter_context(storage.locked(folder))
    found = storage.existing(folder)
    if found and not storage.is_run(folder):
        raise InputError(f"{folder} is not a run, but has a {found[0].name}; choose another --out")
    if found and not resume and not overwrite:
        raise InputError(
            f"{folder} already holds a run; give --resume, --overwrite or another --out"
        )
    return storage.read_manifest(folder) if found and resume else None


def _continued(pretrained: Config, given: Mapping[str, Any]) -> Config:
    """`given` on top of an earlier run's towers."""
    kept: dict[str, Any] = {"dim": pretrained.dim, "loss.similarity": pretrained.loss.similarity}
    kept["query.id_weight"] = pretrained.query.id_weight if pretrained.query.id else None
    kept["loss.prior"] = 0.0 if given.get("loss.name") == "cosine" else pretrained.loss.prior
    for side in SIDES:
        tower = pretrained.side(side)
        if given.get(f"{side}.tower", tower.tower) == tower.tower:
            kept |= flatten({side: tower.model_dump(exclude={"table"})})
        elif tower.id:  # the rest was resolved for another kind of tower
            kept[f"{side}.id"] = True
    config = Config().updated(kept, given)
    for side in SIDES:
        # Weights are matched by name and shape, which do not show these changes.
        old, new = pretrained.side(side), config.side(side)
        names = ["categorical", "multi", "numeric"] if old.features and new.features else []
        for name in names + ["encoder"] * (old.tower == new.tower == "text"):
            if getattr(old, name) != getattr(new, name):
                raise InputError(
                    f"the earlier run's weights are for {side}.{name} = "
                    f"{json.dumps(getattr(old, name))}; keep that, or train without --init-from"
                )
    return config


def _prepare(
    source: Source,
    given: Mapping[str, Any],
    base: Path | None,
    tables: Mapping[Side, Source | None],
) -> _Prepared:
    catalogs = {side: Catalog.of([]) for side in SIDES}
    earlier, weights = None, dict[str, Tensor]()
    if base:
        pretrained, catalogs, earlier, weights = read_saved(base)
        config = _continued(pretrained, given)
    else:
        config = Config().updated(given)
    if config.freeze and not base:
        raise InputError("freeze needs --init-from: a new tower has learned nothing to keep")

    data, columns = read_log(source, config.data)
    config = defaults.resolve(config.model_copy(update={"data": columns}), data)
    _describe(data, config)
    for side, ids in zip(SIDES, (data.query_ids, data.doc_ids), strict=True):
        tower, table = config.side(side), tables[side]
        table = tower.table if table is None else table
        cells = None if table is None else read_side_table(table, side, tower, columns, ids)
        catalogs[side] = catalogs[side].grown(ids, cells, tower)
    every = catalogs["query"].ids, catalogs["doc"].ids
    data = data.over(*every)
    held = splits.held_out(
        data, config.validation.split or "random", config.validation.share, config.seed
    )
    if earlier is None:
        return _Prepared(config, catalogs, data, held, 0, weights)
    earlier = earlier.over(*every)
    if learned := int(
        torch.isin(data[held].positives().pairs(), earlier.positives().pairs()).sum()
    ):
        log.warning(
            f"{base} has learned {count(learned, 'validation row')}, which flatters the score"
        )
    earlier = earlier[~torch.isin(earlier.pairs(), data.pairs())]
    held = torch.cat([held.new_zeros(len(earlier)), held])
    return _Prepared(config, catalogs, data.after(earlier), held, len(earlier), weights)


def _describe(data: Interactions, config: Config) -> None:
    used = {role: getattr(config.data, f"{role}_col") for role in NAMES}
    sizes = count(len(data.query_ids), "query", "queries"), count(len(data.doc_ids), "doc")
    roles = ", ".join(f"{role} = {name}" for role, name in used.items() if name)
    log.info(f"{count(len(data), 'row')}, {sizes[0]}, {sizes[1]} ({roles})")
    if rejected := int((~data.positive).sum()):
        log.info(f"{count(rejected, 'row')} with relevance <= 0: not learned as positives")
    if (
        config.query.tower == "history"
        and not config.query.features
        and len(data) < 1.1 * len(data.query_ids)
    ):
        log.warning(
            "few queries have a history to learn from. If they are texts, give --query-tower text"
        )


def _fingerprint(job: _Prepared) -> str:
    digest = hashlib.sha256(json.dumps([job.catalogs[side].to_json() for side in SIDES]).encode())
    for column in job.data.queries, job.data.docs, job.data.positive, job.data.times, job.held:
        if column is not None:
            digest.update(column.contiguous().numpy().data)
    return digest.hexdigest()


def _check_same(folder: Path, manifest: Mapping[str, Any], job: _Prepared) -> None:
    before, now = flatten(manifest["config"]), flatten(job.config.model_dump(mode="json"))
    if manifest["data"] != _fingerprint(job) and before["seed"] == now["seed"]:
        raise InputError(
            f"{folder} was started on other data or another split, so it cannot be resumed"
        )
    for key, value in now.items():
        if key not in _MACHINE and before.get(key) != value:
            raise InputError(
                f"{folder} was started with {key} = {before.get(key)}, so it cannot be resumed "
                f"with {value}. To train it further, give it as --init-from"
            )


def _start(
    folder: Path, job: _Prepared, model: TwoTower, base: Path | None, given: Mapping[str, Any]
) -> None:
    config = job.config.model_dump(mode="json")
    for side in SIDES:
        if table := config[side]["table"]:
            config[side]["table"] = str(Path(table).absolute())
    flat = flatten(config)
    manifest = {
        "format": storage.FORMAT,
        "fpsloss": fpsloss.__version__,
        "data": _fingerprint(job),
        "init_from": base and str(base.absolute()),
        "settings": {key: flat[key] for key in given if key in flat},
        "config": config,
    }
    replaced = storage.existing(folder, [storage.MODEL, storage.CHECKPOINT])
    storage.clear(folder, storage.CONTENTS)
    if replaced and (others := sorted(set(os.listdir(folder)) - {storage.RUN})):
        log.warning(f"kept in {folder}, and not updated for the new run: {', '.join(others)}")
    storage.write_json(folder / storage.RUN, manifest)
    storage.write_json(folder / storage.CONFIG, config)
    catalogs = {side: job.catalogs[side].to_json() for side in SIDES}
    storage.write_json(folder / storage.CATALOGS, catalogs, indent=None)
    rows = {
        "queries": job.data.queries.int(),
        "docs": job.data.docs.int(),
        "positive": job.data.positive,
    }
    storage.write_tensors(folder / storage.DATA, rows)
    for side, reader in model.readers.items():
        reader.save(encoder_folder(folder, side))


def _fit(
    job: _Prepared,
    custom: Mapping[Side, Custom | None],
    folder: Path | None,
    base: Path | None,
    given: Mapping[str, Any],
    resuming: bool,
    on_progress: Callable[[Progress], None],
) -> Run:
    seed_from(job.config.seed)
    model = TwoTower(job.config, job.catalogs, custom, folder if resuming else base)
    inherited = inherit(model.weights(), job.weights)
    if base and (fresh := [name for name in model.weights() if name not in inherited]):
        log.warning(
            f"{count(len(fresh), 'weight')} not in {base} start untrained, such as {fresh[0]}"
        )
    trainer = Trainer(model.to(defaults.choose_device(job.config.device)), inherited)
    schedule = Schedule(trainer, job.data, job.held, job.old, folder, on_progress)
    if folder and resuming:
        schedule.restore(folder / storage.CHECKPOINT)
    elif folder:
        ranks.on_first(lambda: _start(folder, job, model, base, given))
    schedule.run()
    run = Run(model, job.catalogs, job.data, schedule.metrics())
    if folder:
        ranks.on_first(lambda: _finish(folder, run))
    return run


def _finish(folder: Path, run: Run) -> None:
    if stale := [path.name for path in storage.existing(folder, storage.DERIVED)]:
        storage.clear(folder, stale)
        log.warning(f"removed what was made from a checkpoint: {', '.join(stale)}")
    storage.write_json(folder / storage.METRICS, run.metrics)
    curves.plot(run.metrics, folder / storage.CURVES)
    storage.write_tensors(folder / storage.MODEL, run.model.weights())
    storage.tidy(folder)
