"""Raw results: one CSV for each piece of hardware, one line for each contender of a case."""

import csv
import datetime
import re
import statistics
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.goals import Row
from fpsloss.bench.meters import hardware
from fpsloss.bench.race import Result

RESULTS = Path(__file__).parent / "results"


class Record(NamedTuple):
    """As text, as in the file. Absent values are empty."""

    date: str
    hardware: str
    versions: str
    group: str
    case: str
    contender: str
    turns_ms: str  # separated by spaces
    peak_bytes: str
    error: str
    failure: str

    @property
    def ms(self) -> float:
        return statistics.median(map(float, self.turns_ms.split()))

    @property
    def mib(self) -> float:
        return int(self.peak_bytes) / 2**20

    @property
    def is_ours(self) -> bool:
        return self.contender.startswith("fpsloss")


def path_for(device: torch.device, folder: Path = RESULTS) -> Path:
    return folder / (re.sub(r"\W+", "-", hardware(device).lower()).strip("-") + ".csv")


def read(path: Path) -> list[Record]:
    with path.open(newline="") as file:
        return [Record(**line) for line in csv.DictReader(file)]


def of_row(records: Iterable[Record], row: Row) -> dict[str, Record]:
    """The contenders that ran."""
    key = row.group, row.case.label
    return {r.contender: r for r in records if (r.group, r.case) == key and not r.failure}


def fastest_peer(ran: dict[str, Record]) -> Record | None:
    return min((r for r in ran.values() if not r.is_ours), key=lambda r: r.ms, default=None)


def save(path: Path, device: torch.device, row: Row, results: Iterable[Result]) -> None:
    """Replaces this row's lines and keeps the rest, so a run that stops early loses nothing."""
    key = row.group, row.case.label
    records = [r for r in read(path) if (r.group, r.case) != key] if path.exists() else []
    packages = ("torch", "triton") if device.type == "cuda" else ("torch",)
    versions = " ".join(f"{name}=={metadata.version(name)}" for name in packages)
    for result in results:
        records.append(
            Record(
                *(str(datetime.date.today()), hardware(device), versions, *key, result.contender),
                " ".join(f"{seconds * 1e3:.5g}" for seconds in result.times),
                "" if result.peak_bytes is None else str(result.peak_bytes),
                "" if result.error is None else f"{result.error:.2e}",
                result.failure or "",
            )
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    with partial.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([Record._fields, *records])
    partial.replace(path)
