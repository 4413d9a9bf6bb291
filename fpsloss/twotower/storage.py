"""A run's folder. A file appears whole or not at all, and none holds code."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from fpsloss.twotower.errors import InputError

FORMAT = 1
# RUN is written before the first step, and MODEL after the last.
RUN, CONFIG, CATALOGS, METRICS = "run.json", "config.json", "catalogs.json", "metrics.json"
DATA, CHECKPOINT, MODEL = "data.safetensors", "checkpoint.safetensors", "model.safetensors"
CURVES, DIAGNOSIS = "curves.png", "diagnosis.html"
VECTORS = {side: f"{side}-vectors.parquet" for side in ("query", "doc")}


def diagnosis_of(vectors: Path) -> Path:
    return vectors.with_name(f"{vectors.stem}-{DIAGNOSIS}")


# What other commands put in a run unless told where. It describes the weights of that time.
DERIVED = (DIAGNOSIS, *VECTORS.values(), *(diagnosis_of(Path(x)).name for x in VECTORS.values()))
# In the order of removal, so that a half-removed run is never taken for a finished one.
CONTENTS = (
    MODEL,
    CHECKPOINT,
    METRICS,
    CURVES,
    *DERIVED,
    CONFIG,
    CATALOGS,
    DATA,
    "query-encoder",
    "doc-encoder",
)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _scratch_folder(path: Path) -> Path:
    return path.with_name(f".partial-{path.name}")


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """A scratch file that replaces `path` once it is complete and on the disk."""
    if path.exists() and not path.is_file():
        raise InputError(f"cannot write {path}: it is not a regular file")
    path = path.resolve()
    # A folder, as a writer may make scratch files of its own, which a kill would leave behind.
    scratch = _scratch_folder(path) / path.name
    try:
        _remove(scratch.parent)
        scratch.parent.mkdir(parents=True)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror}") from None
    try:
        scratch.touch()
        mode = scratch.stat().st_mode  # safetensors would leave its file to the owner alone
        yield scratch
        scratch.chmod(mode)
        _sync(scratch)
        scratch.replace(path)
        if os.name == "posix":
            _sync(path.parent)
    finally:
        _remove(scratch.parent)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps other trainers out until this one ends, however it ends. Leaves no empty folder."""
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        if os.name == "posix":
            import fcntl

            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"another process is training into {folder}") from None
            except OSError:
                pass  # some network file systems have no locks
        try:
            yield
        finally:
            with suppress(OSError):
                for path in made:
                    path.rmdir()


def write_json(path: Path, value: Any, indent: int | None = 2) -> None:
    with atomic(path) as scratch:
        scratch.write_text(json.dumps(value, indent=indent, allow_nan=False) + "\n", "utf-8")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_text("utf-8"))
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {error}") from None


def write_tensors(path: Path, tensors: Mapping[str, Tensor], extra: Any = None) -> None:
    tensors = {name: x.cpu().contiguous() for name, x in tensors.items()}
    with atomic(path) as scratch:
        notes = {"fpsloss": json.dumps({"format": FORMAT, "extra": extra})}
        try:
            safetensors.torch.save_file(tensors, scratch, notes)
        except safetensors.SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from None


def read_tensors(path: Path) -> tuple[dict[str, Tensor], Any]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            extra = json.loads((file.metadata() or {})["fpsloss"])["extra"]
            return {name: file.get_tensor(name) for name in file.keys()}, extra  # noqa: SIM118
    except (OSError, KeyError, ValueError, safetensors.SafetensorError) as error:
        raise InputError(f"cannot read {path}: {error}") from None


def is_run(folder: Path) -> bool:
    """Other programs write a run.json too."""
    manifest = read_json(folder / RUN) if (folder / RUN).is_file() else None
    return isinstance(manifest, dict) and "fpsloss" in manifest


def read_manifest(folder: Path) -> dict[str, Any]:
    if not is_run(folder):
        raise InputError(f"{folder} is not a run: it has no {RUN} from fpsloss train")
    manifest: dict[str, Any] = read_json(folder / RUN)
    if (found := manifest.get("format")) != FORMAT:
        raise InputError(f"{folder} has run format {found}, and this fpsloss reads format {FORMAT}")
    return manifest


def existing(folder: Path, names: Sequence[str] = (*CONTENTS, RUN)) -> list[Path]:
    return [folder / name for name in names if (folder / name).exists()]


def clear(folder: Path, names: Sequence[str]) -> None:
    """Removes these of a run's files, with what a killed writer left of them."""
    for name in names:
        _remove(folder / name)
        _remove(_scratch_folder(folder / name))


def tidy(folder: Path) -> None:
    """Removes what a finished run has no use for."""
    clear(folder, [CHECKPOINT])
    for name in {*CONTENTS, RUN} - {*DERIVED}:
        _remove(_scratch_folder(folder / name))
