"""The CPU rows. pytest-benchmark times one turn of fpsloss; the peers take theirs in between."""

import importlib.util
import sys
from typing import Any

import originals
import pytest
import torch

from benchmarks import goals, records
from fpsloss import FPSLoss
from fpsloss.bench import peers
from fpsloss.bench.race import Race

CPU = torch.device("cpu")
INTERFACES: dict[str, peers.Builder] = {
    "fpsloss module": lambda case, _: FPSLoss(case.scale),
    "fpsloss module, learnable scale": lambda case, _: FPSLoss(case.scale, learnable_scale=True),
    "fpsloss compiled": lambda case, _: torch.compile(FPSLoss(case.scale), fullgraph=True),
    "fpsloss torch backend": peers.ours("torch"),
}


@pytest.fixture(autouse=True)
def _open_clip_without_torchvision(monkeypatch: pytest.MonkeyPatch) -> None:
    if importlib.util.find_spec("open_clip"):
        monkeypatch.setitem(sys.modules, "open_clip.loss", originals.open_clip_losses())


@pytest.mark.parametrize("row", goals.CPU, ids=lambda row: f"{row.group} {row.case.label}")
def test_forward_and_backward(benchmark: Any, row: goals.Row) -> None:
    others = {"eager": peers.eager} if row.group == "wide" else peers.peers(CPU)
    if peers.too_large(row.case, "cpu"):
        others = {}
    if row.group == "interfaces":
        others = others | INTERFACES
    rounds = 21 if row.case.flops < 1e10 else 7 if row.case.flops < 1e11 else 3
    with row.case.settings():
        race = Race(row.case, CPU, {"fpsloss": peers.ours(), **others})
        assert race.results["fpsloss"].failure is None
        benchmark.pedantic(
            lambda: race.lap(["fpsloss"]), setup=lambda: race.lap(race.runners[1:]), rounds=rounds
        )
    benchmark.extra_info["ms a step"] = {
        name: race.results[name].seconds * 1e3 for name in race.runners
    }
    records.save(records.path_for(CPU), CPU, row, race.results.values())
